"""What the search and the practice know of a state, from the screen or from RAM. The policy is never told."""

import itertools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from atarilab.environments import rooms
from atarilab.opencv import cv2
from atarilab.routes.avatar import Avatar

SAME_SCENE = 0.03
"""Two pictures are one scene if no larger share of them differs. A few moving sprites change about 1%."""
SIMILAR = 0.2
"""The most that a room differs from itself, as its lava flows or its walls flash."""
ACROSS = 64
"""Pixels. A player that moves further in one step has not walked there."""
LEVEL = 10**9
"""What each finished level counts as, in place of its points. So a bonus that varies with timing is forgotten."""
_EDGE_TO_EDGE = 112  # pixels. The spare lives, which can be taken for the player, are nearer than this to either edge
_COLUMNS = 32  # or a screen that wraps around would be new for ever
_MOST_PICTURES = 1024  # a scrolling game has no end of them
_COARSE_SIZE = (10, 10)
_COARSE_SHADE = 32
_FAR = 1024  # further apart than any two positions


class CellFeatures(NamedTuple):
    """One state."""

    points: int
    """Gained so far. Lost points are not taken off. If RAM is read, each finished level counts as `LEVEL`."""
    items: int
    """The inventory, if RAM is read."""
    scene: bytes
    """A sparse sample of the screen, or the level and the room."""
    x: int
    y: int
    room: int | None
    """From RAM, for the logs alone."""
    column: int = 0
    """That of its `Bearing`."""

    @property
    def has_position(self) -> bool:
        """False where a digest stands in for it."""
        return self.x < _FAR

    @property
    def level(self) -> int:
        """Counted from 0. Only RAM tells it."""
        return self.points // LEVEL

    def spot(self, grain: int) -> tuple[int, int, int, int]:
        """All but the scene, with the position to within `grain` pixels."""
        return self.points, self.items, self.x // grain, self.y // grain


class Bearing(NamedTuple):
    """Dead reckoning, which tells apart the rooms of a row that look alike."""

    column: int = 0
    """Screens to the right of the start."""
    x: int | None = None
    """Where the player was last seen."""

    def after(self, features: CellFeatures) -> "Bearing":
        """One step later."""
        if not features.has_position:
            return self
        move = 0 if self.x is None else features.x - self.x
        column = self.column
        if move < -_EDGE_TO_EDGE:  # it left by the right side, and came in by the left
            column += 1
        elif move > _EDGE_TO_EDGE:
            column -= 1
        return Bearing(column % _COLUMNS, features.x)


def bearings(route: Iterable[CellFeatures]) -> list[Bearing]:
    """After each state of a route that begins at the game's start."""
    return list(itertools.accumulate(route, Bearing.after, initial=Bearing()))[1:]


def moved(before: tuple[int, int], after: tuple[int, int]) -> int:
    """The pixels between two positions, across and then down."""
    return abs(after[0] - before[0]) + abs(after[1] - before[1])


def in_words(points: int) -> str:
    """The points of a `CellFeatures`."""
    level, points = divmod(points, LEVEL)
    return f"{points:,} points" + (f" of level {level + 1}" if level else "")


def as_metrics(section: str, points: int) -> dict[str, float]:
    """The points of a `CellFeatures`. The level is left out until one has been finished."""
    level, points = divmod(points, LEVEL)
    return {f"{section}/points": points} | ({f"{section}/level": level + 1} if level else {})


def see_ram(game: Any, points: int) -> CellFeatures:
    """For Montezuma's Revenge."""
    level, room, x, y, inventory = rooms.whereabouts(game.ale)
    points = max(points, level * LEVEL)
    return CellFeatures(points, items=inventory, scene=bytes([level, room]), x=x, y=y, room=room)


def see_screen(game: Any, points: int, avatar: Avatar) -> CellFeatures:
    """Where the player cannot be found, a digest of the coarse picture stands in for its position."""
    position = avatar.find(game.screen)
    if position is None:
        coarse = cv2.resize(game.screen, _COARSE_SIZE, interpolation=cv2.INTER_AREA) // _COARSE_SHADE
        position = _FAR * (1 + zlib.crc32(coarse.tobytes())), 0
    x, y = position
    return CellFeatures(points, items=0, scene=game.screen[2::5, 2::4].tobytes(), x=x, y=y, room=game.room())


def differences(scenes: np.ndarray, scene: bytes) -> np.ndarray:
    """[N, bytes] -> [N]: the share of each that differs from `scene`."""
    return (scenes != np.frombuffer(scene, np.uint8)).view(np.uint8).sum(1, np.uint16) / len(scene)


class Scenes:
    """Numbers the scenes as they are met. A scene can have several pictures, and has the number of its first."""

    def __init__(self) -> None:
        self._known = np.empty((0, 0), np.uint8)
        self._numbers: list[int] = []

    def __len__(self) -> int:
        return len(set(self._numbers))

    def number(self, scene: bytes, walked_from: int | None = None) -> int:
        """That of the nearest known picture, or a new one. A scene is joined to a like one that it is `walked_from`."""
        apart = differences(self._known, scene) if self._numbers else np.ones(1)
        index = int(apart.argmin())
        if apart[index] > SAME_SCENE and len(self._numbers) < _MOST_PICTURES:
            self._known = np.frombuffer(self._known.tobytes() + scene, np.uint8).reshape(-1, len(scene))
            index = len(self._numbers)
            self._numbers.append(index)
        if walked_from is not None and self._numbers[walked_from] != self._numbers[index]:
            first, second = sorted([self._numbers[walked_from], self._numbers[index]])
            if differences(self._known[first, None], self._known[second].tobytes())[0] <= SIMILAR:
                self._numbers = [first if number == second else number for number in self._numbers]
        return self._numbers[index]

    def state_dict(self) -> dict[str, Any]:
        return {"known": [row.tobytes() for row in self._known], "numbers": list(self._numbers)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._known = np.array([np.frombuffer(row, np.uint8) for row in state["known"]])
        self._numbers = list(state["numbers"])
