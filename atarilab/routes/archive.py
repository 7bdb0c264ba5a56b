"""An archive of cells, each with the shortest known way to it (after Go-Explore: Ecoffet et al., 2021)."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from atarilab.routes import cell_features, course, paths
from atarilab.routes.cell_features import ACROSS, LEVEL, Bearing, Scenes
from atarilab.routes.scout import Find, Plan, Trajectory
from atarilab.routes.settings import RouteConfig

_NO_SCENE = -1  # that of the start, whose screen a restore does not bring back
_LONG_FACTOR = 4
_LONG_SHARE = 1 / 16  # or a game that freezes for a tune could never be got past
_PAUSE_SHARE = 0.4  # a cell keeps its earliest state, and a timed obstacle needs a later one
_LEAST_CELLS = 4  # an area with fewer is likely a passing flash
_SIDE = 16  # pixels from an end that count as at it
_OUTDONE = 0.002  # the weight of an area that is outdone, beside 1
_ITEM_WORTH = 4.0  # the factor of weight for each item held
_AFTER_CELL = 0.85  # what a new cell leaves of its area's idleness
_AFTER_PLACE = 0.5  # the same, for one where the player has never been


_Key = tuple[int, int, int, int]  # of an area: points, scene, column and items
_START = (0, _NO_SCENE, 0, 0)
_Pick = tuple[_Key, tuple[int, ...], int | None]  # a cell's area and spot, and the end that it was picked for


def _place(key: _Key, spot: tuple[int, ...]) -> tuple[int, ...]:
    """Where a cell is, whatever its points and inventory."""
    return *key[1:3], *spot[2:]


def _ranks(keys: Sequence[_Key]) -> np.ndarray:
    """For each area, how many higher numbers of points are known with all of its items.

    A door pays points and takes a key. So the way that kept its key stays in front too, for a door that leads further.
    """
    points, _, _, items = np.array(keys).T
    ranks = np.zeros(len(keys), int)
    for held in np.unique(items):
        rivals = np.unique(points[items & held == held])
        these = items == held
        ranks[these] = len(rivals) - np.searchsorted(rivals, points[these], side="right")
    return ranks


def _are_outdone(points: np.ndarray, items: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For each area of one scene: whether another is as wide, and has its items and points and more."""
    as_good = (points >= points[:, None]) & (items & items[:, None] == items[:, None])  # [area, its rival]
    as_wide = (ends[:, 0] <= ends[:, :1]) & (ends[:, 1] >= ends[:, 1:])
    return (as_good & ~as_good.T & as_wide).any(1)


class _Cell:
    __slots__ = ("length", "lives_lost", "path", "state", "visits", "x")

    def __init__(
        self, length: int, path: tuple[int, int], state: bytes, x: int | None, visits: int = 0, lives_lost: int = 0
    ) -> None:
        self.length = length
        self.path = path
        self.state = state
        self.x = x
        self.visits = visits
        self.lives_lost = lives_lost


class _Origin(NamedTuple):
    length: int
    path: tuple[int, int]
    area: _Key
    spot: tuple[int, ...]
    side: int | None
    lives_lost: int


class _Area:
    """The cells of one scene, in one column of screens, at one number of points, with one inventory."""

    def __init__(self) -> None:
        self.cells: dict[tuple[int, ...], _Cell] = {}
        self.idle = 0.0
        """Steps spent from it, in whole trajectories, and cut by each new cell. A deadly place is cheap to try."""
        self.ends: list[int] = []
        """The leftmost and the rightmost cell's x."""
        self.stuck = [0.0, 0.0]
        """The same as `idle`, from each end since it last moved."""

    def stretch(self, x: int) -> None:
        """Takes a new cell's x."""
        before = self.ends or [x, x]
        self.ends = [min(before[0], x), max(before[1], x)]
        for side in range(2):
            if self.ends[side] != before[side]:
                self.stuck[side] = 0.0


class Archive:
    """Plans trajectories from its cells, and takes in what they find. No way is kept that is longer than `longest`."""

    def __init__(self, config: RouteConfig, num_actions: int, start: bytes, longest: float) -> None:
        self._config = config
        self._num_actions = num_actions
        self._longest = longest
        self._scenes = Scenes()
        self._paths = paths.Paths()
        self._areas: dict[_Key, _Area] = collections.defaultdict(_Area)
        self._areas[_START].cells[0, 0, 0, 0] = _Cell(0, paths.ROOT, start, None)
        self._places: collections.Counter[tuple[int, ...]] = collections.Counter()  # visits
        self._rooms: set[int] = set()
        self._origins: list[_Origin] = []
        self.grain = config.cell_size
        self.spare_lives = 0
        """Those that a way may lose. One that loses fewer always replaces it."""

    def add_route(self, actions: bytes, steps: Sequence[course.Step]) -> None:
        """Takes the states of a route that begins at the start, so that the search goes on from all along it."""
        bearings = cell_features.bearings(step.features for step in steps)
        finds = [
            Find(number, step.features, step.state, bearing, step.lives_lost)
            for number, (step, bearing) in enumerate(zip(steps, bearings, strict=True), 1)
        ]
        self._origins = [_Origin(0, paths.ROOT, _START, (0, 0, 0, 0), None, 0)]
        self.absorb([Plan(b"", 0, actions)], [Trajectory(0, finds)])

    @property
    def points(self) -> int:
        """The most that any cell has."""
        return max(key[0] for key in self._areas)

    def plan(self, count: int, random: np.random.Generator) -> list[Plan]:
        """Random actions from `count` cells. Up to half of them are at obstacles."""
        picks = self._at_obstacles(count // 2, random)
        picks += self._in_fruitful_areas(count - len(picks), random)
        plans = []
        self._origins = []
        for key, spot, side in picks:
            cell = self._areas[key].cells[spot]
            cell.visits += 1
            self._origins.append(_Origin(cell.length, cell.path, key, spot, side, cell.lives_lost))
            spare_lives = max(self.spare_lives - cell.lives_lost, 0)
            plans.append(Plan(cell.state, key[0], self._actions(random), Bearing(key[2], cell.x), spare_lives))
        return plans

    def _at_obstacles(self, count: int, random: np.random.Generator) -> list[_Pick]:
        """Cells at an end of an area that stops short of the screen's side, the more so if that end has just moved."""
        areas = {key: area for key, area in self._areas.items() if area.ends and len(area.cells) >= _LEAST_CELLS}
        if not areas:
            return []
        keys = list(areas)
        ends = np.array([area.ends for area in areas.values()])
        gaps = abs(ends - [ends.min(), ends.max()])
        ranks = _ranks(keys)[:, None]
        stuck = np.array([area.stuck for area in areas.values()])
        weights = (gaps * (gaps * self.grain > _SIDE) / ((1 + ranks) * (16 + stuck) ** 2)).ravel()
        weights *= self._worth(keys).repeat(2)
        if not weights.any():
            return []
        picks = []
        for index in random.choice(len(weights), count, p=weights / weights.sum()).tolist():
            key = keys[index // 2]
            side = index % 2
            near = [spot for spot in areas[key].cells if abs(spot[2] - ends.flat[index]) * self.grain <= _SIDE]
            picks.append((key, near[random.integers(len(near))], side))
        return picks

    def _in_fruitful_areas(self, count: int, random: np.random.Generator) -> list[_Pick]:
        """Areas that still give new cells, the more so with many points or on a new screen, and there a rare cell."""
        keys = list(self._areas)
        picks: list[_Pick] = []
        table = np.array(keys)
        idle = np.array([area.idle for area in self._areas.values()])
        sizes = np.array([len(area.cells) for area in self._areas.values()])
        ranks = _ranks(keys)
        screens = np.unique(table[:, 1:3], axis=0, return_inverse=True)[1].ravel()
        idle_on_screen = np.bincount(screens, idle)[screens]
        weights = sizes / ((1 + ranks) ** 1.5 * (16 + idle) ** 2 * (64 + idle_on_screen))
        weights *= self._worth(keys)
        weights[table[:, 1] == _NO_SCENE] = len(keys) == 1
        for key, times in zip(keys, random.multinomial(count, weights / weights.sum()).tolist(), strict=True):
            if times:
                cells = self._areas[key].cells
                spots = list(cells)
                visits = np.array([(cells[spot].visits, self._places[_place(key, spot)]) for spot in spots])
                rarity = ((1 + visits) ** [-1.25, -0.5]).prod(1)
                chosen = random.choice(len(spots), times, p=rarity / rarity.sum())
                picks += [(key, spots[index], None) for index in chosen]
        return picks

    def _worth(self, keys: Sequence[_Key]) -> np.ndarray:
        """Of each area: more for each item, little if it is outdone, and none on an earlier level. RAM shows these."""
        if self._config.cells != "ram":
            return np.ones(len(keys))
        points, scenes, _, items = np.array(keys).T
        ends = np.array([self._areas[key].ends or (0, 0) for key in keys])
        worth = _ITEM_WORTH ** np.bitwise_count(items) * (points // LEVEL == self.points // LEVEL)
        for scene in np.unique(scenes):
            these = scenes == scene
            worth[these] *= np.where(_are_outdone(points[these], items[these], ends[these]), _OUTDONE, 1.0)
        return worth

    def _actions(self, random: np.random.Generator) -> bytes:
        pause_draw = random.random()
        pause = int(random.integers(paths.LONGEST_PAUSE + 1)) if pause_draw < _PAUSE_SHARE else 0
        length_draw = random.random()
        steps = self._config.trip_steps * (_LONG_FACTOR if length_draw < _LONG_SHARE else 1)
        return bytes(pause) + paths.random_actions(random, steps, self._num_actions, self._config.keep_action)

    def absorb(self, plans: Sequence[Plan], trajectories: Sequence[Trajectory]) -> None:
        """Takes the outcome of the last `plan`."""
        for origin, plan, trajectory in zip(self._origins, plans, trajectories, strict=True):
            length, path, key, spot, side, _ = origin
            if side is None:
                self._areas[key].idle += trajectory.steps / self._config.trip_steps
            else:
                self._areas[key].stuck[side] += trajectory.steps / self._config.trip_steps
            scene = key[1]
            branch = None
            for steps, features, state, (column, x), lives_lost in trajectory.finds:
                if length + steps > self._longest:
                    break
                before = spot
                spot = features.spot(self.grain)
                walked = (abs(spot[2] - before[2]) + abs(spot[3] - before[3])) * self.grain <= ACROSS
                scene = self._scenes.number(features.scene, scene if walked and scene != _NO_SCENE else None)
                key = (features.points, scene, column, features.items)
                area = self._areas[key]
                place = _place(key, spot)
                cell = area.cells.get(spot)
                if cell is None:
                    area.idle *= _AFTER_CELL if self._places[place] else _AFTER_PLACE
                    if features.has_position:
                        area.stretch(spot[2])
                lost = origin.lives_lost + lives_lost
                if cell is None or (lost, length + steps) < (cell.lives_lost, cell.length):
                    if branch is None:
                        branch = self._paths.branch(path, plan.actions)
                    visits = cell.visits if cell else 0
                    cell = _Cell(length + steps, (branch, steps), state, x, visits, lost)
                    area.cells[spot] = cell
                cell.visits += 1
                self._places[place] += 1
                if features.room is not None:
                    self._rooms.add(features.room)

    def best(self) -> bytes:
        """The shortest way to the most points or, with none, the way to the cell that is furthest from the start."""
        top = self.points
        cells = [cell for key, area in self._areas.items() if key[0] == top for cell in area.cells.values()]
        best = min(cells, key=lambda cell: (cell.lives_lost, cell.length if top else -cell.length))
        return self._paths.actions(best.path)

    def metrics(self) -> dict[str, float]:
        """For the logs."""
        cells = sum(len(area.cells) for area in self._areas.values())
        metrics = cell_features.as_metrics("search", self.points)
        metrics |= {"search/cells": cells, "search/scenes": len(self._scenes)}
        if self._rooms:
            metrics["search/rooms"] = len(self._rooms)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        areas = [
            (
                key,
                (area.idle, list(area.ends), list(area.stuck)),
                [(spot, c.length, c.path, c.state, c.x, c.visits, c.lives_lost) for spot, c in area.cells.items()],
            )
            for key, area in self._areas.items()
        ]
        return {
            "areas": areas,
            "places": dict(self._places),
            "spare_lives": self.spare_lives,
            "rooms": sorted(self._rooms),
            "scenes": self._scenes.state_dict(),
            "paths": self._paths.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._areas.clear()
        for (points, scene, column, *_), (idle, ends, stuck), cells in state["areas"]:
            _, items, *_ = cells[0][0]  # older keys lack them
            area = self._areas[points, scene, column, items]
            area.idle = idle
            area.ends = list(ends)
            area.stuck = list(stuck)
            area.cells = {spot: _Cell(*cell) for spot, *cell in cells}
        self._places = collections.Counter(state["places"])
        self.spare_lives = state.get("spare_lives", 0)
        self._rooms = set(state["rooms"])
        self._scenes.load_state_dict(state["scenes"])
        self._paths.load_state_dict(state["paths"])
