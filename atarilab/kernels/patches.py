"""Convolutions that compute each run of identical patches once.

Most of an Atari screen is the same in one sample of a batch as in the sample before it: in Montezuma's Revenge,
about 88% of the first layer's patches and 67% of the second's. Equal patches give equal outputs, so a layer can
keep a table of distinct outputs and, for every sample and position, the number of its row. The result and its
gradients are those of the dense convolution, up to the order of floating-point sums, for any batch in any order.

This pays on a CPU only: it needs data-dependent shapes, which on a GPU would mean synchronising.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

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


class _Plan(NamedTuple):
    """What there is to compute for a batch. It does not depend on the weights."""

    patches: Tensor
    """[n, size * size * C] The first layer's new patches."""
    places: np.ndarray
    """[n] Where each lies in its frame."""
    inputs: list[Tensor]
    """For each later layer, [n, size * size]: the rows of the table before it that make up its new patches."""
    outputs: Tensor
    """[B, h, w] The rows of the last table that make up the feature maps."""


_plans: dict[tuple[object, ...], _Plan | None] | None = None


@contextlib.contextmanager
def reusing_plans() -> Iterator[None]:
    """Inside this block, networks that are given the same batch search it for repeats only once."""
    global _plans
    before = _plans
    _plans = {}
    try:
        yield
    finally:
        _plans = before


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
    word = math.gcd(8, pixel_bytes * math.gcd(size, stride, pixels.shape[2]))
    words = pixels.reshape(*pixels.shape[:2], -1).view(f"u{word}")  # comparing up to 8 bytes at a time
    differs = np.empty(words.shape, bool)
    differs[0] = True
    np.not_equal(words[1:], words[:-1], out=differs[1:])
    rows = np.ascontiguousarray(_any_in_windows(differs, 1, size, stride).transpose(1, 2, 0))
    return _any_in_windows(rows, 1, size * pixel_bytes // word, stride * pixel_bytes // word)


def _cut_out(pixels: np.ndarray, size: int, stride: int, where: tuple[np.ndarray | slice, ...]) -> Tensor:
    """[B, H, W, C] -> [..., size * size * C]: the patches that `where` picks by sample, row and column."""
    count, height, width, channels = pixels.shape
    per_sample, per_row, per_pixel, _ = pixels.strides
    shape = count, (height - size) // stride + 1, (width - size) // stride + 1, size
    line = f"V{size * channels * pixels.itemsize}"  # NumPy copies a patch's line faster as one item
    lines = np.ndarray(shape, line, pixels, strides=(per_sample, stride * per_row, stride * per_pixel, per_row))
    return torch.from_numpy(np.ascontiguousarray(lines[where]).view(pixels.dtype))


def _look_up(table: Tensor, rows: Tensor) -> Tensor:
    """[n, C] and row numbers [...] -> [..., C]."""
    return table.index_select(0, rows.view(-1)).view(*rows.shape, -1)


def _make_plan(images: Tensor, padding: tuple[int, ...] | None, windows: Sequence[tuple[int, int]]) -> _Plan | None:
    """For as many layers as it pays, of these sizes and strides."""
    pixels = (F.pad(images, padding) if padding else images).permute(0, 2, 3, 1).contiguous().numpy()
    new = _new_patches(pixels, *windows[0])
    if np.count_nonzero(new) > _FIRST_LAYER_LIMIT * new.size:
        return None
    y, x, sample = _where(new)
    patches = _cut_out(pixels, *windows[0], (sample, y, x))
    places = y * new.shape[1] + x
    rows = _rows(new)
    inputs = []
    for size, stride in windows[1:]:
        new = _any_in_windows(_any_in_windows(new, 0, size, stride), 1, size, stride)
        if np.count_nonzero(new) > _LATER_LAYER_LIMIT * new.size:
            break
        y, x, sample = _where(new)
        _, width, count = rows.shape
        corners = (y * width + x) * (stride * count) + sample
        offsets = np.add.outer(np.arange(size) * width, np.arange(size)).reshape(-1) * count
        inputs.append(torch.from_numpy(rows.take(corners[:, None] + offsets)))
        rows = _rows(new)
    return _Plan(patches, places, inputs, torch.from_numpy(rows.transpose(2, 0, 1).copy()))


def _where(new: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row, column and sample of each new patch. The last is repeated to fill a table, and never looked up again."""
    flat = np.flatnonzero(new)
    return np.unravel_index(flat.take(np.arange(dense.padded(len(flat))), mode="clip"), new.shape)


def _rows(new: np.ndarray) -> np.ndarray:
    """[h, w, B] Each patch's row in the table. The first sample is always new, so a running count is the latest row."""
    return new.cumsum().reshape(new.shape) - 1


def _plan(images: Tensor, padding: tuple[int, ...] | None, convs: Sequence[nn.Conv2d]) -> _Plan | None:
    windows = [(conv.kernel_size[0], conv.stride[0]) for conv in convs]
    if _plans is None or images.is_inference():  # such a tensor does not count its changes
        return _make_plan(images, padding, windows)
    key = id(images), images._version, padding, *windows, images  # holding the batch keeps its id from being reused
    if key not in _plans:
        _plans[key] = _make_plan(images, padding, windows)
    return _plans[key]


def as_matrix(conv: nn.Conv2d) -> Tensor:
    """[out, size * size * C]"""
    return conv.weight.permute(0, 2, 3, 1).flatten(1)


def convolve(
    images: Tensor,
    convs: Sequence[nn.Conv2d],
    activation: Callable[[Tensor], Tensor],
    obs_normaliser: PixelNormaliser | None,
    padding: tuple[int, ...] | None = None,
) -> tuple[Tensor, int] | None:
    """Applies leading `convs` (square, unpadded) to whitened or scaled bytes, each with `activation`, while it pays.

    The images gain zeros first, if there is `padding` as `torch.nn.functional.pad` takes it.
    Returns the feature maps [B, C, h, w] and how many layers they have been through, or None if not even one pays.
    """
    plan = _plan(images, padding, convs)
    if plan is None:
        return None
    first, *later = convs
    weight = as_matrix(first)
    inputs = plan.patches.to(weight.dtype, copy=True)
    if obs_normaliser:  # only the new patches are whitened, each with the statistics of its place
        by_pixel = torch.stack(obs_normaliser.coefficients(images.shape[1])).permute(0, 2, 3, 1).contiguous().numpy()
        mean, scale = _cut_out(by_pixel, first.kernel_size[0], first.stride[0], ()).flatten(1, 2)
        places = torch.from_numpy(plan.places)
        inputs.sub_(mean.index_select(0, places)).mul_(scale.index_select(0, places))
        inputs.clamp_(-obs_normaliser.clip, obs_normaliser.clip)
    else:
        weight = weight / 255
    table = activation(dense.linear(inputs, weight, first.bias))
    for conv, rows in zip(later, plan.inputs, strict=False):
        table = activation(dense.linear(_look_up(table, rows).flatten(1), as_matrix(conv), conv.bias))
    return _look_up(table, plan.outputs).permute(0, 3, 1, 2), 1 + len(plan.inputs)
