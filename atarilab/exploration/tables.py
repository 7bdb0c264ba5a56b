"""Tables that count (key, action) pairs, a batch at a time, on the host."""

import hashlib
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_BLOOM_TABLES = 6
_ACTION_STRIDE = np.uint64(0x9E3779B97F4A7C15)  # odd, so that the actions of one key never share a code


def digests(rows: np.ndarray) -> np.ndarray:
    """[B, ...] -> int64 [B], from every byte. Two of a million different rows share one with chance 3e-8."""
    return np.frombuffer(b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows), "<i8").copy()


def primes_below(limit: int, count: int) -> list[int]:
    """The largest ones, largest first."""
    primes = (n for n in range(limit - 1, 1, -1) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, count))


class BloomFilter:
    """A counting Bloom filter: fixed memory, and counts that are never too low. Keys and actions broadcast."""

    def __init__(self, size: int) -> None:
        sizes = primes_below(size, _BLOOM_TABLES)
        self._sizes = np.array(sizes, np.uint64)
        self._offsets = np.cumsum([0, *sizes[:-1]])
        self._counts = np.zeros(sum(sizes), np.int32)
        self.distinct = 0
        """Pairs that had a count of 0 when they were added."""

    def add(self, keys: np.ndarray, actions: np.ndarray) -> None:
        """Counts one visit for each entry."""
        places = self._places(keys, actions)
        self.distinct += len({tuple(row) for row in places[self._counts[places].min(-1) == 0].tolist()})
        np.add.at(self._counts, places, 1)

    def get(self, keys: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The least of each pair's six counters."""
        return self._counts[self._places(keys, actions)].min(-1)

    def _places(self, keys: np.ndarray, actions: np.ndarray) -> np.ndarray:
        codes = keys.astype(np.uint64) + actions.astype(np.uint64) * _ACTION_STRIDE
        return (codes[..., None] % self._sizes).astype(np.intp) + self._offsets

    def state_dict(self) -> dict[str, Any]:
        used = self._counts.nonzero()[0]
        return {"used": torch.tensor(used), "counts": torch.tensor(self._counts[used]), "distinct": self.distinct}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counts[:] = 0
        self.distinct = state["distinct"]
        self._counts[state["used"].numpy()] = state["counts"].numpy()


class ExactTable:
    """Exact counts, with the interface of `BloomFilter`. It grows by a row for each new key."""

    def __init__(self, num_actions: int) -> None:
        self._rows: dict[int, int] = {}
        self._counts = np.zeros((1024, num_actions), np.int32)  # row 0 stands for every key not yet seen
        self.distinct = 0

    def add(self, keys: np.ndarray, actions: np.ndarray) -> None:
        """Counts one visit for each entry."""
        for key, action in zip(keys.tolist(), actions.tolist(), strict=True):
            row = self._rows.setdefault(key, len(self._rows) + 1)
            if row == len(self._counts):
                self._counts = np.concatenate([self._counts, np.zeros_like(self._counts)])
            self.distinct += int(self._counts[row, action] == 0)
            self._counts[row, action] += 1

    def get(self, keys: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The visits of each pair."""
        rows = np.array([self._rows.get(key, 0) for key in keys.ravel().tolist()])
        return self._counts[rows.reshape(keys.shape), actions]

    def state_dict(self) -> dict[str, Any]:
        keys = np.fromiter(self._rows, np.int64, len(self._rows))
        return {"keys": torch.from_numpy(keys), "counts": torch.from_numpy(self._counts[: len(keys) + 1])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rows = dict(zip(state["keys"].tolist(), itertools.count(1)))
        self._counts = state["counts"].numpy().copy()
        self.distinct = int(np.count_nonzero(self._counts))
