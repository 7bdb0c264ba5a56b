"""A policy's distribution over actions. Randomness is passed in as numbers in [0, 1), one for each of an action's."""

import math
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


Distribution = Categorical | Gaussian


def read(outputs: Tensor, log_std: Tensor | None) -> Distribution:
    """What an actor's outputs [..., A or D] mean. Only a policy with continuous actions has a `log_std`."""
    return Categorical(outputs.log_softmax(-1)) if log_std is None else Gaussian(outputs, log_std)
