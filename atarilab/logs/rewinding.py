"""Taking a run's logs back to a checkpoint, whatever has happened to the files since. Nothing is thrown away."""

import dataclasses
import itertools
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from atarilab.errors import note
from atarilab.logs import reading
from atarilab.storage import files

SET_ASIDE = "set-aside"


@dataclasses.dataclass
class End:
    """Where a log ends. A step alone cannot say: rows of one step may come both before a checkpoint and after it."""

    step: int = 0
    rows: int = 0
    """Those at that step."""

    def add(self, step: int) -> None:
        """Counts one more row."""
        if step > self.step:
            self.step = int(step)
            self.rows = 0
        if step == self.step:
            self.rows += 1

    def entries(self, name: str) -> dict[str, int]:
        """What a checkpoint remembers for the log `name`."""
        return {f"{name}:step": self.step, f"{name}:rows": self.rows}

    @classmethod
    def from_entries(cls, entries: Mapping[str, int], name: str) -> Self | None:
        """None for a checkpoint that has only the log's size."""
        if f"{name}:step" not in entries:
            return None
        return cls(step=entries[f"{name}:step"], rows=entries[f"{name}:rows"])


class _Log:
    """A log's whole rows, in the order of their steps and spelled as a trainer writes them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.name == reading.METRICS:
            self.header = b""
            self.steps, self._offsets = reading.index_points(path)
        else:
            self.header = reading.GAMES_HEADER
            self._games = reading.read_games(path)
            self.steps = self._games["step"]

    def lines(self, count: int) -> Iterator[bytes]:
        """The first `count` rows."""
        if self.path.name == reading.METRICS:
            return reading.lines_at(self.path, self._offsets[:count])
        return (reading.game_line(**{name: cells[row] for name, cells in self._games.items()}) for row in range(count))

    def rows_at_checkpoint(self, entries: Mapping[str, int], checkpoint_step: int | None) -> int:
        """How many of the rows had been written when the checkpoint was."""
        end = End.from_entries(entries, self.path.name)
        if end is not None:
            return self._clamp(int(np.searchsorted(self.steps, end.step)) + end.rows, end.step)
        # A size counts bytes as the trainer wrote them. It only has to decide the rows at the checkpoint's own step.
        room = entries.get(self.path.name, 0) - len(self.header)
        sizes = itertools.accumulate(map(len, self.lines(len(self.steps))))
        fitting = sum(size <= room for size in sizes)
        return fitting if checkpoint_step is None else self._clamp(fitting, checkpoint_step)

    def _clamp(self, count: int, step: int) -> int:
        """To all rows before `step`, and none after it."""
        return int(
            np.clip(count, np.searchsorted(self.steps, step, "left"), np.searchsorted(self.steps, step, "right"))
        )


def _common_start(path: Path, lines: Iterable[bytes]) -> tuple[int, int]:
    """The bytes of the leading `lines` that the file holds already, and the bytes of them all."""
    common = 0
    total = 0
    with path.open("rb") as file:
        for line in lines:
            if common == total and file.read(len(line)) == line:
                common += len(line)
            total += len(line)
    return common, total


def _rewind(log: _Log, count: int, aside: Path) -> None:
    """Leaves `count` rows. The old file, from its first line that does not stay as it is, goes to `aside`."""
    log.path.touch()
    common, total = _common_start(log.path, itertools.chain([log.header], log.lines(count)))
    if common < log.path.stat().st_size:
        aside.mkdir(parents=True, exist_ok=True)
        with log.path.open("rb") as old, files.replacing(aside / log.path.name) as copy:
            if common:
                copy.write(log.header)
            old.seek(common)
            shutil.copyfileobj(old, copy)
    if common < total:
        with files.replacing(log.path) as file:
            file.write(log.header)
            file.writelines(log.lines(count))
    elif total < log.path.stat().st_size:
        with log.path.open("r+b") as file:
            file.truncate(total)


def rewind(
    run_dir: Path, names: Iterable[str], entries: Mapping[str, int], checkpoint_step: int | None
) -> dict[str, End]:
    """Makes the logs `names` what they were when `Logs.sync` returned `entries`, and says where each now ends."""
    logs = [_Log(run_dir / name) for name in names]  # one that cannot be read is refused before any is changed
    folders = (run_dir / SET_ASIDE / str(number) for number in itertools.count(1))
    aside = next(folder for folder in folders if not folder.exists())
    ends = {}
    for log in logs:
        count = log.rows_at_checkpoint(entries, checkpoint_step)
        _rewind(log, count, aside)
        if log.path.stat().st_size < entries.get(log.path.name, 0):
            note(f"{log.path} holds less than it did at the checkpoint. The run goes on, and the log has a gap.")
        steps = log.steps[:count]
        last = int(steps.max(initial=0))
        ends[log.path.name] = End(step=last, rows=int(np.count_nonzero(steps == last)))
    if aside.exists():
        note(f"Log lines that came after the checkpoint, or were not as a trainer writes them, are kept in {aside}.")
    return ends
