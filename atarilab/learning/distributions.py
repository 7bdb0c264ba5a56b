"""A policy's distribution over actions. Randomness is passed in as numbers in [0, 1), one for each of an action's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def sample(probs: Tensor, uniform: Tensor) -> Tensor:
    """Draws from probs [..., A] by inverting their running sum at `uniform` [...], which lies in [0, 1)."""
    return (probs.cumsum(-1)[..., :-1] <= uniform.unsqueeze(-1)).sum(-1)


class Categorical(NamedTuple):
    """One of A actions. Actions are [...]."""

    log_probs: Tensor
    """[..., A]"""

    def sample(self, uniform: Tensor) -> Tensor:
        return sample(self.log_probs.exp(), uniform)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def first(self, steps: int) -> "Categorical":
        """The first `steps` along the time axis."""
        return Categorical(self.log_probs[:steps])


class MultiCategorical(NamedTuple):
    """D independent choices, for MultiDiscrete actions. Actions are [..., D].

    log pi(a) = sum_d log pi_d(a_d)
    """

    entries: tuple[Categorical, ...]

    @property
    def log_probs(self) -> Tensor:
        """[..., A] Those of each entry's choices, side by side."""
        return torch.cat([entry.log_probs for entry in self.entries], -1)

    def sample(self, uniform: Tensor) -> Tensor:
        return torch.stack([entry.sample(uniform[..., d]) for d, entry in enumerate(self.entries)], -1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return torch.stack([entry.log_prob(actions[..., d]) for d, entry in enumerate(self.entries)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([entry.entropy() for entry in self.entries]).sum(0)

    def first(self, steps: int) -> "MultiCategorical":
        """The first `steps` along the time axis."""
        return MultiCategorical(tuple(entry.first(steps) for entry in self.entries))


class Gaussian(NamedTuple):
    """D independent normal numbers. Actions are [..., D], unclipped: the environment clips them."""

    mean: Tensor
    """[..., D]"""
    log_std: Tensor
    """[D]"""

    def sample(self, uniform: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * torch.special.ndtri(uniform.clamp(1e-7, 1 - 1e-7)).to(self.mean.dtype)

    def log_prob(self, actions: Tensor) -> Tensor:
        return (-((actions - self.mean) / self.log_std.exp()).square() / 2 - self.log_std - _LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + _LOG_ROOT_TWO_PI + 0.5).sum().expand(self.mean.shape[:-1])

    def first(self, steps: int) -> "Gaussian":
        """The first `steps` along the time axis."""
        return Gaussian(self.mean[:steps], self.log_std)


Distribution = Categorical | MultiCategorical | Gaussian


def read(outputs: Tensor, log_std: Tensor | None, action_sizes: Sequence[int] = ()) -> Distribution:
    """What an actor's outputs [..., A or D] mean. Only a policy with continuous actions has a `log_std`.

    MultiDiscrete actions have `action_sizes`, which add up to A.
    """
    if action_sizes:
        logits = outputs.split(list(action_sizes), -1)
        return MultiCategorical(tuple(Categorical(entry.log_softmax(-1)) for entry in logits))
    return Categorical(outputs.log_softmax(-1)) if log_std is None else Gaussian(outputs, log_std)
