"""Averaging metrics between log points."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from atarilab.learning.ranks import SOLO, Ranks

Metric = Tensor | np.ndarray | float
"""A number, or a batch of numbers that stands for its mean."""


def mean_of(value: Metric | None) -> Tensor | float | None:
    """One number, cut from the autograd graph and still on its device. None for an empty batch."""
    if isinstance(value, Tensor):
        value = value.detach().float()
        if not value.numel():
            return None
        return value.mean() if value.dim() else value
    if value is None or isinstance(value, int | float):
        return value
    return float(np.mean(value)) if np.size(value) else None


def count_of(value: Metric, weight: float) -> float:
    """How many samples `value` stands for: its own if it is a batch, and otherwise `weight`."""
    shape = getattr(value, "shape", ())
    return math.prod(shape) if shape else weight


class Means:
    """Averages each metric over the calls that gave it. Tensors stay on their device until `take`."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = {}
        self._counts: dict[str, float] = {}

    def add(self, metrics: Mapping[str, Metric], weight: float = 1) -> None:
        """Counts each of `metrics`: a number `weight` times, and a batch once for each of its numbers."""
        for name, value in metrics.items():
            mean = mean_of(value)
            count = count_of(value, weight)
            if mean is not None:
                self._count(name, mean if count == 1 else count * mean, count)

    def merge(self, other: "Means") -> None:
        """Counts everything that `other` has counted."""
        for name, total in other._sums.items():
            self._count(name, total, other._counts[name])

    def peek(self, ranks: Ranks = SOLO) -> dict[str, Tensor | float]:
        """The means so far, over all `ranks`. In one process, this does not wait for the device."""
        sums = ranks.all_reduce_metrics(self._sums)
        counts = ranks.all_reduce_metrics(self._counts)
        return {name: total / counts[name] for name, total in sums.items()}

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        means = {name: float(total) / self._counts[name] for name, total in self._sums.items()}
        self._sums = {}
        self._counts = {}
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"sums": {name: float(total) for name, total in self._sums.items()}, "counts": dict(self._counts)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = dict(state["sums"])
        if "count" in state:  # checkpoint format 1 has one count for all
            self._counts = dict.fromkeys(self._sums, state["count"])
        else:
            self._counts = dict(state["counts"])

    def _count(self, name: str, total: Tensor | float, count: float) -> None:
        self._sums[name] = total + self._sums.get(name, 0.0)
        self._counts[name] = count + self._counts.get(name, 0)
