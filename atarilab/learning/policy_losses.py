"""Losses of policy-gradient methods. Each comes back per sample."""

from typing import NamedTuple

import torch
from torch import Tensor


class PpoTerms(NamedTuple):
    """Each is [...], one value per sample."""

    loss: Tensor
    kl: Tensor
    """An estimate of KL(old policy, new policy) that is never negative: ratio - 1 - log(ratio)."""
    clipped: Tensor
    """1 where the probability ratio is outside the clip range."""

    def metrics(self) -> dict[str, Tensor]:
        """Under their names in the logs."""
        return {"loss/policy": self.loss, "policy/kl": self.kl, "policy/clip_fraction": self.clipped}


def ppo(new_log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> PpoTerms:
    """The clipped surrogate objective of Schulman et al. (2017), negated.

    ratio = pi(a | s) / pi_old(a | s)
    loss = -min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A)
    """
    assert new_log_probs.shape == old_log_probs.shape == advantages.shape
    log_ratio = new_log_probs - old_log_probs
    ratio = log_ratio.exp()
    loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    ratio = ratio.detach()
    log_ratio = log_ratio.detach()
    return PpoTerms(loss, ratio - 1 - log_ratio, ((ratio - 1).abs() > clip).to(ratio.dtype))
