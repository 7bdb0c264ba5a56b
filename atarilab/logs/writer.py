"""A run's logs: metrics.jsonl, episodes.csv, evaluations.csv and TensorBoard events."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from atarilab.environments.games import Game
from atarilab.opencv import cv2

EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
_GAMES_HEADER = b"step,seconds,score,length,rooms,timed_out\n"


class Logs:
    """Appends to a run's logs, having first cut whatever was written after the checkpoint it continues from."""

    def __init__(
        self, run_dir: Path, step: int = 0, sizes: Mapping[str, int] | None = None, checkpoint_step: int | None = None
    ) -> None:
        self._dir = run_dir
        self._sizes = sizes or {}
        self._files: dict[str, BinaryIO] = {}
        for name in ("metrics.jsonl", EPISODES, EVALUATIONS):
            if name != EVALUATIONS or (run_dir / name).exists():
                self._open(name)
        # TensorBoard reads event files in the order of their names, which begin with the second they were made in.
        if any(run_dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        self.tensorboard = SummaryWriter(str(run_dir), purge_step=step + 1)

    def _open(self, name: str) -> BinaryIO:
        if name not in self._files:
            file = self._files[name] = (self._dir / name).open("ab")
            if file.seek(file.truncate(min(file.tell(), self._sizes.get(name, 0)))) == 0 and name.endswith(".csv"):
                file.write(_GAMES_HEADER)
        return self._files[name]

    def write_games(self, games: Iterable[tuple[int, Game]], seconds: float, name: str = EPISODES) -> None:
        """One row for each (step at which it ended, game)."""
        file = self._open(name)
        for step, game in games:
            row = f"{step},{seconds:.1f},{game.score:.12g},{game.length},{len(game.rooms) or ''},{game.timed_out:d}\n"
            file.write(row.encode())

    def write_point(self, step: int, seconds: float, metrics: Mapping[str, float]) -> None:
        """One log point, under the same names in metrics.jsonl and TensorBoard."""
        point = {"seconds": round(seconds, 3), **metrics}
        self._files["metrics.jsonl"].write(json.dumps({"step": step, **point}).encode() + b"\n")
        for name, value in point.items():
            self.tensorboard.add_scalar(name, value, step)
        self._flush()

    def write_image(self, name: str, png: bytes, step: int) -> None:
        """A picture, for TensorBoard."""
        pixels: Any = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)
        self.tensorboard.add_image(name, np.flip(pixels, 2), step, dataformats="HWC")

    def _flush(self) -> None:
        self.tensorboard.flush()
        for file in self._files.values():
            file.flush()

    def sync(self) -> dict[str, int]:
        """Puts the logs on disk, and returns the sizes for a checkpoint to remember."""
        self._flush()
        for file in self._files.values():
            os.fsync(file.fileno())
        return {name: file.tell() for name, file in self._files.items()}

    def close(self) -> None:
        """Flushes and closes every log."""
        for close in (self.tensorboard.close, *(file.close for file in self._files.values())):
            with contextlib.suppress(OSError):  # a full disk has been reported by the write that met it
                close()
