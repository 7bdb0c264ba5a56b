"""Converting between a Gymnasium environment's spaces and the few forms that the networks know."""

from typing import Any

import numpy as np
from gymnasium import spaces

from atarilab.errors import UsageError
from atarilab.opencv import cv2

_SMALLEST_IMAGE = 16  # a smaller one has little for convolutions to find, and is read as a vector
_WIDEST_RANGE = 2**16  # wider bounds are nominal, and 256 shades between them would keep nothing
_LARGEST_IMAGE = 128  # a side longer than this is shrunk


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
            self._span = float(self._image.high.max() - self._image.low.min())
            self.space = spaces.Box(0, 255, (channels, *self._sides), np.uint8)

    def __call__(self, observation: Any) -> np.ndarray:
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
    """Discrete actions count from 0. Continuous ones are a vector, in which -1 and 1 stand for finite bounds."""

    space: spaces.Discrete[Any] | spaces.Box

    def __init__(self, env_id: str, space: spaces.Space[Any]) -> None:
        self._target = space
        if isinstance(space, spaces.Discrete):
            self.space = spaces.Discrete(int(space.n))
            self.names = [str(action) for action in range(space.n)]
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.space = spaces.Box(-1, 1, (space.low.size,), np.float32)
            self.names = [f"action {index}" for index in range(space.low.size)]
            bounded = space.bounded_below & space.bounded_above
            low = np.where(bounded, space.low, -1.0)
            high = np.where(bounded, space.high, 1.0)
            self._middle = (high + low) / 2
            self._reach = (high - low) / 2
        else:
            name = "integer Box" if isinstance(space, spaces.Box) else type(space).__name__
            raise UsageError(f"{env_id} has {name} actions. Wrap it to take Discrete ones, or a Box of floats.")

    def __call__(self, action: Any) -> Any:
        target: Any = self._target
        if isinstance(target, spaces.Discrete):
            return int(target.start) + int(action)
        stretched = self._middle + self._reach * np.reshape(action, target.shape)
        return np.clip(stretched, target.low, target.high).astype(target.dtype)
