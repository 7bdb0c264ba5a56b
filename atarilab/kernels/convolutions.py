"""The fast path through the first layers of an encoder.

It takes over a leading run of plain convolutions, each followed by one and the same ReLU or leaky ReLU. It stops at the
first module that is anything else or has a hook, and torch runs the rest as written.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atarilab.kernels import patches, switch

SMALLEST_SHARED_BATCH = 16  # below this, finding repeated patches costs more than it saves
_SHORTEST_SHARED_SEGMENT = 4  # but one game's consecutive frames repeat more

_MOST_LONE_PRODUCTS = 4_000_000  # each of the Nature encoder's layers has fewer; a large one repays oneDNN's set-up


def _is_plain(conv: Any) -> bool:
    if not switch.is_exactly(conv, nn.Conv2d):
        return False
    rows, columns = conv.weight.shape[2:]
    square = conv.kernel_size == (rows, columns) == (columns, rows)
    even_stride = isinstance(conv.stride, tuple) and conv.stride[0] == conv.stride[-1]
    return square and even_stride and conv.padding == (0, 0) and conv.dilation == (1, 1) and conv.groups == 1


def _slope(activation: nn.Module) -> float:
    return activation.negative_slope if isinstance(activation, nn.LeakyReLU) else 0.0


def known_prefix(layers: nn.Module) -> tuple[list[nn.Conv2d], float]:
    """The convolutions of `layers` that the fast path may take over, and their activation's slope below 0."""
    if not (switch.enabled and switch.is_exactly(layers, nn.Sequential)):
        return [], 0.0
    modules: list[Any] = list(layers._modules.values())
    slope = _slope(modules[1]) if len(modules) > 1 else 0.0
    convs = []
    for conv, activation in zip(modules[::2], modules[1::2], strict=False):
        known = _is_plain(conv) and switch.is_exactly(activation, nn.ReLU, nn.LeakyReLU)
        if not known or _slope(activation) != slope or slope < 0:
            break
        convs.append(conv)
    return convs, slope if convs else 0.0


def activation(slope: float) -> Callable[[Tensor], Tensor]:
    """A ReLU or a leaky one, in place."""
    return functools.partial(F.leaky_relu_, negative_slope=slope) if slope else F.relu_


def can_share_patches(images: Tensor, segments: bool = False) -> bool:
    """Whether `patches.convolve` can take this batch, and may gain on it.

    With `segments`, a batch that needs a gradient is taken to be of consecutive frames.
    """
    least = _SHORTEST_SHARED_SEGMENT if segments and torch.is_grad_enabled() else SMALLEST_SHARED_BATCH
    return images.shape[0] >= least and images.is_cpu and not images.requires_grad and switch.is_eager()


def first_convolution(x: Tensor, conv: nn.Conv2d, scale: float) -> Tensor:
    """`conv(scale * x)`. The scale goes into the weights, which are fewer than the pixels."""
    weight = conv.weight * scale
    stride = conv.stride[0]
    if x.shape[1] == 1 and all(side % stride == 0 for side in (*x.shape[2:], conv.kernel_size[0])):
        # The weight gradient of a one-channel convolution is six times slower than that of this equal one.
        x = F.pixel_unshuffle(x, stride).contiguous(memory_format=torch.channels_last)
        weight = F.pixel_unshuffle(weight, stride)
        stride = 1
    return F.conv2d(x, weight, conv.bias, stride)


def is_lone(x: Tensor) -> bool:
    """Whether `x` is one frame on a CPU that needs no gradient, as when an agent acts in one game."""
    plain = x.is_cpu and not torch.is_grad_enabled() and switch.is_eager()
    return plain and x.shape[0] == 1 and not torch.is_autocast_enabled("cpu")


def lone_convolution(x: Tensor, conv: nn.Conv2d, scale: float) -> Tensor:
    """`conv(scale * x)` for one frame. A small one is a single product, of the frame's patches and the kernels."""
    kernels = patches.as_matrix(conv)
    bias = conv.bias
    size = conv.kernel_size[0]
    stride = conv.stride[0]
    _, channels, height, width = x.shape
    rows = (height - size) // stride + 1
    columns = (width - size) // stride + 1
    if bias is None or min(rows, columns) < 1 or rows * columns * kernels.numel() > _MOST_LONE_PRODUCTS:
        return conv(x) if scale == 1 else first_convolution(x, conv, scale)
    _, per_channel, per_row, per_column = x.stride()
    strides = stride * per_row, stride * per_column, per_row, per_column, per_channel
    windows = x.as_strided((rows, columns, size, size, channels), strides).reshape(rows * columns, -1)
    maps = torch.addmm(bias, windows, kernels.T, alpha=scale)
    count = maps.shape[1]
    return maps.as_strided((1, count, rows, columns), (maps.numel(), 1, columns * count, count))


class Padded:
    """A normaliser for frames that have gained rows below and columns on the right, which it turns into zeros."""

    def __init__(self, obs_normaliser: patches.PixelNormaliser, padding: tuple[int, int, int, int]) -> None:
        self.clip = obs_normaliser.clip
        self._obs_normaliser = obs_normaliser
        self._padding = padding

    def coefficients(self, channels: int) -> tuple[Tensor, Tensor]:
        mean, scale = self._obs_normaliser.coefficients(channels)
        return F.pad(mean, self._padding), F.pad(scale, self._padding)
