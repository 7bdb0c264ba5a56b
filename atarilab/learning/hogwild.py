"""One set of weights and optimiser moments that several processes update without locks (Recht et al., 2011)."""

import torch
from torch import Tensor, nn

from atarilab.environments import shard
from atarilab.learning.normalisers import ObsNormaliser


def _tensors(network: nn.Module, optimiser: torch.optim.Optimizer) -> list[Tensor]:
    moments = [value for weight in network.parameters() for _, value in sorted(optimiser.state[weight].items())]
    return [*network.parameters(), *network.buffers(), *moments]


def moving_buffers(local: nn.Module, shared: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """The pairs of buffers that a forward pass may change, such as spectral norm's vectors and batch statistics."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for ours, theirs in zip(local.modules(), shared.modules(), strict=True):
        if not isinstance(ours, ObsNormaliser):
            pairs += zip(ours.buffers(recurse=False), theirs.buffers(recurse=False), strict=True)
    return pairs


class SharedModel:
    """A copy, in shared memory, of a network on the CPU and its optimiser's state. Hand it to spawned processes."""

    def __init__(self, network: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        originals = [tensor.detach() for tensor in _tensors(network, optimiser)]
        self._layouts = [(tuple(tensor.shape), tensor.stride()) for tensor in originals]
        self._arrays = [shard.SharedArray((tensor.numel(),), tensor.numpy().dtype) for tensor in originals]
        for view, original in zip(self._views(), originals, strict=True):
            view.copy_(original)

    def _views(self) -> list[Tensor]:
        pairs = zip(self._arrays, self._layouts, strict=True)
        return [torch.from_numpy(array.view()).as_strided(*layout) for array, layout in pairs]

    def attach(self, network: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        """Makes a like network and optimiser work on the shared memory itself."""
        for tensor, view in zip(_tensors(network, optimiser), self._views(), strict=True):
            tensor.data = view

    @torch.no_grad()
    def copy_to(self, network: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        """Takes a snapshot, which holds still while it is saved or evaluated."""
        for tensor, view in zip(_tensors(network, optimiser), self._views(), strict=True):
            tensor.copy_(view)
