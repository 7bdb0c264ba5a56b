"""Converting between a Gymnasium environment's spaces and the few forms that the networks know."""

from __future__ import annotations  # spaces take no type arguments before Gymnasium 1.4

import textwrap
from typing import Any

import numpy as np
from gymnasium import spaces

from atarilab.environments import interface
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


class Observer:
    """An image becomes uint8 [C, H, W]. Anything else becomes one float32 vector. Text is left out."""

    space: spaces.Box[Any]

    def __init__(self, env_id: str, space: spaces.Space[Any], frame_size: int) -> None:
        self._id = env_id
        self._source = space
        self._kept = [(index, leaf) for index, leaf in enumerate(_leaves(space)) if not _is_text(leaf)]
        known = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        for leaf in [leaf for _, leaf in self._kept] or _leaves(space) or [space]:
            if not isinstance(leaf, known):
                raise UsageError(f"{env_id} has {type(leaf).__name__} observations. Wrap it to give arrays of numbers.")
        images: list[Any] = [leaf for _, leaf in self._kept if _is_image(leaf)]
        if images and len(self._kept) > 1:
            raise UsageError(
                f"{env_id} has {type(space).__name__} observations that mix an image with more. Wrap it to give one."
            )
        self._image: spaces.Box | None = images[0] if images else None
        if self._image is None:
            size = sum(spaces.flatdim(leaf) for _, leaf in self._kept)
            self.space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        else:
            channels, *sides = self._planes(self._image.low).shape
            self._sides = tuple(frame_size if side > _LARGEST_IMAGE else side for side in sides)
            self._low = float(self._image.low.min())
            wide_enough = np.result_type(self._image.dtype, np.float32)  # the span of int8 is no int8
            self._span = float(np.subtract(self._image.high.max(), self._image.low.min(), dtype=wide_enough))
            self.space = spaces.Box(0, 255, (channels, *self._sides), np.uint8)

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
        if self._image is None:
            return np.concatenate([self._flat(leaf, parts[index]) for index, leaf in self._kept], dtype=np.float32)
        planes = self._planes(np.asarray(parts[self._kept[0][0]]))
        if planes.dtype != np.uint8 or (self._low, self._span) != (0, 255):
            planes = ((planes - self._low) * (255 / (self._span or 1))).round().clip(0, 255).astype(np.uint8)
        if planes.shape[1:] != self._sides:
            return np.stack([cv2.resize(plane, self._sides[::-1], interpolation=cv2.INTER_AREA) for plane in planes])
        return planes.copy()

    @staticmethod
    def _planes(image: np.ndarray) -> np.ndarray:
        """Channels first. They are taken to be the first axis or the last, whichever is shorter."""
        if image.ndim == 4:  # a stack of frames
            return np.concatenate([Observer._planes(frame) for frame in image])
        image = np.atleast_3d(image)
        return image if image.shape[0] < image.shape[2] else image.transpose(2, 0, 1)

    @staticmethod
    def _flat(space: spaces.Space[Any], value: Any) -> np.ndarray:
        flat = np.asarray(spaces.flatten(space, value), np.float32)
        return flat / 255 if isinstance(space, spaces.Box) and space.dtype == np.uint8 else flat


class Effector:
    """Discrete actions count from 0. Continuous ones are a vector, in which -1 and 1 stand for the bounds.

    An entry with a bound that is infinite, or so large as to mean that, arrives as it is.
    """

    space: spaces.Discrete[Any] | spaces.Box

    def __init__(self, env_id: str, space: spaces.Space[Any]) -> None:
        self._target = space
        if isinstance(space, spaces.Discrete):
            self.space = spaces.Discrete(int(space.n))
            self.names = [str(action) for action in range(space.n)]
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
            raise UsageError(f"{env_id} has {name} actions. Wrap it to take Discrete ones, or a Box of floats.")

    def __call__(self, action: Any) -> Any:
        target: Any = self._target
        if isinstance(target, spaces.Discrete):
            return int(target.start) + int(action)
        stretched = self._middle + self._reach * np.reshape(action, target.shape)
        return np.clip(stretched, target.low, target.high).astype(target.dtype)
