"""Dense products in the way that is fastest on a CPU.

Torch gives float32 products to MKL, which leaves AVX-512 unused on processors that are not Intel's. oneDNN, which
torch uses for convolutions, is twice as fast there. Elsewhere MKL is slow on a batch of about 32 rows, unless the
product is transposed. The choice follows from the processor and the shapes, never from a timing, so that a run
repeats exactly.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atarilab.kernels import rounded, switch

_LEAST_ROWS = 2
_LEAST_PRODUCTS = 3_000_000  # a smaller product does not repay oneDNN's set-up
_TRANSPOSED_ROWS = range(17, 49)
_FEW_ROWS = 64
_LARGE_WEIGHT = 2**20  # entries. It does not fit in a core's cache, so reading it is most of a few rows' cost.

AVAILABLE = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _mkl_is_slow() -> bool:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as info:
        return "AuthenticAMD" in info.read(200) and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


use_onednn = AVAILABLE and _mkl_is_slow()


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def streams_weight(rows: int, weight: Tensor) -> bool:
    """Whether oneDNN takes this product in one pass over `weight`, for little more than it costs to read it."""
    return use_onednn and 0 < rows <= _FEW_ROWS and weight.numel() >= _LARGE_WEIGHT


def rounded_weights(networks: Iterable[nn.Module]) -> rounded.RoundedWeights:
    """bfloat16 copies of those of the networks' weights that gain by one on this processor."""
    matrices = (weight for network in networks for weight in network.parameters() if weight.dim() == 2)
    large = (weight for weight in matrices if weight.is_cpu and streams_weight(1, weight))
    return rounded.RoundedWeights(weight for weight in large if weight.is_contiguous())


def uses_copies(x: Tensor, *weights: Tensor) -> bool:
    """Whether `x` is multiplied by the bfloat16 copies of these weights."""
    if not (rounded.in_use and switch.enabled and switch.is_eager()):
        return False
    return all(weight in rounded.in_use for weight in weights) and 0 < x.numel() <= _FEW_ROWS * x.shape[-1]


def _by_row(columns: Tensor, bias: Tensor | None) -> Tensor:
    """[out, rows] -> [rows, out], plus the bias. It is never a view, which a ReLU could not change in place."""
    output = columns.T.clone(memory_format=torch.contiguous_format)
    return output if bias is None else output.add_(bias)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not streams_weight(len(x), weight):
        return onednn_product(x, weight, bias)
    # oneDNN copies its second factor into blocks, so that should be the small one.
    return _by_row(onednn_product(weight, x), bias)


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _by_row(torch.mm(weight, x.T), bias)


def _plain_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad
    return grad @ weight if for_x else None, grad.T @ x if for_weight else None, grad.sum(0) if for_bias else None


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _by_onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # create_graph=True, and oneDNN's product has no gradient of its own
            return _plain_gradients(ctx, grad)
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            onednn_product(grad, weight.T) if for_x else None,
            onednn_product(grad.T, x.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


class _TransposedLinear(torch.autograd.Function):
    """Only the forward product gains, so the gradients are not left to autograd, which would transpose them too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _plain_gradients(ctx, grad)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if uses_copies(x, weight):
        output = rounded.product(x, rounded.copy_of(weight))
        return output.float() if bias is None else output + bias
    rows = x.numel() // x.shape[-1]
    large = rows >= _LEAST_ROWS and rows * weight.numel() >= _LEAST_PRODUCTS
    large = large or (weight.is_contiguous() and streams_weight(rows, weight))  # copying a slice would cost more
    pays = large and (use_onednn or rows in _TRANSPOSED_ROWS) and x.is_cpu and x.dtype == torch.float32
    if not (pays and switch.enabled and switch.is_eager()) or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled():
        function = _OneDnnLinear.apply if use_onednn else _TransposedLinear.apply
    else:
        function = _by_onednn if use_onednn else _transposed
    flat = function(x.reshape(rows, -1).contiguous(), weight.contiguous(), bias)
    return flat if x.dim() == 2 else flat.view(*x.shape[:-1], -1)


def padded(rows: int) -> int:
    """A row count to use in the place of one that varies: oneDNN builds and keeps a kernel for every new shape."""
    unit = 1 << max(rows.bit_length() - 3, 0) if use_onednn else 1
    return -(-rows // unit) * unit


class Linear(nn.Linear):
    """`torch.nn.Linear`, through `linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
