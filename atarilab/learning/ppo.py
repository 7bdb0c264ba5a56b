"""PPO's update (Schulman et al., 2017): epochs of minibatch steps on one rollout. The loss is the script's."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atarilab.errors import UsageError
from atarilab.learning import minibatches, optimisers, returns
from atarilab.learning.means import Means
from atarilab.learning.rollout import Rollout
from atarilab.learning.transfer import upload


class Batch(NamedTuple):
    """M sequences of L steps. L is 1 unless the policy is recurrent."""

    obs: Tensor
    """[L, M, ...]"""
    state: Tensor
    """[M, state_size] The recurrent state before each sequence."""
    starts: Tensor
    """[L, M] The observation opens an episode."""
    actions: Tensor
    log_probs: Tensor
    """[L, M] Of the actions, under the policy that took them."""
    values: Tensor
    """[L, M, K] As that policy predicted them."""
    advantages: Tensor
    """[L, M]"""
    returns: Tensor
    """[L, M, K]"""


class AuxiliaryLoss(NamedTuple):
    """A loss on other data than the minibatch's, or a part of one. It is logged without its weight."""

    name: str
    value: Tensor
    weight: float = 1.0


Loss = Callable[[Batch], Mapping[str, Tensor]]
"""Gives "loss/total" and any metrics. Each is a value for every sample, or a mean over the samples."""


def take(rollout: Rollout, indices: Tensor, advantages: Tensor, value_targets: Tensor) -> Batch:
    """The samples at the flat `indices` [L, M], with their `advantages` and `value_targets`."""
    return Batch(
        obs=rollout.obs.take(indices.T).transpose(0, 1),
        state=rollout.first_state[indices[0] % len(rollout.first_state)],
        starts=rollout.starts.flatten()[indices],
        actions=rollout.actions.flatten(0, 1)[indices],
        log_probs=rollout.log_probs.flatten()[indices],
        values=rollout.values.flatten(0, 1)[indices],
        advantages=advantages,
        returns=value_targets,
    )


def update(
    rollout: Rollout,
    advantages: Tensor,
    value_targets: Tensor,
    loss: Loss,
    optimiser: torch.optim.Optimizer,
    *,
    epochs: int,
    num_minibatches: int,
    max_grad_norm: float,
    shuffle: bool = True,
    normalise_advantages: bool = False,
    auxiliary_losses: Callable[[Tensor], Iterable[AuxiliaryLoss]] = lambda minibatch: (),
) -> dict[str, Tensor | float]:
    """Minimises the mean of "loss/total" over each minibatch, and returns the mean of all that `loss` gave.

    advantages is [T, B], and value_targets [T, B, K]. A minibatch goes through `loss` in chunks, whose gradients add
    up. `auxiliary_losses` is given the minibatch's flat indices. Nothing here waits for the device.
    """
    ranks = rollout.ranks
    parameters = [weight for group in optimiser.param_groups for weight in group["params"]]
    all_advantages = ranks.all_gather(advantages, 1)
    steps, num_envs = all_advantages.shape
    recurrent = rollout.first_state.shape[1] > 0
    value_targets = value_targets.flatten(0, 1)
    means = Means()
    auxiliary_sums: dict[str, Any] = collections.defaultdict(float)
    norms = torch.zeros((), device=rollout.device)
    for _ in range(epochs):
        for minibatch in minibatches.plan(steps, num_envs, num_minibatches, shuffle, recurrent):
            scaled = advantages
            if normalise_advantages:
                dealt = all_advantages.flatten()[upload(minibatch, rollout.device)]
                deviation, mean = torch.std_mean(dealt, correction=0)
                scaled = (advantages - mean) / (deviation + 1e-8)
            optimiser.zero_grad()
            for chunk in minibatches.chunks(upload(ranks.shard_indices(minibatch), rollout.device)):
                terms = loss(take(rollout, chunk, scaled.flatten()[chunk], value_targets[chunk]))
                _share_of_mean(terms, chunk.numel(), minibatch.numel()).backward()
                means.add(terms, weight=chunk.numel())
            for name, value, weight in auxiliary_losses(minibatch):
                (weight * value).backward()
                auxiliary_sums[name] += value.detach()
            ranks.all_reduce_gradients(parameters)
            norms += optimisers.clip_gradients(parameters, max_grad_norm)
            optimiser.step()
    totals = ranks.all_reduce_metrics(auxiliary_sums) | {"optimiser/grad_norm": norms}
    per_step = {name: total / (epochs * num_minibatches) for name, total in totals.items()}
    return means.peek(ranks) | per_step | {"optimiser/lr": optimiser.param_groups[0]["lr"]} | ranks.pop_metrics()


def _share_of_mean(terms: Mapping[str, Tensor], chunk_size: int, minibatch_size: int) -> Tensor:
    """The chunk's mean loss, times its share of the minibatch."""
    if "loss/total" not in terms:
        raise UsageError('the loss function gave no "loss/total". Put the loss to minimise under that key.')
    total = terms["loss/total"]
    return total.sum() / (minibatch_size * total.numel() / chunk_size)


def value_metrics(
    rollout: Rollout, streams: Sequence[str], advantages: Tensor, value_targets: Tensor
) -> dict[str, Tensor | float]:
    """How well each stream's values fit, and its share of the weighted `advantages`. Both tensors are [T, B, K]."""
    values = rollout.ranks.all_gather(rollout.values[:-1], 1)
    value_targets = rollout.ranks.all_gather(value_targets, 1)
    sizes = rollout.ranks.all_gather(advantages, 1).abs().mean((0, 1))
    metrics: dict[str, Tensor | float] = {}
    for k, name in enumerate(streams):
        metrics[f"advantage/share_{name}"] = sizes[k] / sizes.sum().clamp(min=1e-30)
        metrics[f"value/mean_{name}"] = values[..., k].mean()
        metrics[f"value/explained_variance_{name}"] = returns.explained_variance(values[..., k], value_targets[..., k])
    return metrics
