"""Area-resizing a screen that is mostly the same as the one before it."""

import math

import numpy as np

from atarilab.opencv import cv2


class Shrinker:
    """Gives the pixels of `cv2.resize` with INTER_AREA, but works only on the bands of rows that have changed.

    From 210 rows to 84, each band of 5 makes 2, and no output row draws on two bands.
    """

    def __init__(self, screen_shape: tuple[int, int], size: int) -> None:
        height, self._width = screen_shape
        bands = math.gcd(height, size)
        rows = size // bands
        if rows & (rows - 1):  # the scale is not exact in binary, so a band's weights would depend on its place
            bands = 1
        self._screen = np.zeros((bands, height // bands * self._width), np.uint8)
        self._small = np.zeros((bands, size // bands, size), np.uint8)

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        """[H, W] -> [size, size], which the next call overwrites."""
        bands = screen.reshape(self._screen.shape)
        _, rows, size = self._small.shape
        changed = (bands != self._screen).any(1).nonzero()[0]
        if len(changed):
            fresh = bands[changed]
            self._screen[changed] = fresh
            shape = size, rows * len(changed)
            small = cv2.resize(fresh.reshape(-1, self._width), shape, interpolation=cv2.INTER_AREA)
            self._small[changed] = small.reshape(-1, rows, size)
        return self._small.reshape(size, size)
