"""Other people's learning curves, seed by seed: those that ship in data/, and a user's own CSV file."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from atarilab.analysis import references
from atarilab.environments import games
from atarilab.errors import UsageError
from atarilab.logs.sheets import Sheet

_USUAL_FRAME_SKIP = 4
_FULL_LENGTH = 27_000  # steps: the usual 30 minutes, for a source that states no cap
_MOST_POINTS = 500
_AXES = ("steps", "step", "frames")
_PROTOCOL = ("sticky", "frame_skip", "life_loss_terminal", "max_episode_steps")
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}


class Spread(NamedTuple):
    """The scores of several runs at one step."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, scores: Sequence[float]) -> "Spread":
        """The mean, the lowest and the highest."""
        return cls(mean=float(np.mean(scores)), low=min(scores), high=max(scores))

    def __str__(self) -> str:
        if self.low == self.high:
            return f"{self.mean:,.1f}"
        return f"{self.mean:,.1f} ({self.low:,.1f} to {self.high:,.1f})"


@dataclasses.dataclass(frozen=True, eq=False)
class Reference:
    """The training scores of one agent on one game."""

    name: str
    game: str
    steps: np.ndarray
    """[points]"""
    scores: np.ndarray
    """[runs, points]"""
    protocol: Mapping[str, float]
    """Those of sticky, frame_skip, life_loss_terminal and max_episode_steps that its source states."""
    source: str = ""
    agent: str = ""
    algorithm: str = ""
    """The runs that it stands for, as `matching.algorithm_name` calls them. Empty for any."""
    credit: str = ""
    details: str = ""

    def at(self, step: float) -> Spread:
        """Between two points, each run's score is interpolated."""
        return Spread.of([float(np.interp(step, self.steps, scores)) for scores in self.scores])


class _Key(NamedTuple):
    """What the rows of one reference share."""

    source: str
    agent: str
    game: str
    protocol: tuple[tuple[str, float], ...]


def _number(sheet: Sheet, row: Mapping[str, str], line: int, column: str) -> float:
    cell = row[column]
    if column == "life_loss_terminal":
        cell = _TRUTH.get(cell.lower(), cell)
    value = sheet.number(cell, line, column)
    if not math.isfinite(value):
        raise sheet.bad_cell(cell, line, column, "a finite number")
    if column in (*_AXES, "frame_skip") and (value < 0 or not value.is_integer()):
        raise sheet.bad_cell(cell, line, column, "a whole number")
    return value


def _on_one_grid(runs: Sequence[Mapping[float, list[float]]]) -> tuple[np.ndarray, np.ndarray]:
    """The steps that all `runs` span, and [runs, steps] their scores. A run's scores at one step are averaged."""
    first = max(min(run) for run in runs)
    last = min(max(run) for run in runs)
    grid = np.unique([step for run in runs for step in run if first <= step <= last])
    if len(grid) > _MOST_POINTS:
        grid = np.linspace(first, last, _MOST_POINTS)
    scores = []
    for run in runs:
        steps = sorted(run)
        means = [sum(run[step]) / len(run[step]) for step in steps]
        scores.append(np.interp(grid, steps, means))
    return grid, np.array(scores)


def read(path: Path) -> list[Reference]:
    """A CSV with the columns game, score, and steps or frames. It may have seed, agent, source and the protocol's."""
    sheet = Sheet(path, required=("game", "score"), optional=(*_AXES, "seed", "agent", "source", *_PROTOCOL))
    axis = next((name for name in _AXES if name in sheet.columns), None)
    if axis is None:
        raise UsageError(f"{path} has no column named steps or frames. Add one.")
    rom_name = functools.cache(games.atari_game)
    found: dict[_Key, Any] = collections.defaultdict(dict)  # the scores, by seed and then by step
    for line, cells in sheet.rows():
        row = dict(zip(sheet.columns, cells, strict=True))
        if not row["game"]:
            raise UsageError(f"{path}, line {line}: the game is empty. Name it in every row.")
        protocol = {name: _number(sheet, row, line, name) for name in _PROTOCOL if row.get(name)}
        rom = rom_name(row["game"])
        step = _number(sheet, row, line, axis)
        if axis == "frames" and rom:
            step /= protocol.get("frame_skip") or _USUAL_FRAME_SKIP
        key = _Key(
            source=row.get("source", ""),
            agent=row.get("agent", ""),
            game=rom or row["game"],
            protocol=tuple(protocol.items()),
        )
        run = found[key].setdefault(row.get("seed"), {})
        run.setdefault(step, []).append(_number(sheet, row, line, "score"))
    if sheet.torn:
        raise UsageError(f"{path}, line {sheet.torn[0]} has too few cells or too many. Give it one for each column.")
    if not found:
        raise UsageError(f"{path} has no rows. Give it one for each point of each run.")
    return [_reference(path, key, list(runs.values())) for key, runs in found.items()]


def _reference(path: Path, key: _Key, runs: Sequence[Mapping[float, list[float]]]) -> Reference:
    name = " ".join(filter(None, [key.source, key.agent])) or path.stem
    steps, scores = _on_one_grid(runs)
    if not len(steps):
        raise UsageError(f"{path}: the seeds of {name} on {key.game} have no stretch of steps in common. Drop one.")
    return Reference(
        name=name,
        game=key.game,
        steps=steps,
        scores=scores,
        protocol=dict(key.protocol),
        source=key.source,
        agent=key.agent,
        credit=path.name,
    )


@functools.cache
def shipped() -> tuple[Reference, ...]:
    """Dopamine's and DreamerV3's. Of those for one algorithm, the preferred one comes first."""
    curves = read(references.DATA / "reference_curves.csv")
    credits = {row["source"]: row["credit"] for row in references.rows("reference_sources.csv")}
    described = []
    for row in references.rows("reference_agents.csv"):
        protocol = {
            "frame_skip": _USUAL_FRAME_SKIP,
            "life_loss_terminal": float(row["life_loss_terminal"] == "true"),
            "max_episode_steps": float(row["max_episode_steps"] or _FULL_LENGTH),
        }
        described += [
            dataclasses.replace(
                curve,
                name=row["name"],
                algorithm=row["algorithm"],
                protocol={**curve.protocol, **protocol},
                credit=credits[curve.source],
                details=row["details"],
            )
            for curve in curves
            if (curve.source, curve.agent) == (row["source"], row["agent"])
        ]
    return tuple(described)
