"""The formats of a run's logs, and reading them back: in any order of rows, and without any line that is torn."""

import array
import codecs
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from atarilab.errors import note
from atarilab.logs.sheets import Sheet

METRICS = "metrics.jsonl"
EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
GAME_COLUMNS = ("step", "seconds", "score", "length", "rooms", "timed_out")
GAMES_HEADER = ",".join(GAME_COLUMNS).encode() + b"\n"

_STEP = re.compile(rb'"step"\s*:\s*(\d{1,18})')
_MOST_LINES_NAMED = 5


def game_line(step: float, seconds: float, score: float, length: float, rooms: float, timed_out: float) -> bytes:
    """A row of episodes.csv or evaluations.csv. A count that is NaN is left empty."""
    counts = ["" if math.isnan(count) else str(int(count)) for count in (length, rooms, timed_out)]
    return f"{int(step)},{seconds:.1f},{score:.12g},{','.join(counts)}\n".encode()


def _note_torn(path: Path, lines: Sequence[int]) -> None:
    if len(lines) == 1:
        note(f"{path}: line {lines[0]} is torn or incomplete, and is left out.")
    elif lines:
        named = ", ".join(map(str, sorted(lines)[:_MOST_LINES_NAMED]))
        more = ", ..." if len(lines) > _MOST_LINES_NAMED else ""
        note(f"{path}: {len(lines):,} lines ({named}{more}) are torn or incomplete, and are left out.")


def _has_rows(path: Path) -> bool:
    """False for a file that is missing, or that ends within its header."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not GAMES_HEADER.startswith(file.read(len(GAMES_HEADER) + 1).rstrip(b"\0"))


def _whole_games(sheet: Sheet) -> Iterator[list[float]]:
    """The numbers of each row, in the order of the sheet's columns."""
    # A spreadsheet pads a torn row with empty cells. If the length is there, the score before it is whole.
    needed = [place for place, name in enumerate(sheet.columns) if name in GAME_COLUMNS[:4]]
    for line, cells in sheet.rows():
        if not all(cells[place] for place in needed):
            sheet.torn.append(line)
            continue
        pairs = zip(cells, sheet.columns, strict=True)
        numbers = [sheet.number(cell, line, name) if cell else math.nan for cell, name in pairs]
        if not math.isfinite(sum(numbers[:3])):
            sheet.torn.append(line)
            continue
        if numbers[0] < 0 or not numbers[0].is_integer():
            raise sheet.bad_cell(cells[0], line, "step", "a whole number of steps")
        yield numbers


def read_games(path: Path, columns: Sequence[str] = GAME_COLUMNS) -> dict[str, np.ndarray]:
    """`columns` of episodes.csv or evaluations.csv, in the order of the steps. An empty or absent cell is NaN."""
    if not _has_rows(path):
        return {name: np.empty(0) for name in columns}
    sheet = Sheet(path, required=GAME_COLUMNS[:3], optional=GAME_COLUMNS[3:])
    values = array.array("d")
    for numbers in _whole_games(sheet):
        values.extend(numbers)
    _note_torn(path, sheet.torn)
    table = dict(zip(sheet.columns, np.frombuffer(values).reshape(-1, len(sheet.columns)).T, strict=True))
    order = np.lexsort((table["seconds"], table["step"]))  # stable, for the games that end at one step
    return {name: table[name][order] if name in table else np.full(len(order), np.nan) for name in columns}


def _parse_point(line: bytes) -> dict[str, Any] | None:
    try:
        point = json.loads(line)
        is_whole = 0 <= point["step"] < 2**63 and math.isfinite(point["seconds"])
    except (ValueError, KeyError, TypeError, OverflowError):
        return None
    return point if is_whole else None


def _points_in_file(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole line's offset in bytes, and its object."""
    if not path.is_file():
        return
    torn = []
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            point = _parse_point(line)
            if point is not None:
                yield offset, point
            elif line.strip():
                torn.append(number)
            offset += len(line)
    _note_torn(path, torn)


def read_points(path: Path) -> list[dict[str, Any]]:
    """Every object of metrics.jsonl, in the order of the steps. `read_series` needs far less memory."""
    return sorted((point for _, point in _points_in_file(path)), key=lambda point: point["step"])


def read_series(
    path: Path, names: Iterable[str], also: Callable[[str], bool] = lambda name: False
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The steps of metrics.jsonl in order, and those of `names` that it has, with NaN where a point lacks one.

    Any other metric is read too if `also` is true of its name.
    """
    wanted = set(names)
    seen: set[str] = set()
    steps = array.array("d")
    columns: dict[str, array.array[float]] = {}
    for _, point in _points_in_file(path):
        for name in point.keys() - seen:
            seen.add(name)
            if name in wanted or also(name):
                columns[name] = array.array("d", [math.nan]) * len(steps)
        for name, column in columns.items():
            value = point.get(name)
            column.append(value if isinstance(value, float | int) else math.nan)
        steps.append(point["step"])
    order = np.argsort(steps, kind="stable")
    series = {name: np.frombuffer(column) for name, column in columns.items()}
    for values in series.values():
        values[:] = values[order]
    return np.frombuffer(steps)[order], series


def index_points(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The step of each whole line of metrics.jsonl, in order, and the line's offset for `lines_at`."""
    steps = array.array("q")
    offsets = array.array("q")
    for offset, point in _points_in_file(path):
        steps.append(int(point["step"]))
        offsets.append(offset)
    order = np.argsort(steps, kind="stable")
    return np.asarray(steps)[order], np.asarray(offsets)[order]


def lines_at(path: Path, offsets: np.ndarray) -> Iterator[bytes]:
    """The lines that begin at `offsets`, each with a plain line ending."""
    if not len(offsets):
        return
    with path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            yield file.readline().removeprefix(codecs.BOM_UTF8).strip() + b"\n"


def last_point(path: Path) -> dict[str, Any] | None:
    """The whole line of metrics.jsonl with the highest step, if there is one. The others are not parsed."""
    if not path.is_file():
        return None
    steps = array.array("q")
    offsets = array.array("q")
    offset = 0
    with path.open("rb") as file:
        for line in file:
            found = _STEP.search(line)
            if found:
                steps.append(int(found[1]))
                offsets.append(offset)
            offset += len(line)
    highest_first = np.asarray(offsets)[np.argsort(steps, kind="stable")[::-1]]
    return next(filter(None, map(_parse_point, lines_at(path, highest_first))), None)


def last_step(run_dir: Path) -> int:
    """The step of a run's last whole log point, or 0."""
    point = last_point(run_dir / METRICS)
    return int(point["step"]) if point else 0
