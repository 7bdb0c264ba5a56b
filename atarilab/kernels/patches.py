"""Convolutions that compute each run of identical patches once.

Most of an Atari screen is the same in one sample of a batch as in the sample before it: in Montezuma's Revenge,
about 88% of the first layer's patches and 67% of the second's. Equal patches give equal outputs, so a layer can
keep a table of distinct outputs and, for every sample and position, the number of its row. The result and its
gradients are those of the dense convolution, up to the order of floating-point sums, for any batch in any order.

This pays on a CPU only: it needs data-dependent shapes, which on a GPU would mean synchronising.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from atarilab.kernels import dense

# A layer in which a larger share of the patches is new is faster dense.
_FIRST_LAYER_LIMIT = 0.35
_LATER_LAYER_LIMIT = 0.8


class PixelNormaliser(Protocol):
    """Turns each pixel x into clamp((x - mean) * scale, -clip, clip)."""

    clip: float

    def coefficients(self, channels: int) -> tuple[Tensor, Tensor]:
        """The mean and the scale, each [C, H, W]."""
        ...


def _any_in_windows(mask: np.ndarray, axis: int, size: int, stride: int) -> np.ndarray:
    mask = mask.swapaxes(0, axis)
    last_start = (len(mask) - size) // stride * stride
    found = mask[: last_start + 1 : stride].copy(order="K")
    for offset in range(1, size):
        found |= mask[offset : offset + last_start + 1 : stride]
    return found.swapaxes(0, axis)


def _new_patches(pixels: np.ndarray, size: int, stride: int) -> np.ndarray:
    """[B, H, W, C] -> [h, w, B]: whether each patch differs from the same patch of the previous sample."""
    pixel_bytes = pixels.shape[3] * pixels.itemsize
    word = int(np.gcd.reduce([8, *(pixel_bytes * count for count in (size, stride, pixels.shape[2]))]))
    words = pixels.reshape(*pixels.shape[:2], -1).view(f"u{word}")  # comparing up to 8 bytes at a time
    differs = np.ones(words.shape, bool)
    np.not_equal(words[1:], words[:-1], out=differs[1:])
    rows = np.ascontiguousarray(_any_in_windows(differs, 1, size, stride).transpose(1, 2, 0))
    return _any_in_windows(rows, 1, size * pixel_bytes // word, stride * pixel_bytes // word)


def _windows(pixels: np.ndarray, size: int, stride: int) -> np.ndarray:
    """[B, H, W, C] -> a view [B, h, w, size, size * C] of every patch."""
    channels = pixels.shape[3]
    lines = pixels.reshape(*pixels.shape[:2], -1)
    windows = sliding_window_view(lines, (size, size * channels), (1, 2), writeable=True)
    return windows[:, ::stride, :: stride * channels]


def _look_up(table: Tensor, rows: np.ndarray) -> Tensor:
    """[n, C] and row numbers [...] -> [..., C]."""
    return table.index_select(0, torch.from_numpy(np.ascontiguousarray(rows).reshape(-1))).view(*rows.shape, -1)


def convolve(
    images: Tensor,
    convs: Sequence[nn.Conv2d],
    activation: Callable[[Tensor], Tensor],
    obs_normaliser: PixelNormaliser | None,
) -> tuple[Tensor, int] | None:
    """Applies leading `convs` (square, unpadded) to whitened or scaled bytes, each with `activation`, while it pays.

    Returns the feature maps [B, C, h, w] and how many layers they have been through, or None if not even one pays.
    """
    pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
    new = _new_patches(pixels, convs[0].kernel_size[0], convs[0].stride[0])
    table = torch.empty(0)
    rows = np.empty(0)
    depth = 0
    for conv in convs:
        size = conv.kernel_size[0]
        stride = conv.stride[0]
        if depth:
            new = _any_in_windows(_any_in_windows(new, 0, size, stride), 1, size, stride)
        flat = np.flatnonzero(new)
        if len(flat) > (_LATER_LAYER_LIMIT if depth else _FIRST_LAYER_LIMIT) * new.size:
            break
        flat = np.concatenate([flat, flat[-1:].repeat(dense.padded(len(flat)) - len(flat))])  # never looked up
        y, x, sample = np.unravel_index(flat, new.shape)
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)  # [out, size * size * C]
        if depth:
            inputs = _look_up(table, sliding_window_view(rows, (size, size), (0, 1))[y * stride, x * stride, sample])
        else:
            inputs = torch.from_numpy(_windows(pixels, size, stride)[sample, y, x]).to(weight.dtype)
            if obs_normaliser:  # only the new patches are whitened, each with the statistics of its place
                coefficients = torch.stack(obs_normaliser.coefficients(pixels.shape[3]))
                by_place = coefficients.permute(0, 2, 3, 1).contiguous().numpy()
                mean, scale = torch.from_numpy(_windows(by_place, size, stride).reshape(2, -1, weight.shape[1]))
                places = torch.from_numpy(flat // len(pixels))
                inputs = inputs.flatten(1).sub_(mean.index_select(0, places)).mul_(scale.index_select(0, places))
                inputs.clamp_(-obs_normaliser.clip, obs_normaliser.clip)
            else:
                weight = weight / 255
        table = activation(dense.linear(inputs.flatten(1), weight, conv.bias))
        # Samples are the last axis and the first sample is always new, so a running count is the latest new row.
        rows = new.cumsum().reshape(new.shape) - 1
        depth += 1
    return (_look_up(table, rows.transpose(2, 0, 1)).permute(0, 3, 1, 2), depth) if depth else None
