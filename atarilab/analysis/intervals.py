"""Estimates with 95% percentile bootstrap intervals (Agarwal et al., 2021). They are seeded, so they repeat."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

_MOST_RESAMPLES_AT_ONCE = 500
_MOST_VALUES_AT_ONCE = 1_000_000


class Interval(NamedTuple):
    """The bounds are NaN where a single sample leaves nothing to resample."""

    estimate: Any
    low: Any
    high: Any


def _bootstrap(strata: Sequence[np.ndarray], statistic: Callable[..., Any], resamples: int) -> Interval:
    """Each stratum is [runs, ...], and is resampled on its own."""
    single = [s for s in strata if len(s) == 1]
    varied = [s for s in strata if len(s) > 1]
    estimate = statistic(np.concatenate(strata), axis=0)
    if not varied:
        return Interval(estimate, estimate * np.nan, estimate * np.nan)

    def pooled(*samples: np.ndarray, axis: int) -> Any:  # scipy has moved the runs to the last axis
        fixed = [(np.zeros_like(samples[0][..., :1]).T + s[0].T).T for s in single]
        return statistic(np.concatenate([*samples, *fixed], axis), axis=axis)

    batch = int(np.clip(_MOST_VALUES_AT_ONCE // sum(s.size for s in strata), 1, _MOST_RESAMPLES_AT_ONCE))
    result = stats.bootstrap(
        varied, pooled, n_resamples=resamples, batch=batch, method="percentile", rng=np.random.default_rng(0)
    )
    low, high = result.confidence_interval
    return Interval(estimate, low, high)


def mean(samples: Any, resamples: int = 10_000) -> Interval:
    """Over the first axis of `samples` [n, ...]."""
    return _bootstrap([np.asarray(samples, float)], np.mean, resamples)


def interquartile_mean(games: Sequence[Any], resamples: int = 10_000) -> Interval:
    """The mean of the middle half of all runs of all games, each [runs, ...]. Runs are resampled within each game."""

    def middle_half(scores: np.ndarray, axis: int) -> Any:
        return stats.trim_mean(scores, 0.25, axis=axis)

    return _bootstrap([np.asarray(runs, float) for runs in games], middle_half, resamples)
