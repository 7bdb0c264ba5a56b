"""Products with bfloat16 copies of large weights. Each copy is kept until its weight changes.

Autocast rounds a weight anew in every block, which on a CPU costs as much as a few rows' product saves. With a copy
that is kept, a target network is rounded once in thousands of updates, and acting reads half the bytes.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from atarilab.kernels import recording, switch

_WATCHED = 61  # entries of each weight. A prime, so that they do not fall in a few columns.


class _Copy:
    """Torch counts the changes to a tensor, but not those made through `.data`. So some entries are watched too."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._rounded = torch.empty(weight.shape, dtype=torch.bfloat16)
        self._watched = np.empty(0)
        self.stamp: tuple[int, int, bytes] | None = None
        """Of the weight, when it was last rounded."""

    def up_to_date(self) -> Tensor:
        if self.stamp != self._stamp():
            self.round()
        return self._rounded

    def round(self) -> None:
        weight = self.weight.detach()
        self._rounded.copy_(weight)
        self._watched = weight.view(-1).numpy()[:: weight.numel() // _WATCHED]
        self.stamp = self._stamp()

    def _stamp(self) -> tuple[int, int, bytes]:
        return self.weight._version, self.weight.data_ptr(), self._watched.tobytes()


class RoundedWeights:
    """Copies of `weights`, which are large, contiguous and on the CPU."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._copies = {weight: _Copy(weight) for weight in weights}

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """Inside this block, dense layers multiply a few rows by these copies."""
        global in_use
        before = in_use
        in_use = self._copies
        try:
            yield
        finally:
            in_use = before

    def refresh(self) -> None:
        """Call it after an optimiser's step: torch does not count the changes that a fused one makes."""
        for copy in reversed(self._copies.values()):  # the weight that was stepped last is still in the cache
            if copy.weight.requires_grad and copy.stamp is not None:
                copy.round()


in_use: dict[Tensor, _Copy] = {}

NO_COPIES = RoundedWeights([])


class _AsCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return in_use[weight].up_to_date().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.float()


def copy_of(weight: Tensor) -> Tensor:
    """`weight.bfloat16()`, with its gradient."""
    return _AsCopy.apply(weight) if torch.is_grad_enabled() else recording.renewed(in_use[weight].up_to_date)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`torch.nn.functional.linear` of a few rows in bfloat16, which `weight` is in already."""
    x = x.bfloat16()
    if x.numel() > x.shape[-1]:  # oneDNN copies its second factor into blocks, so that should be the small one
        return torch.mm(weight, x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)
    return switch.without_onednn(F.linear, x, weight)  # for one row, that is twice as fast
