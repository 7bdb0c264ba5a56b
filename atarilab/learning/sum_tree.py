"""Drawing indices in proportion to their weights, a batch at a time."""

import math

import numpy as np

_DEPTH = 3


class SumTree:
    """Three levels of partial sums, each as wide as the cube root of the size, so that a batch takes three look-ups.

    Sums are rebuilt from their children in float64, never adjusted, so that rounding errors cannot build up.
    """

    def __init__(self, size: int) -> None:
        self._fan = max(2, math.ceil(size ** (1 / _DEPTH) + 1e-9))
        self._levels = [np.zeros((self._fan**depth, self._fan)) for depth in range(_DEPTH)]
        self.weights = self._levels[-1].reshape(-1)[:size]
        """Read it freely; change it through `set`."""

    @property
    def total(self) -> float:
        """The sum of all weights."""
        return float(self._levels[0].sum())

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        """Where an index is repeated, its last weight counts."""
        self.weights[indices] = weights
        for depth in range(_DEPTH - 1, 0, -1):
            indices = np.unique(indices // self._fan) if len(indices) > self._fan else indices // self._fan
            self._levels[depth - 1].reshape(-1)[indices] = self._levels[depth][indices].sum(1)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """For each share in [0, 1], the index at which the running sum passes that share of the total.

        It is never an index of weight 0, whatever the rounding.
        """
        assert self.total > 0
        mass = shares * self.total
        nodes = np.zeros(len(shares), np.intp)
        rows = np.arange(len(shares))
        for level in self._levels:
            sums = level[nodes].cumsum(1)
            mass = np.minimum(mass, np.nextafter(sums[:, -1], 0))
            children = (sums > mass[:, None]).argmax(1)
            mass -= np.where(children > 0, sums[rows, children - 1], 0)
            nodes = nodes * self._fan + children
        return nodes
