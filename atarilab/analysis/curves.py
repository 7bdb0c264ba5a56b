"""Grouping runs by their settings, and putting the curves of a group's seeds on one grid."""

import collections
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from atarilab.analysis import intervals, references
from atarilab.analysis.records import VARIATION, Record
from atarilab.runs import sources
from atarilab.runs.config import EvaluationConfig, privileges

_GRID_POINTS = 100
_RESAMPLES = 2000
_MOST_SETTINGS_IN_A_LABEL = 3
_SPEED_ONLY = ("fast_kernels",)


class Curve(NamedTuple):
    """One run's score."""

    run: Record
    x: np.ndarray
    y: np.ndarray


class Band(NamedTuple):
    """Several runs, over the stretch that all of them have reached."""

    x: np.ndarray
    y: intervals.Interval
    runs: int


def _settings(run: Record, adjustable: Set[str]) -> dict[str, Any]:
    """Those that make it one experiment and not another."""
    ignored = {"env", "seed", *_SPEED_ONLY, *adjustable}
    if run.config.get("lr_decay") or run.config.get("prioritised") or run.follows_route:
        ignored.discard("total_steps")  # a schedule ends there
    settings = {name: value for name, value in run.config.items() if name not in ignored}
    if settings.get("pad_frames", "auto") == "auto":  # which came to one or the other, and to off in older runs
        settings["pad_frames"] = "on" if run.description.get("pads_frames") else "off"
    for name in VARIATION:
        settings[name] = settings.get(name, 0)
    return settings


def _methods(runs: Sequence[Record]) -> list[str]:
    """A name for each run's method. Scripts of one name are told apart if both their places and contents differ."""
    known: dict[str, list[sources.Source]] = collections.defaultdict(list)
    twins = []
    for run in runs:
        twin = next((other for other in known[run.method] if not run.script.is_namesake_of(other)), run.script)
        if twin is run.script:
            known[run.method].append(twin)
        twins.append(twin)
    return [twin.path if len(known[run.method]) > 1 else run.method for run, twin in zip(runs, twins, strict=True)]


def group(runs: Sequence[Record]) -> dict[str, list[Record]]:
    """Runs that differ only in game and seed, under a label that names their method and how its groups differ."""
    methods = _methods(runs)
    # A setting that only some of a method's runs know to be adjustable is so in the older ones too.
    adjustable: dict[str, set[str]] = collections.defaultdict(lambda: set(EvaluationConfig.adjustable()))
    for method, run in zip(methods, runs, strict=True):
        adjustable[method].update(run.description.get("adjustable", ()))
    groups: dict[tuple[str, str, str], list[Record]] = collections.defaultdict(list)
    for method, run in zip(methods, runs, strict=True):
        settings = _settings(run, adjustable[method])
        groups[method, run.algorithm, repr(sorted(settings.items()))].append(run)
    labelled: dict[str, list[Record]] = {}
    for (method, _, _), members in groups.items():
        ours = _settings(members[0], adjustable[method])
        peers = [_settings(other[0], adjustable[method]) for key, other in groups.items() if key[0] == method]
        differing = [f"{name}={value}" for name, value in ours.items() if any(p.get(name) != value for p in peers)]
        label = " ".join([method, *differing[:_MOST_SETTINGS_IN_A_LABEL]])
        used = privileges(members[0].config)
        if used:
            label += f" ({used})"
        if len(differing) > _MOST_SETTINGS_IN_A_LABEL or label in labelled:
            label += f" ... (as {members[0].path})"
        labelled[label] = members
    return labelled


def curve(run: Record, axis: str, evaluation: bool, window: int) -> Curve | None:
    """The mean of the last `window` training games, or of each evaluation. None if there is no score yet."""
    games = run.evaluations.by_evaluation() if evaluation else run.games
    if not len(games.scores):
        return None
    # The last score holds to the run's end.
    steps = np.append(games.steps, run.step)
    seconds = np.append(games.seconds, run.seconds)
    x = {"steps": steps, "frames": steps * run.frames_per_step, "hours": seconds / 3600}[axis]
    y = games.scores if evaluation else games.running_mean(run.window(window))
    return Curve(run, np.maximum.accumulate(x), np.append(y, y[-1]))


def _grid(curves: Sequence[Curve]) -> np.ndarray:
    first = max(c.x[0] for c in curves)
    last = min(c.x[-1] for c in curves)
    return np.unique(np.linspace(first, last, _GRID_POINTS)) if first <= last else np.empty(0)


def _values(curves: Sequence[Curve], grid: np.ndarray) -> np.ndarray:
    """[runs, grid] Each run's latest score at each point."""
    return np.array([c.y[np.searchsorted(c.x, grid, "right") - 1] for c in curves])


def over_seeds(curves: Sequence[Curve]) -> Band | None:
    """The mean of the runs of one game. None if they have no stretch in common."""
    grid = _grid(curves)
    return Band(grid, intervals.mean(_values(curves, grid), _RESAMPLES), len(curves)) if len(grid) else None


def over_games(games: dict[str, list[Curve]]) -> Band | None:
    """The interquartile mean of the human-normalised scores. None if they have no stretch in common."""
    everything = [c for curves in games.values() for c in curves]
    grid = _grid(everything)
    if not len(grid):
        return None
    scores = [references.human_normalised(game, _values(curves, grid)) for game, curves in games.items()]
    return Band(grid, intervals.interquartile_mean(scores, _RESAMPLES), len(everything))
