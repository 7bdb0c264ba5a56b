"""Action lists: random ones, and many that share their beginnings."""

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

LONGEST_PAUSE = 32
"""Steps that a trajectory may wait for a timed obstacle: two seconds."""
NOOP = 0
ROOT = (-1, 0)
"""The path of no actions."""


def random_actions(random: np.random.Generator, steps: int, num_actions: int, keep: float) -> bytes:
    """Each repeats the one before it with chance `keep`, and otherwise is drawn afresh."""
    drawn = random.integers(num_actions, size=steps, dtype=np.uint8)
    afresh = random.random(steps) >= keep
    latest_afresh = np.maximum.accumulate(np.where(afresh, np.arange(steps), 0))
    return drawn[latest_afresh].tobytes()


def shared_steps(one: Iterable[object], other: Iterable[object]) -> int:
    """How many actions, or states, both begin with."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


class Paths:
    """A tree. A path is (a branch, how many of that branch's actions it takes)."""

    def __init__(self) -> None:
        self._branches: list[tuple[int, int, bytes]] = []

    def branch(self, path: tuple[int, int], actions: bytes) -> int:
        """Adds `actions` after `path`, and returns the branch's number."""
        self._branches.append((*path, actions))
        return len(self._branches) - 1

    def actions(self, path: tuple[int, int]) -> bytes:
        """From the root."""
        branch, count = path
        pieces = []
        while branch >= 0:
            branch, before, actions = self._branches[branch]
            pieces.append(actions[:count])
            count = before
        return b"".join(reversed(pieces))

    def state_dict(self) -> dict[str, Any]:
        return {"branches": list(self._branches)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._branches = list(state["branches"])
