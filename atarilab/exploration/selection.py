"""Choosing actions. Randomness is passed in, so that it does not depend on the device or on how a batch is split."""

from torch import Tensor


def sample(probs: Tensor, uniform: Tensor) -> Tensor:
    """Draws from probs [..., A] by inverting their running sum at `uniform` [...], which lies in [0, 1)."""
    return (probs.cumsum(-1)[..., :-1] <= uniform.unsqueeze(-1)).sum(-1)
