"""Shortening a route: a second search, which sweeps along the route and keeps the quickest way to each waypoint."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from atarilab.routes import course, paths
from atarilab.routes.scout import SURVIVAL, Plan, Trip
from atarilab.routes.settings import RouteConfig

_TRIP_STEPS = 24 + SURVIVAL
_STRIDE = 8  # waypoints that the sweep moves on by
_PATIENCE = 12  # rounds to wait at an obstacle, before the gain so far is given up
_TURN_COST = 0.3  # in steps. Of two equally quick ways, the one with fewer changes of action is easier to learn


class _Way(NamedTuple):
    cost: float
    path: tuple[int, int]
    state: bytes
    points: int
    last_action: int


def _costs(last_action: int, actions: bytes) -> np.ndarray:
    """Of each prefix of `actions`."""
    return np.cumsum(1 + _TURN_COST * (np.diff(np.frombuffer(bytes([last_action]) + actions, np.uint8)) != 0))


class Shortener:
    """It has the interface of `Archive`. It starts from the route's own ways, so it never loses the end."""

    grain = course.GRAIN

    def __init__(self, config: RouteConfig, num_actions: int, actions: bytes, steps: Sequence[course.Step]) -> None:
        self._config, self._num_actions, self._actions = config, num_actions, actions
        self._course, self._paths = course.Course([step.sight for step in steps]), paths.Paths()
        branch, costs = self._paths.branch(paths.ROOT, actions), _costs(0, actions).tolist()
        self._ways = [
            _Way(costs[i], (branch, i + 1), steps[i].state, steps[i].sight.points, actions[i])
            for i in self._course.indices
        ]
        if self._course.end:  # the first waypoint is the last visit to its spot, and the first will do as well
            self._ways[0] = _Way(costs[0], (branch, 1), steps[0].state, steps[0].sight.points, actions[0])
        self._old_costs = np.array(costs)[self._course.indices]
        self._without_loops = bytes(actions[i + 1] for i in self._course.indices[:-1])
        self._sweep = self._waited = self._spent = 0
        self.points = steps[-1].sight.points
        self._origins: list[tuple[int, _Way]] = []

    @property
    def done(self) -> bool:
        """Whether the sweep has passed the end."""
        return self._sweep >= self._course.end + _STRIDE

    def _gains(self) -> np.ndarray:
        return self._old_costs - np.array([way.cost for way in self._ways])

    def plan(self, count: int, random: np.random.Generator) -> list[Plan]:
        """Trips from around the sweep. Each follows the route for a while, with or without its loops, then strays."""
        first = max(min(self._sweep, self._course.end) - _STRIDE - 2 * self._waited, 0)
        numbers = np.arange(first, max(min(self._sweep + _STRIDE, self._course.end), 1))
        gains = self._gains()[numbers]
        weights = np.exp((gains - gains.max()) / (4 + 2 * self._waited))
        self._origins = [(n, self._ways[n]) for n in random.choice(numbers, count, p=weights / weights.sum()).tolist()]
        plans = []
        for number, way in self._origins:
            as_found = self._actions[self._course.indices[number] + 1 :]
            guides = as_found, self._without_loops[number:], bytes([way.last_action]) * _TRIP_STEPS
            guide = guides[random.integers(len(guides))][: random.geometric(0.12) - 1]
            if random.random() < 0.2:  # a long stretch, perhaps after a pause, for obstacles that need timing
                guide = bytes(random.integers(_STRIDE)) + guides[random.integers(2)][:_TRIP_STEPS]
            strayed = paths.random_actions(random, _TRIP_STEPS, self._num_actions, self._config.keep_action)
            plans.append(Plan(way.state, way.points, (guide + strayed)[:_TRIP_STEPS]))
        return plans

    def absorb(self, plans: Sequence[Plan], trips: Sequence[Trip]) -> None:
        """Takes the outcome of the last `plan`. The sweep moves on once most of its gain has been carried ahead."""
        for (progress, way), plan, trip in zip(self._origins, plans, trips, strict=True):
            costs, branch = (way.cost + _costs(way.last_action, plan.actions)).tolist(), None
            for steps, sight, state, _ in trip.finds:
                before, progress = progress, self._course.advance(progress, sight)
                if progress > before and (cost := costs[steps - 1]) < self._ways[progress].cost:
                    branch = self._paths.branch(way.path, plan.actions) if branch is None else branch
                    self._ways[progress] = _Way(cost, (branch, steps), state, sight.points, plan.actions[steps - 1])
        gains, ahead = self._gains(), min(self._sweep + _STRIDE + 1, self._course.end)
        lost = gains[max(self._sweep - _STRIDE, 0) :].max() - gains[ahead:].max()
        self._waited += 1
        if lost <= 4 * self._waited or self._waited > _PATIENCE:
            self._sweep, self._waited = self._sweep + _STRIDE, 0
        self._spent += sum(trip.steps for trip in trips)
        if (due := (self._course.end + _STRIDE) * self._spent // self._config.shorten_steps) > self._sweep:
            self._sweep, self._waited = due, 0  # the budget sets the slowest pace

    def best(self) -> bytes:
        """The route, never longer than it was."""
        return min(self._paths.actions(self._ways[-1].path), self._actions, key=len)

    def figures(self) -> dict[str, float]:
        """For the logs."""
        return {"route/swept": min(self._sweep / max(self._course.end, 1), 1)}

    def state_dict(self) -> dict[str, Any]:
        ways = [tuple(way) for way in self._ways]
        return {"ways": ways, "paths": self._paths.state_dict(), "sweep": [self._sweep, self._waited, self._spent]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ways = [_Way(*way) for way in state["ways"]]
        self._sweep, self._waited, self._spent = state["sweep"]
        self._paths.load_state_dict(state["paths"])
