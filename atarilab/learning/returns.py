"""Returns and advantages. Time is the first axis; a discount of 0 marks the last step of an episode."""

import torch
from torch import Tensor


def advantages(rewards: Tensor, discounts: Tensor, values: Tensor, lam: float) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016). Adding `values[:-1]` gives the lambda-returns.

    delta_t = reward_t + discount_t * V_(t+1) - V_t
    A_t = delta_t + discount_t * lam * A_(t+1)

    rewards and discounts are [T, ...]; values is [T + 1, ...], ending with the bootstrap.
    """
    assert rewards.shape == discounts.shape == values[1:].shape
    estimates = rewards + discounts * values[1:] - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        estimates[t].addcmul_(discounts[t], estimates[t + 1], value=lam)
    return estimates


def explained_variance(predictions: Tensor, targets: Tensor) -> Tensor:
    """1 - Var(targets - predictions) / Var(targets): 1 is perfect, and 0 no better than a constant.

    It is 0 for constant targets.
    """
    variance = targets.var(correction=0)
    return torch.where(variance > 0, 1 - (targets - predictions).var(correction=0) / variance, 0.0)
