"""PPO's update (Schulman et al., 2017): epochs of minibatch steps on one rollout. The loss is the script's."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atarilab.errors import UsageError
from atarilab.learning import graphs, minibatches, optimisers, returns
from atarilab.learning.means import Means, count_of, mean_of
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


class Updater:
    """Minimises the mean of "loss/total" over each minibatch of a rollout. Nothing in it waits for the device.

    A minibatch goes through `loss` in chunks, whose gradients add up. With `cuda_graph`, a GPU replays each chunk's
    forward and backward passes as one graph. `auxiliary_losses` is given each minibatch's flat indices.
    """

    def __init__(
        self,
        rollout: Rollout,
        loss: Loss,
        optimiser: torch.optim.Optimizer,
        *,
        epochs: int,
        num_minibatches: int,
        max_grad_norm: float,
        shuffle: bool = True,
        normalise_advantages: bool = False,
        auxiliary_losses: Callable[[Tensor], Iterable[AuxiliaryLoss]] = lambda minibatch: (),
        cuda_graph: bool = False,
        compiled: bool = False,
    ) -> None:
        self._rollout = rollout
        self._loss = loss
        self._optimiser = optimiser
        self._epochs = epochs
        self._num_minibatches = num_minibatches
        self._max_grad_norm = max_grad_norm
        self._shuffle = shuffle
        self._normalise_advantages = normalise_advantages
        self._auxiliary_losses = auxiliary_losses
        self._minibatch_size = rollout.rewards.numel() * rollout.ranks.world_size // num_minibatches
        self._kept_gradients: set[Tensor] = set()
        self.backward = graphs.Captured(self._backward, "the update", cuda_graph, compiled)

    def update(self, advantages: Tensor, value_targets: Tensor) -> dict[str, Tensor | float]:
        """advantages is [T, B], and value_targets [T, B, K]. Returns the mean of all that the losses gave."""
        ranks = self._rollout.ranks
        device = self._rollout.device
        parameters = [weight for group in self._optimiser.param_groups for weight in group["params"]]
        all_advantages = ranks.all_gather(advantages, 1)
        value_targets = value_targets.flatten(0, 1)
        means = Means()
        auxiliary_sums: dict[str, Any] = collections.defaultdict(float)
        norms = torch.zeros((), device=device)
        for minibatch in self._minibatches(*all_advantages.shape):
            scaled = advantages
            if self._normalise_advantages:
                deviation, mean = torch.std_mean(all_advantages.flatten()[upload(minibatch, device)], correction=0)
                scaled = (advantages - mean) / (deviation + 1e-8)
            self._zero_gradients(parameters)
            for chunk in minibatches.chunks(upload(ranks.shard_indices(minibatch), device)):
                metrics = self.backward(chunk, scaled.flatten()[chunk], value_targets[chunk])
                for name, (chunk_mean, count) in metrics.items():
                    means.add({name: chunk_mean}, weight=count)
            self._kept_gradients |= {weight for weight in parameters if weight.grad is not None}
            self._backward_auxiliary(minibatch, auxiliary_sums)
            ranks.all_reduce_gradients(parameters)
            norms += optimisers.clip_gradients(parameters, self._max_grad_norm)
            self._optimiser.step()
        totals = ranks.all_reduce_metrics(auxiliary_sums) | {"optimiser/grad_norm": norms}
        per_step = {name: total / (self._epochs * self._num_minibatches) for name, total in totals.items()}
        lr = self._optimiser.param_groups[0]["lr"]
        return means.peek(ranks) | per_step | {"optimiser/lr": lr} | ranks.pop_metrics()

    def _minibatches(self, steps: int, num_envs: int) -> Iterator[Tensor]:
        recurrent = self._rollout.first_state.shape[1] > 0
        for _ in range(self._epochs):
            yield from minibatches.plan(steps, num_envs, self._num_minibatches, self._shuffle, recurrent)

    def _backward_auxiliary(self, minibatch: Tensor, sums: dict[str, Any]) -> None:
        """In a scope of its own: a loss that outlived it would tie the weights to the wrong CUDA stream."""
        for name, value, weight in self._auxiliary_losses(minibatch):
            (weight * value).backward()
            sums[name] += value.detach()

    def _zero_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Those that `loss` reaches stay where they are, as a graph adds to them there."""
        kept = [weight.grad for weight in parameters if weight in self._kept_gradients and weight.grad is not None]
        if kept:
            torch._foreach_zero_(kept)
        for weight in parameters:
            if weight not in self._kept_gradients:
                weight.grad = None

    def _backward(self, chunk: Tensor, advantages: Tensor, value_targets: Tensor) -> dict[str, tuple[Any, float]]:
        """Returns each metric's mean, and how many samples that stands for."""
        terms = self._loss(take(self._rollout, chunk, advantages, value_targets))
        _share_of_mean(terms, chunk.numel(), self._minibatch_size).backward()
        return {name: (mean_of(value), count_of(value, chunk.numel())) for name, value in terms.items()}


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
