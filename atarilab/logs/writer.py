"""A run's logs: metrics.jsonl, episodes.csv, evaluations.csv, TensorBoard events and, with a tracker, W&B."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from atarilab.environments.games import Game
from atarilab.logs import reading, rewinding
from atarilab.logs.reading import EPISODES, EVALUATIONS, METRICS
from atarilab.logs.tracker import Tracker
from atarilab.opencv import cv2


class Logs:
    """Appends to a run's logs, having first set aside whatever was written after the checkpoint it continues from.

    `step` is that of the checkpoint's last log point, and `sizes` is what `sync` returned for the checkpoint.
    """

    def __init__(
        self, run_dir: Path, step: int = 0, sizes: Mapping[str, int] | None = None, checkpoint_step: int | None = None
    ) -> None:
        self._dir = run_dir
        self._saved_sizes = sizes or {}
        names = [EPISODES, METRICS]  # flushed in this order, so that a log point never counts games that are not there
        if EVALUATIONS in self._saved_sizes or (run_dir / EVALUATIONS).exists():
            names.append(EVALUATIONS)
        self._ends = rewinding.rewind(run_dir, names, self._saved_sizes, checkpoint_step)
        self._files: dict[str, BinaryIO] = {name: (run_dir / name).open("ab") for name in names}
        # TensorBoard reads event files in the order of their names, which begin with the second they were made in.
        if any(run_dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        self.tensorboard = SummaryWriter(str(run_dir), purge_step=step + 1)
        self.tracker: Tracker | None = None
        """It gets a copy of each log point and picture."""

    def _append(self, name: str, step: int, line: bytes) -> None:
        self._files[name].write(line)
        self._ends[name].add(step)

    def write_games(self, games: Iterable[tuple[int, Game]], seconds: float, name: str = EPISODES) -> None:
        """One row for each (step at which it ended, game), in the order of the steps."""
        if name not in self._files:
            self._ends |= rewinding.rewind(self._dir, [name], self._saved_sizes, checkpoint_step=None)
            self._files[name] = (self._dir / name).open("ab")
        for step, game in sorted(games, key=lambda pair: pair[0]):
            line = reading.game_line(
                step=step,
                seconds=seconds,
                score=game.score,
                length=game.length,
                rooms=len(game.rooms) or math.nan,
                timed_out=game.timed_out,
            )
            self._append(name, step, line)

    def write_point(self, step: int, seconds: float, metrics: Mapping[str, float]) -> None:
        """One log point, under the same names in metrics.jsonl and TensorBoard."""
        point = {"seconds": round(seconds, 3), **metrics}
        self._append(METRICS, step, json.dumps({"step": step, **point}).encode() + b"\n")
        for name, value in point.items():
            self.tensorboard.add_scalar(name, value, step)
        self._flush()
        if self.tracker:
            self.tracker.write_point({"step": step, **point})

    def write_image(self, name: str, png: bytes, step: int) -> None:
        """A picture, for TensorBoard."""
        pixels: Any = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)
        self.tensorboard.add_image(name, np.flip(pixels, 2), step, dataformats="HWC")
        if self.tracker:
            self.tracker.write_image(name, np.flip(pixels, 2), step)

    def _flush(self) -> None:
        self.tensorboard.flush()
        for file in self._files.values():
            file.flush()

    def sync(self) -> dict[str, int]:
        """Puts the logs on disk, and returns their sizes and last steps for a checkpoint to remember."""
        self._flush()
        for file in self._files.values():
            os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in self._files.items()}
        for name, end in self._ends.items():
            sizes |= end.entries(name)
        return sizes

    def close(self) -> None:
        """Flushes and closes every log."""
        for close in (self.tensorboard.close, *(file.close for file in self._files.values())):
            with contextlib.suppress(OSError):  # a full disk has been reported by the write that met it
                close()
