"""What the search and the practice know of a state, from the screen or from RAM. The policy is never told."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from atarilab.opencv import cv2
from atarilab.routes.avatar import Avatar
from atarilab.worlds import rooms

SAME_SCENE = 0.03
"""Two pictures are one scene if no larger share of them differs. A few moving sprites change about 1%."""
_MOST_SCENES = 1024  # a scrolling game has no end of them
_COARSE_SIZE, _COARSE_SHADE = (10, 10), 32
_FAR = 1024  # further apart than any two positions


class Sight(NamedTuple):
    """One state."""

    points: int
    """Gained so far. Lost points are not taken off."""
    items: int
    """The inventory, if RAM is read."""
    scene: bytes
    """A sparse sample of the screen, or the level and the room."""
    x: int
    y: int
    room: int | None
    """From RAM, for the logs alone."""

    @property
    def has_position(self) -> bool:
        """False where a digest stands in for it."""
        return self.x < _FAR

    def spot(self, grain: int) -> tuple[int, int, int, int]:
        """All but the scene, with the position to within `grain` pixels."""
        return self.points, self.items, self.x // grain, self.y // grain


def see_ram(game: Any, points: int) -> Sight:
    """For Montezuma's Revenge."""
    level, room, x, y, inventory = rooms.whereabouts(game.ale)
    return Sight(points, inventory, bytes([level, room]), x, y, room)


def see_screen(game: Any, points: int, avatar: Avatar) -> Sight:
    """Where the player cannot be found, a digest of the coarse picture stands in for its position."""
    position = avatar.find(game.screen)
    if position is None:
        coarse = cv2.resize(game.screen, _COARSE_SIZE, interpolation=cv2.INTER_AREA) // _COARSE_SHADE
        position = _FAR * (1 + zlib.crc32(coarse.tobytes())), 0
    return Sight(points, 0, game.screen[2::5, 2::4].tobytes(), *position, game.room())


def differences(scenes: np.ndarray, scene: bytes) -> np.ndarray:
    """[N, bytes] -> [N]: the share of each that differs from `scene`."""
    return (scenes != np.frombuffer(scene, np.uint8)).view(np.uint8).sum(1, np.uint16) / len(scene)


class Scenes:
    """Numbers the scenes as they are met."""

    def __init__(self) -> None:
        self._known = np.empty((0, 0), np.uint8)

    def __len__(self) -> int:
        return len(self._known)

    def number(self, scene: bytes) -> int:
        """That of the nearest known scene, or a new one."""
        if len(self):
            apart = differences(self._known, scene)
            if apart[nearest := int(apart.argmin())] <= SAME_SCENE or len(self) == _MOST_SCENES:
                return nearest
        self._known = np.frombuffer(self._known.tobytes() + scene, np.uint8).reshape(-1, len(scene))
        return len(self) - 1

    def state_dict(self) -> dict[str, Any]:
        return {"known": [row.tobytes() for row in self._known]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._known = np.array([np.frombuffer(row, np.uint8) for row in state["known"]])
