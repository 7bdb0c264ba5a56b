"""Finding the equal rows of a table, many times as fast as `np.unique(table, axis=0)`."""

import functools
import math

import numpy as np


def distinct(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a contiguous table [n, width], the rows to keep and each row's number among them: `table[kept][numbers]`.

    Sorting by a hash brings equal rows together. Neighbours are then compared, so a collision can only keep a repeat.
    """
    words = _as_words(table)
    order = np.einsum("ij,j->i", words, _multipliers(words.shape[1])).argsort()
    ordered = words.take(order, 0)
    differs = _as_words(ordered[1:] != ordered[:-1])
    first = np.append(True, functools.reduce(np.bitwise_or, differs.T) != 0)  # `any` is slow along short rows
    numbers = np.empty_like(order)
    numbers[order] = first.cumsum() - 1
    return order[first], numbers


def _as_words(table: np.ndarray) -> np.ndarray:
    """The same bytes, up to 8 in an entry."""
    return table.view(f"u{math.gcd(8, table.shape[1] * table.itemsize)}")


@functools.cache
def _multipliers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | 1
