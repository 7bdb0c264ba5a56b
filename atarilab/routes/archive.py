"""An archive of cells, each with the shortest known way to it (after Go-Explore: Ecoffet et al., 2021)."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from atarilab.routes import paths
from atarilab.routes.scout import Plan, Trip
from atarilab.routes.settings import RouteConfig
from atarilab.routes.sights import ACROSS, Bearing, Scenes

_NO_SCENE = -1  # that of the start, whose screen a restore does not bring back
_LONG_TRIP, _LONG_SHARE = 4, 1 / 16  # or a game that freezes for a tune could never be got past
_CELL_CREDIT, _PLACE_CREDIT = 1, 8  # trips that an area earns by a new cell, and by one where the player has never been


class _Cell:
    __slots__ = ("length", "path", "state", "visits", "x")

    def __init__(self, length: int, path: tuple[int, int], state: bytes, x: int | None, visits: int = 0) -> None:
        self.length, self.path, self.state, self.x, self.visits = length, path, state, x, visits


class _Origin(NamedTuple):
    length: int
    path: tuple[int, int]
    scene: int
    spot: tuple[int, ...]


class _Area:
    """The cells of one scene, in one column of screens, at one number of points."""

    def __init__(self, idle: int = 0) -> None:
        self.cells: dict[tuple[int, ...], _Cell] = {}
        self.idle = idle
        """Trips from it, less a credit for each new cell."""


class Archive:
    """Plans trips from its cells, and takes in what they find. No way is kept that is longer than `longest`."""

    def __init__(self, config: RouteConfig, num_actions: int, start: bytes, longest: float) -> None:
        self._config, self._num_actions, self._longest = config, num_actions, longest
        self._scenes, self._paths = Scenes(), paths.Paths()
        self._areas: dict[tuple[int, int, int], _Area] = collections.defaultdict(_Area)
        self._areas[0, _NO_SCENE, 0].cells[0, 0, 0, 0] = _Cell(0, paths.ROOT, start, None)
        self._places: collections.Counter[tuple[int, ...]] = collections.Counter()  # visits, with any points
        self._rooms: set[int] = set()
        self._origins: list[_Origin] = []
        self.grain = config.cell_size

    @property
    def points(self) -> int:
        """The most that any cell has."""
        return max(points for points, _, _ in self._areas)

    def plan(self, count: int, random: np.random.Generator) -> list[Plan]:
        """Picks an area, then a rarely visited cell in it, and then random actions."""
        config, keys, plans, self._origins = self._config, list(self._areas), [], []
        points, scenes, _ = (table := np.array(keys)).T
        idle, sizes = np.array([(area.idle, len(area.cells)) for area in self._areas.values()]).T
        ranks = np.unique(-points, return_inverse=True)[1]
        screens = np.unique(table[:, 1:], axis=0, return_inverse=True)[1]
        idle_on_screen = np.bincount(screens, idle)[screens]
        # Effort goes where it still finds something, the more so with many points or on a screen that is itself new.
        weights = sizes / ((1 + ranks) ** 1.5 * (16 + idle) ** 2 * (64 + idle_on_screen))
        weights[scenes == _NO_SCENE] = len(keys) == 1
        for key, times in zip(keys, random.multinomial(count, weights / weights.sum()).tolist(), strict=True):
            if times:
                area = self._areas[key]
                area.idle += times
                cells = list(area.cells.items())
                visits = np.array([(cell.visits, self._places[*key[1:], *spot[2:]]) for spot, cell in cells])
                rarity = ((1 + visits) ** [-1.25, -0.5]).prod(1)
                for index in random.choice(len(cells), times, p=rarity / rarity.sum()):
                    spot, cell = cells[index]
                    cell.visits += 1
                    self._origins.append(_Origin(cell.length, cell.path, key[1], spot))
                    steps = config.trip_steps * (_LONG_TRIP if random.random() < _LONG_SHARE else 1)
                    actions = paths.random_actions(random, steps, self._num_actions, config.keep_action)
                    plans.append(Plan(cell.state, key[0], actions, Bearing(key[2], cell.x)))
        return plans

    def absorb(self, plans: Sequence[Plan], trips: Sequence[Trip]) -> None:
        """Takes the outcome of the last `plan`."""
        for (length, path, scene, spot), plan, trip in zip(self._origins, plans, trips, strict=True):
            branch = None
            for steps, sight, state, (column, x) in trip.finds:
                if length + steps > self._longest:
                    break
                before, spot = spot, sight.spot(self.grain)
                walked = (abs(spot[2] - before[2]) + abs(spot[3] - before[3])) * self.grain <= ACROSS
                scene = self._scenes.number(sight.scene, scene if walked and scene != _NO_SCENE else None)
                area, place = self._areas[sight.points, scene, column], (scene, column, *spot[2:])
                if (cell := area.cells.get(spot)) is None:
                    area.idle = max(area.idle - (_CELL_CREDIT if self._places[place] else _PLACE_CREDIT), 0)
                if cell is None or length + steps < cell.length:
                    branch = self._paths.branch(path, plan.actions) if branch is None else branch
                    visits = cell.visits if cell else 0
                    cell = area.cells[spot] = _Cell(length + steps, (branch, steps), state, x, visits)
                cell.visits += 1
                self._places[place] += 1
                if sight.room is not None:
                    self._rooms.add(sight.room)

    def best(self) -> bytes:
        """The shortest way to the most points or, with none, the way to the cell that is furthest from the start."""
        top = self.points
        cells = [cell for key, area in self._areas.items() if key[0] == top for cell in area.cells.values()]
        return self._paths.actions((min if top else max)(cells, key=lambda cell: cell.length).path)

    def figures(self) -> dict[str, float]:
        """For the logs."""
        cells = sum(len(area.cells) for area in self._areas.values())
        figures = {"search/points": self.points, "search/cells": cells, "search/scenes": len(self._scenes)}
        return {**figures, **({"search/rooms": len(self._rooms)} if self._rooms else {})}

    def state_dict(self) -> dict[str, Any]:
        areas = [
            (key, area.idle, [(spot, c.length, c.path, c.state, c.x, c.visits) for spot, c in area.cells.items()])
            for key, area in self._areas.items()
        ]
        shared = {"scenes": self._scenes.state_dict(), "paths": self._paths.state_dict()}
        return {"areas": areas, "places": dict(self._places), "rooms": sorted(self._rooms), **shared}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._areas.clear()
        for key, idle, cells in state["areas"]:
            self._areas[key] = _Area(idle)
            self._areas[key].cells = {spot: _Cell(*rest) for spot, *rest in cells}
        self._places, self._rooms = collections.Counter(state["places"]), set(state["rooms"])
        self._scenes.load_state_dict(state["scenes"])
        self._paths.load_state_dict(state["paths"])
