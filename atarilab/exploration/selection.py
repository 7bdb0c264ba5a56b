"""Choosing actions. Randomness is passed in, so that it does not depend on the device or on how a batch is split."""

from collections.abc import Callable

import numpy as np


def epsilon_greedy(
    greedy: Callable[[], np.ndarray], shape: tuple[int, int], epsilon: float, random: np.random.Generator
) -> np.ndarray:
    """Actions [B] for `shape` (B, A), each uniform with chance `epsilon`. `greedy` is called only if one is not."""
    explores = random.random(shape[0]) < epsilon
    actions = random.integers(shape[1], size=shape[0])
    return actions if explores.all() else np.where(explores, actions, greedy())


def vote(q: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """q [K, B, A] -> [B], the action that most members rate highest. Ties between votes are broken at random."""
    if len(q) == 1:
        return q[0].argmax(1)
    votes = (q.argmax(2)[..., None] == np.arange(q.shape[2])).sum(0)
    return (votes + random.random(votes.shape)).argmax(1)
