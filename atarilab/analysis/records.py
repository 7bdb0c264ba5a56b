"""Reading run folders, live ones too."""

import csv
import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from atarilab.config import presets
from atarilab.environments import games
from atarilab.errors import UsageError
from atarilab.logs import writer
from atarilab.logs.scoreboard import SCORE_WINDOW
from atarilab.runs import config as config_files
from atarilab.runs import folder
from atarilab.storage import files

PROTOCOL = ("sticky_prob", "noop_max", "frame_skip", "life_loss_terminal", "max_episode_steps")
"""The settings that change what a score means."""


def _whole_lines(path: Path) -> list[str]:
    """A live run may be in the middle of its last line."""
    return path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if path.exists() else []


@dataclasses.dataclass(frozen=True)
class Games:
    """The columns of episodes.csv or evaluations.csv."""

    steps: np.ndarray
    seconds: np.ndarray
    scores: np.ndarray

    @classmethod
    def read(cls, path: Path) -> "Games":
        try:
            rows = [
                [float(row[name]) for name in ("step", "seconds", "score")]
                for row in csv.DictReader(_whole_lines(path))
            ]
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{path} is not as a trainer wrote it. Restore it from a copy.") from None
        return cls(*np.array(rows).reshape(-1, 3).T)

    def running_mean(self, window: int = SCORE_WINDOW) -> np.ndarray:
        """After each game, the mean of the last `window`."""
        sums = np.concatenate([[0], self.scores.cumsum()])
        ends = np.arange(1, len(self.scores) + 1)
        starts = np.maximum(ends - window, 0)
        return (sums[ends] - sums[starts]) / (ends - starts)

    def by_evaluation(self) -> "Games":
        """One row for each step, with its mean."""
        steps, first, index = np.unique(self.steps, return_index=True, return_inverse=True)
        return Games(steps, self.seconds[first], np.bincount(index, self.scores) / np.bincount(index))


def _read_config(path: Path) -> dict[str, Any]:
    """A user may have edited it, to go on with a budget such as "200k"."""
    config = presets.read_toml(path)
    for name in (*PROTOCOL, "env", "seed", "total_steps"):
        if name not in config:
            raise UsageError(f"{path} lacks {name}. Put it back, or resume the run, which rewrites the file.")
    return config | {"total_steps": config_files.RunConfig.read("total_steps", config["total_steps"])}


class Record:
    """What a run has logged so far."""

    def __init__(self, path: Path) -> None:
        if not folder.holds_run(path):
            raise UsageError(f"{path} is not a run folder. Name one that holds run.json and config.toml.")
        self.path = path
        self.description = folder.description(path)
        self.algorithm: str = self.description["algorithm"]
        self.config = _read_config(path / "config.toml")
        self.env = str(self.config.get("env"))
        self.is_atari = games.atari_game(self.env) is not None
        try:
            self.points: list[dict[str, Any]] = list(map(json.loads, _whole_lines(path / "metrics.jsonl")))
        except ValueError:
            raise UsageError(
                f"{path / 'metrics.jsonl'} is not as a trainer wrote it. Restore it from a copy."
            ) from None
        self.step = int(self.points[-1]["step"]) if self.points else 0
        self.seconds = float(self.points[-1]["seconds"]) if self.points else 0.0
        self.games = Games.read(path / writer.EPISODES)
        self.evaluations = Games.read(path / writer.EVALUATIONS)

    @property
    def protocol(self) -> str:
        """In words."""
        sticky, noops, skip, life_loss, cap = (self.config.get(name) for name in PROTOCOL)
        limit = f"cap {cap:,} steps" if cap else "no step cap"
        if not self.is_atari:
            return f"its own rules, {limit}"
        lives = f"life loss {'not ' * (not life_loss)}terminal"
        return f"sticky {sticky:g}, no-ops {noops}, {skip} frames a step, {lives}, {limit}"

    @property
    def follows_route(self) -> bool:
        """Whether it searches first, and then learns what it found without exploring."""
        return self.algorithm == "route"

    def window(self, usual: int = SCORE_WINDOW) -> int:
        """The games in a running mean. A route run's are all evaluations, and each of those stands alone."""
        return int(self.config["eval_games"]) if self.follows_route else usual

    @property
    def frames_per_step(self) -> int:
        """Outside Atari, a step is a frame."""
        return int(self.config["frame_skip"]) if self.is_atari else 1

    def series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which `name` was logged, and its values."""
        steps, values = np.array([(p["step"], p[name]) for p in self.points if name in p], float).reshape(-1, 2).T
        return steps, values

    def recent(self, name: str, average: Callable[[np.ndarray], Any] = np.median) -> float:
        """The average of the last fifth of a series, or NaN, which fails every comparison, if there is none."""
        values = self.series(name)[1]
        return float(average(values[-max(len(values) // 5, 1) :])) if len(values) else np.nan


def find(names: Iterable[str]) -> list[Record]:
    """The runs in or under the folders `names`, each once."""
    found: dict[Path, Path] = {}
    for path in map(files.expand, names):
        runs = sorted(file.parent for file in path.rglob("run.json") if folder.holds_run(file.parent))
        if not runs and not path.is_file():  # a shell pattern such as runs/* also matches stray files
            raise UsageError(f"there is no run in {path}. Name run folders, or folders that hold them.")
        found |= {run.resolve(): run for run in runs}
    return [Record(path) for path in found.values()]
