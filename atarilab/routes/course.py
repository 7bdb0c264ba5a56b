"""A route as a line of waypoints, and how far along it a state is."""

import bisect
import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from atarilab.routes import cell_features
from atarilab.routes.cell_features import CellFeatures
from atarilab.routes.scout import Plan, Scout

GRAIN = 4
"""Pixels within which two positions are one."""
LEAP = 24
"""Pixels in one step, which only a new life or a new screen moves."""
_NEAR = 16  # pixels: about a jump
_SIGHT = 48  # pixels, beyond which no waypoint is the nearest
_EARLIER_SCORE = 12  # pixels that a waypoint from before the last points counts as further off
_SKIP_COST = 0.75  # pixels for each waypoint skipped, or a fall would be taken for the stretch that it passes
_CANDIDATES = 8  # nearest waypoints, among which one has to be in the right scene
_FALL = 8  # waypoints by which a life may be lost sooner than the route loses it
_LOOK_AHEAD = 32  # waypoints; a glimpse of a much later stretch, as in a fall past it, is no progress


class Step(NamedTuple):
    """What an action of the route led to."""

    features: CellFeatures
    state: bytes
    obs: np.ndarray
    lives_lost: int = 0
    """Since the route's start."""


def replay(scout: Scout, actions: bytes, after_step: Callable[[], object] = lambda: None) -> list[Step]:
    """Plays a route from the start. The observations share their frames."""
    depth, *frame_shape = scout.game.observation_space.shape
    frames = np.zeros((len(actions) + depth, *frame_shape), np.uint8)
    scout.restore(scout.start, 0, frames[:depth])
    steps = []
    for index, features in enumerate(scout.walk(Plan(scout.start, 0, actions, spare_lives=len(actions))), 1):
        obs = frames[index : index + depth]
        obs[-1] = scout.game.observe()[-1]
        steps.append(Step(features, scout.save(), obs, scout.lives_lost))
        after_step()
    return steps


def _is_similar(one: CellFeatures, other: CellFeatures) -> bool:
    """Loosely, as the position and the look-ahead already say most of it."""
    if one.column != other.column:
        return False
    picture = np.frombuffer(one.scene, np.uint8)[None]
    return bool(cell_features.differences(picture, other.scene)[0] <= cell_features.SIMILAR)


def _motion(before: tuple[int, int], after: CellFeatures) -> tuple[int, int, int, int]:
    """The position and the velocity."""
    if cell_features.moved(before, (after.x, after.y)) > LEAP:
        return after.x, after.y, 0, 0
    return after.x, after.y, after.x - before[0], after.y - before[1]


def _last_visits(route: Sequence[CellFeatures], marks: Sequence[Sequence[int]]) -> list[int]:
    """For each state, the last one at its spot with the same `marks`.

    Screens can look alike, so the edges crossed must cancel out too.
    """
    visits: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
    cells = []
    screens = np.zeros(2, int)
    seen = None
    for index, features in enumerate(route):
        if features.has_position:
            move = np.subtract((features.x, features.y), seen or (features.x, features.y))
            seen = (features.x, features.y)
            screens += np.sign(move) * (abs(move) > cell_features.ACROSS)
        cells.append((*marks[index], *screens.tolist(), *features.spot(GRAIN)))
        visits[cells[-1]].append(index)
    return [
        next(later for later in reversed(visits[cell]) if _is_similar(features, route[later]))
        for features, cell in zip(route, cells, strict=True)
    ]


class Course:
    """The states of a route, less those in loops and pauses. The last waypoint is its end.

    With `by_heading`, a loop has to pass its spot the same way twice. Otherwise some are cut that the game demands,
    as where one jump passes the rope that a later one catches.

    The scene in which a level ends is its finale, and has one waypoint. A bonus there may be taken in any way.
    The runs of release 0.1.0 number their waypoints without that: `with_finales` is False.
    """

    def __init__(
        self,
        route: Sequence[CellFeatures],
        lives_lost: Sequence[int] = (),
        by_heading: bool = False,
        with_finales: bool = True,
    ) -> None:
        lives_lost = lives_lost or [0] * len(route)
        motions = np.array([_motion((one.x, one.y), other) for one, other in itertools.pairwise([route[0], *route])])
        headings = np.sign(motions[:, 2:]) * (abs(motions[:, 2:]) > 1) * by_heading  # a sprite's centre wobbles
        last_visits = _last_visits(route, np.column_stack([lives_lost, headings]).tolist())
        self.indices = [last_visits[0]]
        """Each waypoint's place in the route."""
        while self.indices[-1] < len(route) - 1:
            self.indices.append(last_visits[self.indices[-1] + 1])
        finales = {one.scene for one, other in itertools.pairwise(route) if with_finales and other.level > one.level}
        for scene in finales:
            inside = [index for index in self.indices if route[index].scene == scene]
            self.indices = [index for index in self.indices if index not in inside[1:]]
        self.waypoints = [route[index] for index in self.indices]
        self.finales = {one.scene: number for number, one in enumerate(self.waypoints) if one.scene in finales}
        """The waypoint of each, by its scene."""
        self._levels = [waypoint.level for waypoint in self.waypoints]
        bearings = cell_features.bearings(route)
        self.bearings = [bearings[index] for index in self.indices]
        self.end = len(self.waypoints) - 1
        self.waits = [*(np.diff([0, *self.indices[1:]]) - 1).tolist(), 0]
        """The steps that the route spends at each waypoint, which the game may force."""
        self.lives_lost = [lives_lost[index] for index in self.indices]
        """Those that the route has spent by each waypoint."""
        self._motions = motions[self.indices].astype(float)
        self._marks = np.array([(waypoint.points, waypoint.column) for waypoint in self.waypoints]).T
        self._scores = {(waypoint.points, waypoint.items) for waypoint in self.waypoints}
        self._near: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
        for number, waypoint in enumerate(self.waypoints):
            *_, x, y = waypoint.spot(GRAIN)
            for dx, dy in itertools.product((-1, 0, 1), repeat=2):
                self._near[x + dx, y + dy].append(number)

    @classmethod
    def of(cls, steps: Sequence[Step], by_heading: bool = False, with_finales: bool = True) -> Self:
        """From what `replay` gave."""
        return cls([step.features for step in steps], [step.lives_lost for step in steps], by_heading, with_finales)

    def counted_by_level(self, points: int, number: int) -> int:
        """The points of a state that was saved at that waypoint. Release 0.1.0 counted on through a level's end."""
        waypoint = self.waypoints[number]
        return waypoint.points if waypoint.level > points // cell_features.LEVEL else points

    def lives_spent_at(self, number: int) -> range:
        """Those that the route spends just ahead of that waypoint or not long before it, counted from 1."""
        first, last = max(number - _LOOK_AHEAD, 0), min(number + _FALL, self.end)
        return range(self.lives_lost[first] + 1, self.lives_lost[last] + 1)

    def locate(self, features: CellFeatures, among: range) -> int | None:
        """The nearest waypoint `among` those that `features` is at, and the latest of equally near ones.

        Failing one at its own score, it may be one from before: a new life has to walk that stretch again.
        """
        found = []
        score = features.points, features.items
        for number in self._near.get(features.spot(GRAIN)[2:], ()) if score in self._scores else ():
            waypoint = self.waypoints[number]
            earlier = waypoint.points < features.points
            if number not in among or not (earlier or (waypoint.points, waypoint.items) == score):
                continue
            distance = max(abs(waypoint.x - features.x), abs(waypoint.y - features.y))
            if distance <= GRAIN and _is_similar(waypoint, features):
                found.append((-waypoint.points, distance, -number))
        return -min(found)[-1] if found else None

    def nearest(self, features: CellFeatures, before: tuple[int, int], around: int) -> tuple[int, float] | None:
        """The waypoint near number `around` that is closest in position and velocity, and its distance in pixels."""
        first = max(around - _LOOK_AHEAD, 0)
        among = slice(first, around + _LOOK_AHEAD + 1)
        points, columns = self._marks[:, among]
        offsets = self._motions[among] - _motion(before, features)
        distances = np.sqrt((offsets * offsets).sum(1)) + _EARLIER_SCORE * (points < features.points)
        distances[(points > features.points) | (columns != features.column)] = np.inf
        skips = np.abs(np.arange(len(distances)) + first - around)
        for index in (distances + _SKIP_COST * skips).argsort()[:_CANDIDATES].tolist():
            if distances[index] < _SIGHT and _is_similar(self.waypoints[first + index], features):
                return first + index, float(distances[index])
        return None

    def is_near(self, features: CellFeatures, number: int) -> bool:
        """Whether `features` is within a jump of that waypoint."""
        waypoint = self.waypoints[number]
        distance = max(abs(waypoint.x - features.x), abs(waypoint.y - features.y))
        return distance <= _NEAR and _is_similar(waypoint, features)

    def knows_points(self, features: CellFeatures) -> bool:
        """Whether the route has its number of points somewhere, or they do not matter."""
        is_free = features.scene in self.finales or self.has_all_points(features)
        return is_free or any(points == features.points for points, _ in self._scores)

    def has_all_points(self, features: CellFeatures) -> bool:
        """Whether it has scored what the route does, by whatever way."""
        return 0 < self.waypoints[-1].points <= features.points

    def least(self, features: CellFeatures) -> int:
        """The waypoint that its level, or a finale, shows to be reached. Its points and position do not matter."""
        return self.finales.get(features.scene, min(bisect.bisect_left(self._levels, features.level), self.end))

    def advance(self, progress: int, features: CellFeatures) -> int:
        """The waypoint reached, given the one reached before. It never falls, and reaches the end with its points."""
        if self.has_all_points(features):
            return self.end
        progress = max(progress, self.least(features))
        found = self.locate(features, range(progress, progress + _LOOK_AHEAD + 1))
        return progress if found is None else found
