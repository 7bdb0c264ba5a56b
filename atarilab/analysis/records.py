"""Reading run folders, live ones too."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from atarilab.config import presets
from atarilab.config.settings import Count, Fraction, PositiveCount, Settings
from atarilab.environments import games
from atarilab.errors import UsageError
from atarilab.logs import final_scores, reading
from atarilab.logs.route_map import RouteMap
from atarilab.logs.scoreboard import SCORE_WINDOW
from atarilab.runs import folder
from atarilab.storage import files

PROTOCOL = ("sticky_prob", "noop_max", "frame_skip", "life_loss_terminal", "max_episode_steps")
"""The settings that change what a score means."""
VARIATION = ("mode", "difficulty")
"""So do these. They are 0 for the game's default, and absent from older run folders."""


def running_mean(values: np.ndarray, window: int) -> np.ndarray:
    """At each of `values`, the mean of the last `window`."""
    if window == 1:
        return values
    sums = np.concatenate([[0], values.cumsum()])
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


@dataclasses.dataclass(frozen=True)
class Games:
    """The columns of episodes.csv or evaluations.csv, in the order of the steps."""

    steps: np.ndarray
    seconds: np.ndarray
    scores: np.ndarray
    timed_out: int = 0
    """How many of the games the step cap ended."""

    @classmethod
    def read(cls, path: Path) -> "Games":
        """A file that does not exist has no games."""
        columns = reading.read_games(path, ("step", "seconds", "score", "timed_out"))
        return cls(
            steps=columns["step"],
            seconds=columns["seconds"],
            scores=columns["score"],
            timed_out=int(np.nansum(columns["timed_out"])),
        )

    def running_mean(self, window: int = SCORE_WINDOW) -> np.ndarray:
        """After each game, the mean of the last `window`."""
        return running_mean(self.scores, window)

    def by_evaluation(self) -> "Games":
        """One row for each step, with its mean."""
        steps, first, index = np.unique(self.steps, return_index=True, return_inverse=True)
        return Games(steps, self.seconds[first], np.bincount(index, self.scores) / np.bincount(index))


@dataclasses.dataclass(frozen=True)
class _Readable(Settings):
    """The types of the settings that are computed with here."""

    total_steps: PositiveCount
    sticky_prob: Fraction
    noop_max: Count
    frame_skip: PositiveCount
    life_loss_terminal: bool
    max_episode_steps: Count


def _read_config(path: Path) -> dict[str, Any]:
    """A user may have edited it, to go on with a budget such as "200k"."""
    config = presets.read_toml(path)
    for name in (*PROTOCOL, "env", "seed", "total_steps"):
        if name not in config:
            raise UsageError(f"{path} lacks {name}. Put it back, or resume the run, which rewrites the file.")
    try:
        return config | {name: _Readable.read(name, config[name]) for name in (*PROTOCOL, "total_steps")}
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _step_cap(config: Mapping[str, Any]) -> str:
    cap = config["max_episode_steps"]
    return f"cap {cap:,} steps" if cap else "no step cap"


def atari_protocol(config: Mapping[str, Any]) -> str:
    """The settings that change what an Atari score means, in words."""
    actions = f"sticky {config['sticky_prob']:g}, no-ops {config['noop_max']}, {config['frame_skip']} frames a step"
    lives = "life loss terminal" if config["life_loss_terminal"] else "life loss not terminal"
    variation = [f"{name} {config[name]}" for name in VARIATION if config.get(name)]
    return ", ".join([*variation, actions, lives, _step_cap(config)])


class Record:
    """What a run has logged so far."""

    def __init__(self, path: Path) -> None:
        if not folder.holds_run(path):
            raise UsageError(f"{path} is not a run folder. Name one that holds run.json and config.toml.")
        self.path = path
        self.description = folder.description(path)
        self.algorithm: str = self.description["algorithm"]
        self.script = folder.script_of(self.description)
        self.config = _read_config(path / "config.toml")
        self.env = str(self.config.get("env"))
        self.is_atari = games.atari_game(self.env) is not None
        self.last_point = reading.last_point(path / reading.METRICS) or {"step": 0, "seconds": 0.0}
        self.games = Games.read(path / reading.EPISODES)
        self.evaluations = Games.read(path / reading.EVALUATIONS)
        self.step = int(self.games.steps.max(initial=self.last_point["step"]))
        self.seconds = float(self.last_point["seconds"])
        if self.step > self.last_point["step"]:
            self.seconds = float(self.games.seconds[-1])
        self._series: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._metric_names: set[str] | None = None

    @functools.cached_property
    def points(self) -> list[dict[str, Any]]:
        """Every object of metrics.jsonl. For a long run, `series` takes far less memory."""
        return reading.read_points(self.path / reading.METRICS)

    @functools.cached_property
    def final_score(self) -> dict[str, Any] | None:
        """The newest result that evaluate.py has kept in the folder."""
        results = final_scores.read(self.path)
        return results[-1] if results else None

    @property
    def metric_names(self) -> list[str]:
        """All that metrics.jsonl has, but for the step and the clock."""
        if self._metric_names is None:
            self._read_series(set(), also=None)
        assert self._metric_names is not None
        return sorted(self._metric_names - {"step", "seconds"})

    @property
    def method(self) -> str:
        """The algorithm, or the script if that is the user's own."""
        return self.algorithm if self.script.stock else self.script.label

    @property
    def missing_logs(self) -> list[str]:
        """Those of the logs that every trainer makes at its start, and the folder lacks."""
        return [name for name in (reading.METRICS, reading.EPISODES) if not (self.path / name).is_file()]

    @property
    def missing_games(self) -> int:
        """How many more games the last log point counts than episodes.csv holds."""
        counted = self.last_point.get("score/games")
        return max(int(counted) - len(self.games.scores), 0) if isinstance(counted, int | float) else 0

    @property
    def surplus_games(self) -> int:
        """How many more games episodes.csv holds, from before the last log point, than that point counts."""
        counted = self.last_point.get("score/games")
        listed = int(np.count_nonzero(self.games.steps <= self.last_point["step"]))
        return max(listed - int(counted), 0) if isinstance(counted, int | float) else 0

    @property
    def protocol(self) -> str:
        """In words."""
        if self.is_atari:
            return atari_protocol(self.config)
        skip = f"{self.frames_per_step} frames a step, " if self.frames_per_step > 1 else ""
        return f"its own rules, {skip}{_step_cap(self.config)}"

    @functools.cached_property
    def route_map(self) -> RouteMap | None:
        """Of a run that is practising its route."""
        return RouteMap.read(self.path)

    @property
    def follows_route(self) -> bool:
        """Whether it searches first, and then learns what it found without exploring."""
        return "search_steps" in self.config

    def window(self, usual: int = SCORE_WINDOW) -> int:
        """The games in a running mean. A route run's are all evaluations, and each of those stands alone."""
        return int(self.config["eval_games"]) if self.follows_route else usual

    @property
    def frames_per_step(self) -> int:
        """Outside Atari, a step is a frame unless --preprocess-pixels skips some."""
        return int(self.config["frame_skip"]) if self.is_atari or self.config.get("preprocess_pixels") else 1

    def load_series(self, names: Iterable[str], also: Callable[[str], bool] | None = None) -> None:
        """Reads in one pass over metrics.jsonl what `series` would read in one pass each.

        Any other metric is read too if `also` is true of its name.
        """
        unread = set(names) - self._series.keys()
        if also and self._metric_names is not None:
            unread |= set(filter(also, self._metric_names)) - self._series.keys()
        if unread or (also and self._metric_names is None):
            self._read_series(unread, also)

    def _read_series(self, names: set[str], also: Callable[[str], bool] | None) -> None:
        others: set[str] = set()

        def is_wanted(name: str) -> bool:
            others.add(name)
            return also is not None and also(name)

        steps, columns = reading.read_series(self.path / reading.METRICS, names, is_wanted)
        self._metric_names = others | columns.keys()
        for name in names | columns.keys():
            values = columns.pop(name, np.empty(0))
            logged = np.flatnonzero(~np.isnan(values))
            self._series[name] = (steps, values) if len(logged) == len(steps) else (steps[logged], values[logged])

    def series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which `name` was logged, and its values."""
        self.load_series([name])
        return self._series[name]

    def recent(self, name: str, average: Callable[[np.ndarray], Any] = np.median) -> float:
        """The average of the last fifth of a series, or NaN, which fails every comparison, if there is none."""
        values = self.series(name)[1]
        return float(average(values[-max(len(values) // 5, 1) :])) if len(values) else np.nan


def find_folders(names: Iterable[str]) -> list[Path]:
    """The run folders in or under the folders `names`, each once."""
    found: dict[Path, Path] = {}
    for path in map(files.expand, names):
        runs = sorted(file.parent for file in path.rglob("run.json") if folder.holds_run(file.parent))
        if not runs and not path.is_file():  # a shell pattern such as runs/* also matches stray files
            raise UsageError(f"there is no run in {path}. Name run folders, or folders that hold them.")
        found |= {run.resolve(): run for run in runs}
    return list(found.values())


def find(names: Iterable[str]) -> list[Record]:
    """The runs in or under the folders `names`, each once."""
    return [Record(path) for path in find_folders(names)]
