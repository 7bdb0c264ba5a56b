"""Observations that mix images with vectors. They travel as one float32 vector, which a layout takes apart again."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict


class Layout(TypedDict):
    """One frame holds its images, flattened and scaled to [0, 1], and then its vector. A stack holds several frames."""

    image_shapes: list[list[int]]
    """[C, H, W] of each."""
    vector_size: int
    """D, which may be 0."""


def frame_size(layout: Layout) -> int:
    """The entries of one frame."""
    return sum(math.prod(shape) for shape in layout["image_shapes"]) + layout["vector_size"]


def stack_depth(layout: Layout, obs_shape: Sequence[int]) -> int:
    """S, the frames in an observation."""
    return obs_shape[0] // frame_size(layout)


def split(layout: Layout, obs: Any) -> tuple[list[Any], Any]:
    """An array or a tensor [B, entries] -> its images, each [B, S * C, H, W], and its vector [B, S * D]."""
    batch_size = len(obs)
    depth = stack_depth(layout, obs.shape[1:])
    frames = obs.reshape(batch_size, depth, frame_size(layout))
    images = []
    start = 0
    for channels, height, width in layout["image_shapes"]:
        stop = start + channels * height * width
        images.append(frames[..., start:stop].reshape(batch_size, depth * channels, height, width))
        start = stop
    return images, frames[..., start:].reshape(batch_size, depth * layout["vector_size"])
