"""The runs of one trial of a search: training them in turn, and reading their metric."""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import filelock
import numpy as np

from atarilab.config import presets
from atarilab.errors import RunError, UsageError, suggest
from atarilab.logs import reading
from atarilab.sweeps.job import FAILED, FINISHED, STOPPED, Job, Outcome

PERCENTAGES = range(5, 100, 5)
"""The points of total_steps at which a trial may be pruned."""

_POLL_SECONDS = 0.2


def train(jobs: Sequence[Job], cores: int, should_stop: Callable[[], bool], variables: Mapping[str, str]) -> Outcome:
    """Trains what is left of `jobs`, until one does not finish."""
    for job in jobs:
        while _is_in_use(job) and not should_stop():  # the run of a search that was killed is still saving
            time.sleep(_POLL_SECONDS)
        if job.is_done():
            continue
        if should_stop():
            return Outcome(STOPPED)
        try:
            outcome = job.run(cores, should_stop, variables)
        except (OSError, UsageError) as error:
            return Outcome(FAILED, str(error))
        if outcome.state != FINISHED:
            return outcome
    return Outcome(FINISHED)


def _is_in_use(job: Job) -> bool:
    path = job.file("") / ".lock"
    if not path.exists():
        return False
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(path, blocking=False):
        return False
    return True


def _curve(job: Job, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which the run logged a number for `metric`, and those numbers."""
    steps, series = reading.read_series(job.file("") / reading.METRICS, [metric])
    values = series.get(metric, np.full(len(steps), np.nan))
    logged = np.isfinite(values)
    return steps[logged], values[logged]


def final_value(jobs: Sequence[Job], metric: str) -> float:
    """The mean over the runs of the last `metric` that each logged."""
    last_values = []
    for job in jobs:
        _, values = _curve(job, metric)
        if not len(values):
            names = reading.last_point(job.file("") / reading.METRICS) or {}
            raise RunError(
                f"{job.name} never logged {metric}.{suggest(metric, names)} "
                "Change metric in [search], or raise total_steps."
            )
        last_values.append(values[-1])
    return statistics.fmean(last_values)


class Progress:
    """Follows a run's log while it trains."""

    def __init__(self, job: Job, metric: str) -> None:
        self._job = job
        self._metric = metric
        self._size = 0
        self._percentage = 0

    def poll(self) -> dict[int, float]:
        """The metric's latest value at each of the PERCENTAGES that the run has passed since the last call."""
        run_dir = self._job.file("")
        log = run_dir / reading.METRICS
        size = log.stat().st_size if log.exists() else 0
        if size == self._size:
            return {}
        self._size = size
        total_steps = presets.read_toml(run_dir / "config.toml")["total_steps"]
        reached = 100 * reading.last_step(run_dir) // total_steps
        passed = [percentage for percentage in PERCENTAGES if self._percentage < percentage <= reached]
        if not passed:
            return {}
        self._percentage = passed[-1]
        steps, values = _curve(self._job, self._metric)
        so_far = {percentage: values[100 * steps <= percentage * total_steps] for percentage in passed}
        return {percentage: float(logged[-1]) for percentage, logged in so_far.items() if len(logged)}
