"""A route as a line of waypoints, and how far along it a state is."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atarilab.routes import sights
from atarilab.routes.scout import Plan, Scout
from atarilab.routes.sights import Bearing, Sight

GRAIN = 4
"""Pixels within which two positions are one."""
_LOOK_AHEAD = 32  # waypoints; a glimpse of a much later stretch, as in a fall past it, is no progress


class Step(NamedTuple):
    """What an action of the route led to."""

    sight: Sight
    state: bytes
    obs: np.ndarray


def replay(scout: Scout, actions: bytes) -> list[Step]:
    """Plays a route from the start."""
    scout.restore(scout.start, 0, np.zeros(scout.game.observation_space.shape, np.uint8))
    return [Step(sight, scout.save(), scout.game.observe()) for sight in scout.walk(Plan(scout.start, 0, actions))]


def _is_similar(one: Sight, other: Sight) -> bool:
    """Loosely, as the position and the look-ahead already say most of it."""
    picture = np.frombuffer(one.scene, np.uint8)[None]
    return one.column == other.column and bool(sights.differences(picture, other.scene)[0] <= sights.SIMILAR)


def _last_visits(route: Sequence[Sight]) -> list[int]:
    """For each state, the last one at its spot. Screens can look alike, so the edges crossed must cancel out too."""
    visits: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
    cells, screens, seen = [], np.zeros(2, int), None
    for index, sight in enumerate(route):
        if sight.has_position:
            move, seen = np.subtract((sight.x, sight.y), seen or (sight.x, sight.y)), (sight.x, sight.y)
            screens += np.sign(move) * (abs(move) > sights.ACROSS)
        cells.append((*screens.tolist(), *sight.spot(GRAIN)))
        visits[cells[-1]].append(index)
    return [
        next(later for later in reversed(visits[cell]) if _is_similar(sight, route[later]))
        for sight, cell in zip(route, cells, strict=True)
    ]


class Course:
    """The states of a route, less those in loops and pauses. The last waypoint is its end."""

    def __init__(self, route: Sequence[Sight]) -> None:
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
            for spot in ((points, items, x + dx, y + dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)):
                self._near[spot].append(number)

    def locate(self, sight: Sight, among: range) -> int | None:
        """The nearest waypoint `among` those that `sight` is at, and the latest of equally near ones."""
        found = []
        for number in self._near.get(sight.spot(GRAIN), ()):
            waypoint = self.waypoints[number]
            distance = max(abs(waypoint.x - sight.x), abs(waypoint.y - sight.y))
            if number in among and distance <= GRAIN and _is_similar(waypoint, sight):
                found.append((distance, -number))
        return -min(found)[1] if found else None

    def advance(self, progress: int, sight: Sight) -> int:
        """The waypoint reached, given the one reached before. It never falls, and reaches the end with its points."""
        if 0 < self.waypoints[-1].points <= sight.points:
            return self.end
        found = self.locate(sight, range(progress, progress + _LOOK_AHEAD + 1))
        return progress if found is None else found
