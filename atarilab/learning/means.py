"""Averaging metrics between log points."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class Means:
    """Averages metrics between log points. Tensors stay on their device until then."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = {}
        self._count = 0

    def add(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Counts one set of metrics."""
        self._sums = {name: value + self._sums.get(name, 0.0) for name, value in metrics.items()}
        self._count += 1

    def merge(self, other: "Means") -> None:
        """Counts everything that `other` has counted."""
        if other._count:
            self.add(other._sums)
            self._count += other._count - 1

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        means = {name: float(total) / self._count for name, total in self._sums.items()}
        self._sums = {}
        self._count = 0
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"sums": {name: float(total) for name, total in self._sums.items()}, "count": self._count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = dict(state["sums"])
        self._count = state["count"]
