"""What a function asks of the device, operation by operation. A CUDA graph can replay that and nothing else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from atarilab.kernels.buffers import address

_READ_BACKS = {"_local_scalar_dense", "equal", "is_nonzero", "masked_select", "nonzero", "_unique2", "unique_dim"}


def _summary(value: Any, device: torch.device) -> Any:
    """What a graph holds fixed of an argument: a tensor's shape, and anything else as it is."""
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, int | float) else None
    is_host_scalar = value.is_cpu and device.type != "cpu" and value.dim() == 0
    return repr(value.item()) if is_host_scalar else tuple(value.shape)


class Trace(TorchDispatchMode):
    """Notes the operations on `device` that run inside its block."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.operations: list[tuple[Any, ...]] = []
        self.obstacle = ""
        """The first thing that no graph can do, in words."""
        self.outside: dict[int, torch.UntypedStorage] = {}
        """The memory that was used and not made here, by its address. While it is held, no other can take that."""
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "profiler":
            return result
        name = func.overloadpacket.__name__
        self._note_memory(name, (args, kwargs), result)
        leaves = _pytree.tree_leaves((args, kwargs, result))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        by_mask = by_mask and (name == "index" or args[2].dim() > 0)  # one number is filled in without looking
        if name in _READ_BACKS or by_mask:
            self.obstacle = self.obstacle or f"it reads a result back from the device ({name})"
        elif name == "lift_fresh" and (result.dim() or not result.is_cpu):
            self.obstacle = self.obstacle or "it makes a tensor from Python's numbers"
        elif any(tensor.device.type != self._device.type and tensor.dim() and tensor.numel() for tensor in tensors):
            self.obstacle = self.obstacle or f"it computes on the host ({name})"
        self.operations.append((name, *(_summary(leaf, self._device) for leaf in leaves)))
        return result

    def _note_memory(self, name: str, inputs: Any, results: Any) -> None:
        for tensor in _pytree.tree_leaves(inputs):
            is_on_device = isinstance(tensor, Tensor) and tensor.device.type == self._device.type
            if is_on_device and name != "lift_fresh" and address(tensor) not in self._made:
                self.outside.setdefault(address(tensor), tensor.untyped_storage())
        made = {address(tensor) for tensor in _pytree.tree_leaves(results) if isinstance(tensor, Tensor)}
        self._made |= made - self.outside.keys()


def traced(work: Callable[[], Any], device: torch.device) -> tuple[Any, Trace]:
    """Runs `work`. The Python numbers among its results count as part of the trace."""
    with Trace(device) as trace:
        results = work()
    trace.operations.append(tuple(_summary(leaf, device) for leaf in _pytree.tree_leaves(results)))
    return results, trace
