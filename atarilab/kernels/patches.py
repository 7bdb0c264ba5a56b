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

from atarilab.kernels import dense, repeats

# A layer in which a larger share of the patches is new is faster dense.
_FIRST_LAYER_LIMIT = 0.35
_LATER_LAYER_LIMIT = 0.8

_LEAST_SORTED_WEIGHT = 8192  # entries, in the last layer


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
    places: Tensor | None
    """[n] Where each lies in its frame. None if they were sorted, as one then stands for several places."""
    inputs: list[Tensor]
    """For each later layer, [n, size * size]: the rows of the table before it that make up its new patches."""
    outputs: Tensor
    """[B, h, w] The rows of the last table that make up the feature maps."""


_plans: dict[tuple[object, ...], _Plan | None] | None = None


@contextlib.contextmanager
def reusing_plans() -> Iterator[None]:
    """Inside this block, networks that are given the same batch search it for repeats only once.

    The search may then also sort the patches, to find repeats that are not neighbours, as in a batch from a replay.
    """
    global _plans
    before = _plans
    _plans = {}
    try:
        yield
    finally:
        _plans = before


def _any_in_windows(mask: np.ndarray, axis: int, size: int, stride: int) -> np.ndarray:
    mask = mask.swapaxes(0, axis)
    covered = 1
    while covered < size:  # each round doubles the windows
        shift = min(covered, size - covered)
        mask = mask[:-shift] | mask[shift:]
        covered += shift
    return mask[::stride].swapaxes(0, axis)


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


def _make_plan(
    images: Tensor, padding: tuple[int, ...] | None, windows: Sequence[tuple[int, int]], may_sort: bool
) -> _Plan | None:
    """For as many layers as it pays, of these sizes and strides."""
    pixels = (F.pad(images, padding) if padding else images).permute(0, 2, 3, 1).contiguous().numpy()
    masks = [_new_patches(pixels, *windows[0])]
    if _share(masks[0]) > _FIRST_LAYER_LIMIT:
        return None
    for size, stride in windows[1:]:
        new = _any_in_windows(_any_in_windows(masks[-1], 0, size, stride), 1, size, stride)
        if _share(new) > _LATER_LAYER_LIMIT:
            break
        masks.append(new)
    sort = may_sort and len(masks) == len(windows)
    y, x, sample = _where(masks[0])
    patches, rows = _table(_cut_out(pixels, *windows[0], (sample, y, x)).numpy(), masks[0], sort)
    places = None if sort else torch.from_numpy(y * masks[0].shape[1] + x)
    inputs = []
    for (size, stride), new in zip(windows[1:], masks[1:], strict=False):
        y, x, sample = _where(new)
        _, width, count = rows.shape
        corners = (y * width + x) * (stride * count) + sample
        offsets = np.add.outer(np.arange(size) * width, np.arange(size)).reshape(-1) * count
        table, rows = _table(rows.take(corners[:, None] + offsets), new, sort)
        inputs.append(table)
    return _Plan(patches, places, inputs, torch.from_numpy(rows.transpose(2, 0, 1).copy()))


def _share(new: np.ndarray) -> float:
    return np.count_nonzero(new) / new.size


def _where(new: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row, column and sample of each new patch."""
    _, width, count = new.shape
    indices = _filled(np.flatnonzero(new))
    places = indices // count  # `unravel_index` and `divmod` are several times slower
    rows = places // width
    return rows, places - rows * width, indices - places * count


def _filled(indices: np.ndarray) -> np.ndarray:
    """The last is repeated to fill a table, and never looked up again."""
    return indices.take(np.arange(dense.padded(len(indices))), mode="clip")


def _table(patches: np.ndarray, new: np.ndarray, sort: bool) -> tuple[Tensor, np.ndarray]:
    """The table of the `new` patches [n, width], and the row in it of every patch [h, w, B]."""
    rows = new.cumsum().reshape(new.shape) - 1  # the first sample is always new, so a running count is the latest row
    if sort:
        kept, numbers = repeats.distinct(patches[: rows[-1, -1, -1] + 1])
        patches = patches.take(_filled(kept), 0)
        rows = numbers.take(rows)
    return torch.from_numpy(patches), rows


def _plan(images: Tensor, padding: tuple[int, ...] | None, convs: Sequence[nn.Conv2d], by_place: bool) -> _Plan | None:
    windows = [(conv.kernel_size[0], conv.stride[0]) for conv in convs]
    if _plans is None or images.is_inference():  # such a tensor does not count its changes
        return _make_plan(images, padding, windows, may_sort=False)
    # Holding the batch keeps its id from being reused.
    key = id(images), images._version, padding, *windows, by_place, images
    if key not in _plans:
        # Sorting pays through the later layers, which have much to save only if they are large and overlap.
        pays = convs[-1].weight.numel() >= _LEAST_SORTED_WEIGHT and all(stride < size for size, stride in windows)
        _plans[key] = _make_plan(images, padding, windows, may_sort=pays and not by_place)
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
    plan = _plan(images, padding, convs, by_place=obs_normaliser is not None)
    if plan is None:
        return None
    first, *later = convs
    weight = as_matrix(first)
    rounds = torch.is_autocast_enabled("cpu") and not obs_normaliser  # bytes are exact in autocast's type too
    inputs = plan.patches.to(torch.get_autocast_dtype("cpu") if rounds else weight.dtype, copy=True)
    if obs_normaliser:  # only the new patches are whitened, each with the statistics of its place
        assert plan.places is not None
        by_pixel = torch.stack(obs_normaliser.coefficients(images.shape[1])).permute(0, 2, 3, 1).contiguous().numpy()
        mean, scale = _cut_out(by_pixel, first.kernel_size[0], first.stride[0], ()).flatten(1, 2)
        inputs.sub_(mean.index_select(0, plan.places)).mul_(scale.index_select(0, plan.places))
        inputs.clamp_(-obs_normaliser.clip, obs_normaliser.clip)
    else:
        weight = weight / 255
    table = activation(dense.linear(inputs, weight, first.bias))
    for conv, rows in zip(later, plan.inputs, strict=False):
        table = activation(dense.linear(_look_up(table, rows).flatten(1), as_matrix(conv), conv.bias))
    return _look_up(table, plan.outputs).permute(0, 3, 1, 2), 1 + len(plan.inputs)
