"""Converting between a Gymnasium environment's spaces and the few forms that the networks know."""

from __future__ import annotations  # spaces take no type arguments before Gymnasium 1.4

import textwrap
from typing import Any

import numpy as np
from gymnasium import spaces

from atarilab.environments import interface, layouts
from atarilab.errors import UsageError
from atarilab.opencv import cv2

_SMALLEST_IMAGE = 16  # a smaller one has little for convolutions to find, and is read as a vector
_WIDEST_RANGE = 2**16  # wider bounds are nominal, and 256 shades between them would keep nothing
_LARGEST_IMAGE = 128  # a side longer than this is shrunk
_NOMINAL_BOUND = 1e9  # an action bound this large stands for none


def _is_image(space: spaces.Space[Any]) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4):
        return False
    if float(space.high.max()) - float(space.low.min()) > _WIDEST_RANGE:
        return False
    return sorted(space.shape)[-2] >= _SMALLEST_IMAGE


def _is_text(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Text) or type(space).__name__ == "MissionSpace"


def _leaves(space: spaces.Space[Any]) -> list[spaces.Space[Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        members = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
        return [leaf for member in members for leaf in _leaves(member)]
    return [space]


def _values(space: spaces.Space[Any], value: Any) -> list[Any]:
    """The parts of `value`, in the order of `_leaves`."""
    if isinstance(space, spaces.Dict):
        return [part for key, member in space.spaces.items() for part in _values(member, value[key])]
    if isinstance(space, spaces.Tuple):
        return [part for member, item in zip(space.spaces, value, strict=True) for part in _values(member, item)]
    return [value]


def _planes(image: np.ndarray) -> np.ndarray:
    """Channels first. They are taken to be the first axis or the last, whichever is shorter."""
    if image.ndim == 4:  # a stack of frames
        return np.concatenate([_planes(frame) for frame in image])
    image = np.atleast_3d(image)
    return image if image.shape[0] < image.shape[2] else image.transpose(2, 0, 1)


def _flat(space: spaces.Space[Any], value: Any) -> np.ndarray:
    flat = np.asarray(spaces.flatten(space, value), np.float32)
    return flat / 255 if isinstance(space, spaces.Box) and space.dtype == np.uint8 else flat


class _Image:
    """Converts the images of one space to uint8 [C, H, W]."""

    def __init__(self, space: spaces.Box[Any], frame_size: int, preprocess: bool) -> None:
        channels, *sides = _planes(space.low).shape
        self._to_grey = preprocess and channels == 3
        sides = [frame_size if preprocess or side > _LARGEST_IMAGE else side for side in sides]
        self.shape = (1 if self._to_grey else channels, *sides)
        self._low = float(space.low.min())
        wide_enough = np.result_type(space.dtype, np.float32)  # the span of int8 is no int8
        self._span = float(np.subtract(space.high.max(), space.low.min(), dtype=wide_enough))

    def __call__(self, image: Any) -> np.ndarray:
        planes = _planes(np.asarray(image))
        if planes.dtype != np.uint8 or (self._low, self._span) != (0, 255):
            planes = ((planes - self._low) * (255 / (self._span or 1))).round().clip(0, 255).astype(np.uint8)
        if self._to_grey:
            planes = cv2.cvtColor(planes.transpose(1, 2, 0), cv2.COLOR_RGB2GRAY)[None]
        _, height, width = self.shape
        if planes.shape[1:] != (height, width):
            return np.stack([cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA) for plane in planes])
        return planes.copy()


class Observer:
    """An image alone becomes uint8 [C, H, W]. Anything else becomes one float32 vector. Text is left out.

    With `preprocess`, every image is resized to `frame_size`, and one with three channels is made grey.
    """

    space: spaces.Box[Any]

    def __init__(self, env_id: str, space: spaces.Space[Any], frame_size: int, preprocess: bool = False) -> None:
        self._id = env_id
        self._source = space
        kept: dict[int, Any] = {index: leaf for index, leaf in enumerate(_leaves(space)) if not _is_text(leaf)}
        known = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        for leaf in list(kept.values()) or _leaves(space) or [space]:
            if not isinstance(leaf, known):
                raise UsageError(f"{env_id} has {type(leaf).__name__} observations. Wrap it to give arrays of numbers.")
        self._images = {index: _Image(leaf, frame_size, preprocess) for index, leaf in kept.items() if _is_image(leaf)}
        if preprocess and not self._images:
            raise UsageError(f"{env_id} shows no image of at least 16x16 to preprocess. Use --no-preprocess-pixels.")
        self._vectors = {index: leaf for index, leaf in kept.items() if index not in self._images}
        image_shapes = [list(image.shape) for image in self._images.values()]
        vector_size = sum(spaces.flatdim(leaf) for leaf in self._vectors.values())
        self.layout: layouts.Layout | None = None
        """Where the vector has images in it."""
        if not image_shapes:
            self.space = spaces.Box(-np.inf, np.inf, (vector_size,), np.float32)
        elif len(kept) == 1:
            self.space = spaces.Box(0, 255, image_shapes[0], np.uint8)
        else:
            self.layout = layouts.Layout(image_shapes=image_shapes, vector_size=vector_size)
            self.space = spaces.Box(-np.inf, np.inf, (layouts.frame_size(self.layout),), np.float32)

    def __call__(self, observation: Any) -> np.ndarray:
        try:
            converted = self._convert(observation)
            if converted.shape == self.space.shape:
                return converted
        except (TypeError, ValueError, LookupError):
            pass
        declared = textwrap.shorten(str(self._source), 120)
        raise UsageError(
            f"{self._id} gave {interface.describe(observation)} as an observation, which does not fit its "
            f"observation_space, {declared}. Make the two agree."
        )

    def _convert(self, observation: Any) -> np.ndarray:
        parts = _values(self._source, observation)
        images = [convert(parts[index]) for index, convert in self._images.items()]
        if images and self.layout is None:
            return images[0]
        pixels = [image.ravel() / np.float32(255) for image in images]
        vectors = [_flat(leaf, parts[index]) for index, leaf in self._vectors.items()]
        return np.concatenate(pixels + vectors, dtype=np.float32)


def stacked(space: spaces.Box[Any], depth: int) -> spaces.Box[Any]:
    """The space of `depth` frames of an `Observer`, joined along their first axis."""
    low = np.concatenate([space.low] * depth)
    high = np.concatenate([space.high] * depth)
    return spaces.Box(low, high, dtype=low.dtype.type)


class Effector:
    """Discrete actions count from 0, and MultiDiscrete ones are a vector of such.

    Continuous ones are a vector in which -1 and 1 stand for the bounds. An entry with a bound that is infinite, or so
    large as to mean that, arrives as it is.
    """

    space: spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.Box

    def __init__(self, env_id: str, space: spaces.Space[Any]) -> None:
        self._target = space
        if isinstance(space, spaces.Discrete):
            self.space = spaces.Discrete(int(space.n))
            self.names = [str(action) for action in range(space.n)]
        elif isinstance(space, spaces.MultiDiscrete):
            sizes = space.nvec.ravel().tolist()
            self.space = spaces.MultiDiscrete(sizes)
            self.names = [f"action {index}: {choice}" for index, size in enumerate(sizes) for choice in range(size)]
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.space = spaces.Box(-1, 1, (space.low.size,), np.float32)
            self.names = [f"action {index}" for index in range(space.low.size)]
            nominal = min(_NOMINAL_BOUND, float(np.finfo(space.low.dtype).max))
            bounded = (abs(space.low) < nominal) & (abs(space.high) < nominal)
            low = np.where(bounded, space.low, -1.0)
            high = np.where(bounded, space.high, 1.0)
            self._middle = high / 2 + low / 2
            self._reach = high / 2 - low / 2
        else:
            name = "integer Box" if isinstance(space, spaces.Box) else type(space).__name__
            raise UsageError(f"{env_id} has {name} actions. Wrap it to take Discrete, MultiDiscrete or float Box ones.")

    def __call__(self, action: Any) -> Any:
        target: Any = self._target
        if isinstance(target, spaces.Discrete):
            return int(target.start) + int(action)
        if isinstance(target, spaces.MultiDiscrete):
            return (target.start + np.reshape(action, target.shape)).astype(target.dtype)
        stretched = self._middle + self._reach * np.reshape(action, target.shape)
        return np.clip(stretched, target.low, target.high).astype(target.dtype)
