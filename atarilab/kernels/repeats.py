"""Finds the patches of a batch of images that equal the same patch of another sample."""

import math

import numpy as np

SMALL_BATCH = 48
"""A batch of up to this many is compared in every pair, and only for a backward pass.

It cannot pass 53: a set of samples is summed in a float64, with one bit for each.
"""

_LEAST_TILE_SIDE = 4  # pixels. Smaller tiles are too many to compare in pairs.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # times 2^64. Its powers are the hash's multipliers.


def _over_windows(join: np.ufunc, values: np.ndarray, axis: int, size: int, stride: int) -> np.ndarray:
    values = values.swapaxes(0, axis)
    last_start = (len(values) - size) // stride * stride
    joined = values[: last_start + 1 : stride].copy(order="K")
    for offset in range(1, size):
        join(joined, values[offset : offset + last_start + 1 : stride], out=joined)
    return joined.swapaxes(0, axis)


def _over_squares(join: np.ufunc, values: np.ndarray, size: int, stride: int) -> np.ndarray:
    return _over_windows(join, _over_windows(join, values, 0, size, stride), 1, size, stride)


class OfPreviousSample:
    """Compares each patch of pixels [B, H, W, C] with the sample before it. That suits the steps of a rollout."""

    new: np.ndarray
    """[h, w, B] Whether a patch has to be computed."""

    def __init__(self, pixels: np.ndarray, size: int, stride: int) -> None:
        pixel_bytes = pixels.shape[3] * pixels.itemsize
        word = math.gcd(8, *(pixel_bytes * count for count in (size, stride, pixels.shape[2])))
        words = pixels.reshape(*pixels.shape[:2], -1).view(f"u{word}")  # comparing up to 8 bytes at a time
        differs = np.ones(words.shape, bool)
        np.not_equal(words[1:], words[:-1], out=differs[1:])
        lines = np.ascontiguousarray(_over_windows(np.logical_or, differs, 1, size, stride).transpose(1, 2, 0))
        self.new = _over_windows(np.logical_or, lines, 1, size * pixel_bytes // word, stride * pixel_bytes // word)

    def widen(self, size: int, stride: int) -> None:
        """Moves on to the patches of the next convolution, which are squares of the present ones."""
        self.new = _over_squares(np.logical_or, self.new, size, stride)

    def rows(self) -> np.ndarray:
        """[h, w, B] For each patch, the number of the new one that it equals."""
        # Samples are the last axis and the first sample is always new, so a running count is the latest new patch.
        return self.new.cumsum().reshape(self.new.shape) - 1


def _tiles(pixels: np.ndarray, side: int) -> np.ndarray:
    """[B, H, W, C] -> [B, H // side, W // side, words]: the bytes of each whole square of this side."""
    count, height, width, channels = pixels.shape
    whole = pixels[:, : height - height % side, : width - width % side]
    line_bytes = side * channels * pixels.itemsize
    lines = whole.reshape(count, height // side, side, -1).view(f"V{line_bytes}")
    tiles = np.ascontiguousarray(lines.swapaxes(2, 3)).view(np.uint8)
    return tiles.view(f"u{math.gcd(8, side * line_bytes)}")


def _hashes(tiles: np.ndarray) -> np.ndarray:
    multipliers = np.full(tiles.shape[-1], _GOLDEN_RATIO).cumprod()
    return (tiles @ multipliers >> 48).astype(np.uint16)


def _equal_samples(tiles: np.ndarray) -> np.ndarray:
    """[B, places, words] -> [places, B]: sets of samples whose tiles are equal, with a bit for each sample.

    A hash proposes each match and the words confirm it, so a collision only loses a match.
    """
    count, places, words = tiles.shape
    hashes = _hashes(tiles)
    samples = np.arange(count, dtype=np.uint8)
    last_match = ((hashes[:, None] == hashes) * samples[:, None, None]).max(0)
    matches = last_match.astype(np.intp) * places + np.arange(places)  # numbers of tiles
    collided = np.flatnonzero(tiles != tiles.reshape(-1, words).take(matches, axis=0)) // words
    matches.flat[collided] = collided
    sets = np.bincount(matches.ravel(), (2.0 ** np.arange(count)).repeat(places)).astype(np.int64)
    return sets[np.ascontiguousarray(matches.T)]


class OfAnySample:
    """Compares the patches of every pair of samples. That suits a replay's batch, in which neighbours are unrelated.

    Two patches are equal if all of their tiles are. So a patch's set of equal samples is what its tiles' sets share.
    """

    def __init__(self, pixels: np.ndarray, size: int, stride: int) -> None:
        side = math.gcd(size, stride)
        tiles = _tiles(pixels, side)
        count, height, width, words = tiles.shape
        self._equal = _equal_samples(tiles.reshape(count, -1, words)).reshape(height, width, count)
        self.widen(size // side, stride // side)

    def widen(self, size: int, stride: int) -> None:
        self._equal = _over_squares(np.bitwise_and, self._equal, size, stride)
        self._last_equal = np.frexp(self._equal)[1] - 1  # the highest bit
        self.new = self._last_equal == np.arange(self._equal.shape[2])

    def rows(self) -> np.ndarray:
        height, width, count = self.new.shape
        first_of_place = np.arange(0, self.new.size, count).reshape(height, width, 1)
        return self.new.cumsum()[first_of_place + self._last_equal] - 1


def find(pixels: np.ndarray, size: int, stride: int) -> OfAnySample | OfPreviousSample:
    """The repeats among a first convolution's patches of pixels [B, H, W, C]."""
    in_pairs = len(pixels) <= SMALL_BATCH and math.gcd(size, stride) >= _LEAST_TILE_SIDE
    return (OfAnySample if in_pairs else OfPreviousSample)(pixels, size, stride)
