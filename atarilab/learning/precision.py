"""Mixed precision. bfloat16 keeps 8 bits of a number, which is too few for values, logits and Q-values."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from atarilab.errors import UsageError
from atarilab.kernels import rounded, switch

WITHOUT_FLOAT64 = {"mps"}
"""Kinds of device."""


def require_no_float64(network: nn.Module, device: torch.device) -> None:
    """Refuses to move float64 buffers to a device that has none. A normaliser's stay on the host by themselves."""
    if device.type not in WITHOUT_FLOAT64:
        return
    for module in network.modules():
        has_float64 = any(buffer.dtype == torch.float64 for buffer in module.buffers(recurse=False))
        if has_float64 and not getattr(module, "stays_on_host", False):
            raise UsageError(f"{type(module).__name__} needs float64, which {device.type} lacks. Use --device cpu.")


def cpu_has_bfloat16() -> bool:
    """Whether oneDNN has bfloat16 kernels for this processor."""
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def bfloat16(device: torch.device, on: bool) -> contextlib.AbstractContextManager[object]:
    """If `on`, convolutions and dense layers inside this block compute in bfloat16."""
    return torch.autocast(device.type, torch.bfloat16) if on else contextlib.nullcontext()


def in_float32(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`layer(x)`, outside any such block and without rounded weights. Converting its output would come too late."""
    if switch.is_eager() and rounded.in_use:
        with rounded.NO_COPIES.using():
            return in_float32(layer, x)
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return layer(x)
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.float())
