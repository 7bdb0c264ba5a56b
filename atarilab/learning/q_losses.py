"""Targets and losses of the DQN family. Losses come back per sample. N counts atoms or quantiles."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Backup(NamedTuple):
    """A target return: `reward + discount * (the next state's return under policy)`."""

    reward: Tensor
    """[B]"""
    discount: Tensor
    """[B]"""
    policy: Tensor
    """[B, A] The chance of each next action."""


def greedy_backup(returns: Tensor, discounts: Tensor, next_q: Tensor) -> Backup:
    """Follows the action that `next_q` [B, A] rates highest (Mnih et al., 2015).

    target = return + discount * Q_target(s', argmax_a next_q(a)). From the online network, `next_q` makes this double
    Q-learning (van Hasselt et al., 2016).
    """
    return Backup(returns, discounts, torch.zeros_like(next_q).scatter_(1, next_q.argmax(1, keepdim=True), 1.0))


def munchausen_backup(
    backup: Backup, q: Tensor, actions: Tensor, next_q: Tensor, temperature: float, scale: float, floor: float
) -> Backup:
    """Follows a softmax of `next_q`, and adds its entropy and the action's log-chance (Vieillard et al., 2020).

    With pi = softmax(q / temperature) and pi' = softmax(next_q / temperature):
    target = return + scale * clamp(temperature * log pi(a), floor, 0)
             + discount * sum_b pi'(b) * (Q_target(s', b) - temperature * log pi'(b))
    """
    taken = temperature * (q / temperature).log_softmax(1).gather(1, actions[:, None])[:, 0]
    log_policy = (next_q / temperature).log_softmax(1)
    entropy = -(log_policy.exp() * log_policy).sum(1)
    reward = backup.reward + scale * taken.clamp(floor, 0) + backup.discount * temperature * entropy
    return Backup(reward, backup.discount, log_policy.exp())


def optimistic(backup: Backup, optimism: Tensor) -> Backup:
    """Adds `optimism` [B, A] to the next state's values (Rashid et al., 2020).

    target = return + discount * sum_a policy(a) * (Q_target(s', a) + optimism(a))
    """
    return backup._replace(reward=backup.reward + backup.discount * (backup.policy * optimism).sum(1))


def mixed(backup: Backup, outcomes: Tensor, share: float) -> Backup:
    """Mixed Monte Carlo (Bellemare et al., 2016). `outcomes` [B] are the returns that truly followed.

    target = (1 - share) * (the target of `backup`) + share * outcome
    """
    return Backup(backup.reward.lerp(outcomes, share), (1 - share) * backup.discount, backup.policy)


def huber(errors: Tensor, threshold: float) -> Tensor:
    """e^2 / 2 where |e| <= threshold, and threshold * (|e| - threshold / 2) beyond. With a threshold of 0, e^2."""
    if not threshold:
        return errors.square()
    return F.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=threshold)


def project(returns: Tensor, probs: Tensor, low: float, high: float) -> Tensor:
    """Moves masses [B, N] at `returns` [B, N] onto N even atoms from low to high (Bellemare et al., 2017).

    m_i = sum_j probs_j * max(0, 1 - |clamp(returns_j, low, high) - atom_i| / spacing)

    Each is split between the atom at or below it and the next, so that one that lands exactly on an atom is kept.
    """
    last = probs.shape[1] - 1
    place = ((returns - low) * (last / (high - low))).clamp(0, last)
    below = place.nan_to_num().long().clamp(max=last - 1)  # a NaN must reach the loss, not the indices
    upper_share = probs * (place - below)
    return torch.zeros_like(probs).scatter_add_(1, below, probs - upper_share).scatter_add_(1, below + 1, upper_share)


def quantile_huber(errors: Tensor, taus: Tensor, threshold: float) -> Tensor:
    """errors [B, N, N'] = target j - quantile i, and taus [B or 1, N] -> [B] (Dabney et al., 2018).

    loss = sum_i mean_j |tau_i - 1(error_ij < 0)| * huber(error_ij) / threshold
    """
    slopes = torch.where(errors < 0, 1 - taus[..., None], taus[..., None])
    return (slopes * huber(errors, threshold)).mean(2).sum(1) / threshold
