"""Reading results/: the kept runs, grouped into experiments, each with what it is held against."""

import collections
import csv
import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from atarilab.analysis import matching
from atarilab.analysis.reference_curves import Reference, Spread
from atarilab.config import presets
from atarilab.errors import UsageError
from atarilab.logs.sheets import Sheet
from benchmarks.keep_run import COLUMNS

_PUBLISHED = "published.csv"
_KEYS = ("title", "trainer", "command", "commit", "share_cut_off", "settings")


class KeptRun(NamedTuple):
    """What `keep_run` wrote for one run."""

    path: Path
    about: dict[str, Any]
    columns: dict[str, np.ndarray]

    def logged(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which the column `name` has a value, and those values."""
        known = ~np.isnan(self.columns[name])
        return self.columns["step"][known], self.columns[name][known]


class Published(NamedTuple):
    """Other people's final scores, where they gave no curve."""

    name: str
    credit: str
    spread: Spread


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The seeds of one command on one game."""

    title: str
    game: str
    steps: int
    runs: list[KeptRun]
    reference: Reference | None
    published: Published | None

    def final(self, name: str) -> Spread | None:
        """Of each run's last value in the column `name`. None unless all have one."""
        series = [run.logged(name)[1] for run in self.runs]
        return Spread.of([values[-1] for values in series]) if all(map(len, series)) else None

    def score_at(self, step: float) -> Spread:
        """Of the runs' training scores. Between two kept points, each is interpolated."""
        curves = [run.logged("score") for run in self.runs]
        return Spread.of([float(np.interp(step, steps, scores)) for steps, scores in curves])


def _read_run(about_path: Path) -> KeptRun:
    about = presets.read_toml(about_path)
    for key in _KEYS:
        if key not in about:
            raise UsageError(f"{about_path} lacks {key}. Keep the run again.")
    sheet = Sheet(about_path.with_suffix(".csv"), required=COLUMNS)
    columns = collections.defaultdict(list)
    for line, cells in sheet.rows():
        for name, cell in zip(COLUMNS, cells, strict=True):
            columns[name].append(sheet.number(cell, line, name) if cell else math.nan)
    if sheet.torn or not columns:
        raise UsageError(f"{sheet.path} is incomplete. Keep the run again.")
    order = np.argsort(columns["step"])
    return KeptRun(sheet.path, about, {name: np.array(values)[order] for name, values in columns.items()})


def _published(results: Path, trainer: str, config: dict[str, Any]) -> Published | None:
    if not (results / _PUBLISHED).is_file():
        return None
    ours = (matching.algorithm_name(trainer, config), config["env"], config["sticky_prob"], config["total_steps"])
    with (results / _PUBLISHED).open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            if (row["algorithm"], row["game"], float(row["sticky"]), int(row["steps"])) == ours:
                spread = Spread(mean=float(row["mean"]), low=float(row["low"]), high=float(row["high"]))
                return Published(name=row["name"], credit=row["credit"], spread=spread)
    return None


def experiments(results: Path) -> list[Experiment]:
    """By game, and then by title. Runs with one title, game and budget are the seeds of one experiment."""
    groups = collections.defaultdict(list)
    for run in map(_read_run, sorted(results.glob("*.toml"))):
        config = run.about["settings"]
        groups[config["env"], run.about["title"], config["total_steps"]].append(run)
    found = []
    for (game, title, steps), runs in sorted(groups.items()):
        if len({run.about["settings"]["seed"] for run in runs}) < len(runs):
            names = ", ".join(run.path.name for run in runs)
            raise UsageError(f"a seed is repeated among {names}. Remove one, or keep it under another --title.")
        trainer = runs[0].about["trainer"]
        config = runs[0].about["settings"]
        share_cut_off = max(run.about["share_cut_off"] for run in runs)
        match = matching.match_settings(trainer, config, share_cut_off, matching.candidates())
        reached = [reference for reference in match.references if reference.steps[0] <= steps]
        experiment = Experiment(
            title=title,
            game=game,
            steps=steps,
            runs=runs,
            reference=reached[0] if reached else None,
            published=_published(results, trainer, config),
        )
        found.append(experiment)
    return found
