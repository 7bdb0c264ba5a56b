"""What a sweep file says about a search: its [search] and [ranges] tables, and the jobs of a trial."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from atarilab.config import presets
from atarilab.config.settings import Count, Fraction, PositiveCount, Settings
from atarilab.errors import UsageError, suggest
from atarilab.sweeps import plan, trainers
from atarilab.sweeps.job import Job

_FORM = "a list of choices, or bounds such as { low = 1e-5, high = 1e-2, log = true }"


@dataclasses.dataclass(frozen=True)
class SearchConfig(Settings):
    """The [search] table."""

    trials: PositiveCount = 20
    """Trials to complete or prune. Failed ones do not count."""
    metric: str = "score/mean"
    """A name in metrics.jsonl. A trial's value is its last, averaged over the trial's runs."""
    direction: Literal["maximize", "minimize"] = "maximize"
    """Which way is better."""
    startup_trials: Count = 5
    """Trials that are sampled at random, and that must be complete before any is pruned."""
    prune: bool = True
    """Stop a trial whose best so far is worse than the median of the complete trials at the same point."""
    prune_after: Fraction = 0.25
    """The part of total_steps before which no trial is pruned."""
    seed: Count = 0
    """Seeds the sampler."""


class Bounds(NamedTuple):
    """A range of numbers, both ends included. They are whole if the setting's type is."""

    low: float
    high: float
    log: bool


class Space(NamedTuple):
    """A search, as its file was when it was read."""

    path: Path
    out: Path
    file: dict[str, Any]
    config: SearchConfig
    ranges: dict[str, Bounds | list[Any]]

    def jobs(self, number: int, params: Mapping[str, Any]) -> list[Job]:
        """The runs of a trial: one for each point of the grid."""
        return plan.jobs_of(self.file, self.path, self.out, params, labels={"trial": number})

    def extremes(self) -> list[dict[str, Any]]:
        """Parameters that between them have each bound and each choice."""
        ends = {name: [r.low, r.high] if isinstance(r, Bounds) else r for name, r in self.ranges.items()}
        first = {name: values[0] for name, values in ends.items()}
        return [first, *(first | {name: value} for name, values in ends.items() for value in values[1:])]

    def definition(self) -> dict[str, str]:
        """What must stay the same for trials to be comparable, by the name that a user knows it by."""
        runs = []
        for job in self.jobs(0, self.extremes()[0]):
            free = {*trainers.config_class(job.command).adjustable(), *self.ranges} - {"total_steps"}
            fixed = {name: value for name, value in job.settings.items() if name not in free}
            runs.append([Path(job.command).name, fixed])
        parts = {"ranges": self.ranges, "direction": self.config.direction, "metric": self.config.metric}
        return {name: json.dumps(part, sort_keys=True) for name, part in (parts | {"settings": runs}).items()}


def is_search(path: Path) -> bool:
    """Whether the sweep file asks for a search."""
    return bool(presets.read_toml(path).keys() & {"search", "ranges"})


def read(path: Path, out: Path) -> Space:
    """The search in a sweep file. A bound or a choice that its setting does not take is refused."""
    entries = plan.read_table(path, "ranges")
    if not entries:
        raise UsageError(f"{path}: a search needs [ranges]. Give each setting there {_FORM}.")
    fixed = {*plan.read_table(path, "settings"), *plan.read_table(path, "grid"), "trainer", "config"}
    for name in entries.keys() & fixed:
        raise UsageError(f"{path}: {name} is in [ranges], and is also fixed or in [grid]. Keep one.")
    ranges = {name: _range(name, entry, path) for name, entry in entries.items()}
    space = Space(path, out, presets.read_toml(path), _config(path), ranges)
    jobs = [job for params in space.extremes() for job in space.jobs(0, params)]
    typed = {name: _typed(name, entry, jobs, path) for name, entry in ranges.items()}
    return space._replace(ranges=typed)


def _config(path: Path) -> SearchConfig:
    table = plan.read_table(path, "search")
    known = SearchConfig().values()
    for key in table.keys() - known.keys():
        raise UsageError(f"{path}: unknown key {key!r} in [search].{suggest(key, known)} It takes {', '.join(known)}.")
    try:
        return SearchConfig.from_values(table)
    except UsageError as error:
        raise UsageError(f"{path}: in [search], {str(error).removeprefix('--')}") from None


def _range(name: str, entry: object, path: Path) -> Bounds | list[Any]:
    if isinstance(entry, list) and entry and all(isinstance(choice, str | int | float) for choice in entry):
        return entry
    if isinstance(entry, dict) and entry.keys() - {"log"} == {"low", "high"}:
        log = entry.get("log", False)
        if isinstance(log, bool):
            return Bounds(entry["low"], entry["high"], log)
    raise UsageError(f"{path}: {name} in [ranges] must be {_FORM}.")


def _typed(name: str, entry: Bounds | list[Any], jobs: list[Job], path: Path) -> Bounds | list[Any]:
    """Bounds in their setting's own type, which says whether to sample whole numbers."""
    job = next((job for job in jobs if name in job.settings), None)
    if job is None:
        raise UsageError(f"{path}: no run has the setting {name}. Take it out of [ranges].")
    if not isinstance(entry, Bounds):
        return entry
    config_class = trainers.config_class(job.command).extended_for(job.settings)
    low = config_class.read(name, entry.low)
    high = config_class.read(name, entry.high)
    if type(low) not in (int, float):
        raise UsageError(f"{path}: {name} is not a number. In [ranges], give it a list of choices.")
    if low >= high:
        raise UsageError(f"{path}: {name} in [ranges] needs a low that is below its high.")
    if entry.log and low <= 0:
        raise UsageError(f"{path}: {name} in [ranges] has log = true, so its low must be above 0.")
    return Bounds(low, high, entry.log)
