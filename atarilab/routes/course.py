"""A route as a line of waypoints, and how far along it a state is."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from atarilab.routes import cell_features
from atarilab.routes.cell_features import Bearing, CellFeatures
from atarilab.routes.scout import Plan, Scout

GRAIN = 4
"""Pixels within which two positions are one."""
_NEAR = 16  # pixels: about a jump
_LOOK_AHEAD = 32  # waypoints; a glimpse of a much later stretch, as in a fall past it, is no progress


class Step(NamedTuple):
    """What an action of the route led to."""

    features: CellFeatures
    state: bytes
    obs: np.ndarray


def replay(scout: Scout, actions: bytes, after_step: Callable[[], object] = lambda: None) -> list[Step]:
    """Plays a route from the start."""
    scout.restore(scout.start, 0, np.zeros(scout.game.observation_space.shape, np.uint8))
    steps = []
    for features in scout.walk(Plan(scout.start, points=0, actions=actions)):
        steps.append(Step(features, scout.save(), scout.game.observe()))
        after_step()
    return steps


def _is_similar(one: CellFeatures, other: CellFeatures) -> bool:
    """Loosely, as the position and the look-ahead already say most of it."""
    if one.column != other.column:
        return False
    picture = np.frombuffer(one.scene, np.uint8)[None]
    return bool(cell_features.differences(picture, other.scene)[0] <= cell_features.SIMILAR)


def _last_visits(route: Sequence[CellFeatures]) -> list[int]:
    """For each state, the last one at its spot. Screens can look alike, so the edges crossed must cancel out too."""
    visits: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
    cells = []
    screens = np.zeros(2, int)
    seen = None
    for index, features in enumerate(route):
        if features.has_position:
            move = np.subtract((features.x, features.y), seen or (features.x, features.y))
            seen = (features.x, features.y)
            screens += np.sign(move) * (abs(move) > cell_features.ACROSS)
        cells.append((*screens.tolist(), *features.spot(GRAIN)))
        visits[cells[-1]].append(index)
    return [
        next(later for later in reversed(visits[cell]) if _is_similar(features, route[later]))
        for features, cell in zip(route, cells, strict=True)
    ]


class Course:
    """The states of a route, less those in loops and pauses. The last waypoint is its end."""

    def __init__(self, route: Sequence[CellFeatures]) -> None:
        last_visits = _last_visits(route)
        self.indices = [last_visits[0]]
        """Each waypoint's place in the route."""
        while self.indices[-1] < len(route) - 1:
            self.indices.append(last_visits[self.indices[-1] + 1])
        self.waypoints = [route[index] for index in self.indices]
        bearings = list(itertools.accumulate(route, Bearing.after, initial=Bearing()))[1:]
        self.bearings = [bearings[index] for index in self.indices]
        self.end = len(self.waypoints) - 1
        self.waits = [*(np.diff([0, *self.indices[1:]]) - 1).tolist(), 0]
        """The steps that the route spends at each waypoint, which the game may force."""
        self._near: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
        for number, waypoint in enumerate(self.waypoints):
            points, items, x, y = waypoint.spot(GRAIN)
            for dx, dy in itertools.product((-1, 0, 1), repeat=2):
                self._near[points, items, x + dx, y + dy].append(number)

    def locate(self, features: CellFeatures, among: range) -> int | None:
        """The nearest waypoint `among` those that `features` is at, and the latest of equally near ones."""
        found = []
        for number in self._near.get(features.spot(GRAIN), ()):
            waypoint = self.waypoints[number]
            distance = max(abs(waypoint.x - features.x), abs(waypoint.y - features.y))
            if number in among and distance <= GRAIN and _is_similar(waypoint, features):
                found.append((distance, -number))
        return -min(found)[1] if found else None

    def is_near(self, features: CellFeatures, number: int) -> bool:
        """Whether `features` is within a jump of that waypoint."""
        waypoint = self.waypoints[number]
        distance = max(abs(waypoint.x - features.x), abs(waypoint.y - features.y))
        return distance <= _NEAR and _is_similar(waypoint, features)

    def advance(self, progress: int, features: CellFeatures) -> int:
        """The waypoint reached, given the one reached before. It never falls, and reaches the end with its points."""
        if 0 < self.waypoints[-1].points <= features.points:
            return self.end
        found = self.locate(features, range(progress, progress + _LOOK_AHEAD + 1))
        return progress if found is None else found
