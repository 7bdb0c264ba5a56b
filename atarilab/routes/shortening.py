"""Shortening a route: a second search, which sweeps along the route and keeps the quickest way to each waypoint."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from atarilab.routes import course, paths
from atarilab.routes.cell_features import LEVEL
from atarilab.routes.scout import SURVIVAL, Plan, Trajectory
from atarilab.routes.settings import RouteConfig

_TRAJECTORY_STEPS = 24 + SURVIVAL
_STRIDE = 8  # waypoints that the sweep moves on by
_FURTHEST_BACK = 24  # waypoints behind the sweep, when it is stuck
_STUCK = 4  # rounds
_LONG_STUCK = 16  # rounds
_TURN_COST = 0.3  # in steps. Of two equally quick ways, the one with fewer changes of action is easier to learn
_WAYPOINT_WORTH = 1.5  # in steps: a little more than one usually costs
_LIFE_COST = 100  # in steps
_RESERVE = 0.3  # the share of the budget that is kept for obstacles


class _Way(NamedTuple):
    cost: float
    path: tuple[int, int]
    state: bytes
    points: int
    last_action: int
    lives_lost: int = 0


def _costs(last_action: int, actions: bytes) -> np.ndarray:
    """Of each prefix of `actions`."""
    return np.cumsum(1 + _TURN_COST * (np.diff(np.frombuffer(bytes([last_action]) + actions, np.uint8)) != 0))


class Shortener:
    """It has the interface of `Archive`.

    A short cut changes the timing of all that follows, so the whole route is found again, with the old one as a guide.
    Its first `kept` actions stay as they are.
    """

    grain = course.GRAIN

    def __init__(
        self, config: RouteConfig, num_actions: int, actions: bytes, steps: Sequence[course.Step], kept: int = 0
    ) -> None:
        self._config = config
        self._num_actions = num_actions
        self._actions = actions
        self._steps = steps
        self._with_finales = True
        self._take_course()
        self._paths = paths.Paths()
        self._first = max(bisect.bisect_left(self._course.indices, kept, hi=self._course.end) - 1, 0)
        if kept and steps[kept - 1].features.level > self._course.waypoints[self._first].level:
            self._first += 1  # it is past the finale, though not yet at the next waypoint
        index = self._course.indices[self._first] if self._first else 0
        path = self._paths.branch(paths.ROOT, actions[: index + 1]), index + 1
        features, state, _, lives_lost = steps[index]
        self._ways = {self._first: _Way(0.0, path, state, features.points, actions[index], lives_lost)}
        self._sweep = self._first
        self._waited = 0
        self._spent = 0
        self._origins: list[tuple[int, _Way]] = []

    def _take_course(self) -> None:
        self._course = course.Course.of(self._steps, with_finales=self._with_finales)
        self._without_loops = bytes(self._actions[i + 1] for i in self._course.indices[:-1])

    @property
    def done(self) -> bool:
        """Whether the sweep has passed the end, or the budget is spent."""
        return self._sweep > self._course.end or self._spent >= self._config.shorten_steps

    @property
    def reached_end(self) -> bool:
        """Whether a new way leads to the last waypoint."""
        return self._course.end in self._ways

    @property
    def points(self) -> int:
        """Those of `best`."""
        return self._outcome()[1]

    def plan(self, count: int, random: np.random.Generator) -> list[Plan]:
        """Trajectories from around the sweep, mostly from the ways that are furthest ahead of time."""
        last = min(max(self._ways), self._sweep + _STRIDE - 1, max(self._course.end - 1, 0))
        first = self._sweep - min(_STRIDE + self._waited, _FURTHEST_BACK)
        known = sorted(number for number in self._ways if number <= last)
        numbers = [number for number in known if number >= first] or known[-1:]
        leads = np.array([_WAYPOINT_WORTH * number - self._ways[number].cost for number in numbers])
        weights = np.exp((leads - leads.max()) / (4 + 2 * self._waited))
        chosen = random.choice(numbers, count, p=weights / weights.sum()).tolist()
        self._origins = [(number, self._ways[number]) for number in chosen]
        return [self._plan(number, way, random) for number, way in self._origins]

    def _plan(self, number: int, way: _Way, random: np.random.Generator) -> Plan:
        """It may lose a life where the route does, once it is stuck without."""
        due = self._course.lives_lost[min(number + _FURTHEST_BACK + _STRIDE, self._course.end)]
        spare_lives = max(due - way.lives_lost, 0) if self._waited else 0
        return Plan(way.state, way.points, self._try(number, way, random), self._course.bearings[number], spare_lives)

    def _try(self, number: int, way: _Way, random: np.random.Generator) -> bytes:
        """Follows the route for a while, with or without its loops, then strays."""
        as_found = self._actions[self._course.indices[number] + 1 :]
        guides = as_found, self._without_loops[number:], bytes([way.last_action]) * _TRAJECTORY_STEPS
        guide = guides[random.integers(len(guides))]
        guided_steps = random.geometric(0.12) - 1
        pause = 0
        length = _TRAJECTORY_STEPS
        draw = random.random()
        if draw < (0.6 if self._waited else 0.2):  # a long stretch, for obstacles that need timing
            if self._waited > _STUCK:
                length *= 2
            if self._waited > _LONG_STUCK:  # perhaps the game freezes here, and one trajectory must outlast that
                length += max(self._course.waits[number : number + _FURTHEST_BACK + _STRIDE])
            guide = guides[random.integers(2)]
            guided_steps = int(random.integers(_STRIDE, 2 * length))
            pause = int(random.integers(min(_STRIDE * (1 + self._waited), paths.LONGEST_PAUSE)))
        strayed = paths.random_actions(random, length, self._num_actions, self._config.keep_action)
        return bytes(pause) + (guide[:guided_steps] + strayed)[:length]

    def absorb(self, plans: Sequence[Plan], trajectories: Sequence[Trajectory]) -> None:
        """Takes the outcome of the last `plan`. The sweep moves on once a way leads beyond it."""
        furthest = max(self._ways)
        for (progress, way), plan, trajectory in zip(self._origins, plans, trajectories, strict=True):
            costs = (way.cost + _costs(way.last_action, plan.actions)).tolist()
            branch = None
            for steps, features, state, _, lives_lost in trajectory.finds:
                before = progress
                progress = self._course.advance(progress, features)
                cost = costs[steps - 1] + _LIFE_COST * lives_lost
                if progress > before and (progress not in self._ways or cost < self._ways[progress].cost):
                    if branch is None:
                        branch = self._paths.branch(way.path, plan.actions)
                    action = plan.actions[steps - 1]
                    lost = way.lives_lost + lives_lost
                    self._ways[progress] = _Way(cost, (branch, steps), state, features.points, action, lost)
        self._spent += sum(trajectory.steps for trajectory in trajectories)
        reached = max(self._ways)
        length = self._course.end - self._first
        self._waited = 0 if reached > furthest else self._waited + 1
        if self.reached_end or reached >= self._sweep + _STRIDE:
            due = self._first + int(length * self._spent / ((1 - _RESERVE) * self._config.shorten_steps))
            self._sweep = max(self._sweep + _STRIDE, min(due, reached))
            self._waited = 0

    def best(self) -> bytes:
        """The route, never longer than it was."""
        return self._outcome()[0]

    def _outcome(self) -> tuple[bytes, int]:
        """An unfinished sweep gives the way to its last points, unless that would lose a level or over half of them."""
        whole = self._course.waypoints[-1].points
        ways = list(self._ways.values())
        if self.reached_end:
            way = self._ways[self._course.end]
        else:
            way = min(ways, key=lambda way: (-way.points, way.cost))
            before = self._course.waypoints[self._first].points if self._first else 0
            before = max(before, self._course.waypoints[-1].level * LEVEL)
            if not 0 < whole - before <= 2 * (way.points - before):
                return self._actions, whole
        actions = self._paths.actions(way.path)
        return (actions, way.points) if 1 < len(actions) < len(self._actions) else (self._actions, whole)

    def metrics(self) -> dict[str, float]:
        """For the logs."""
        return {"route/swept": min((self._sweep - self._first) / max(self._course.end - self._first, 1), 1)}

    def state_dict(self) -> dict[str, Any]:
        ways = [(number, *way) for number, way in self._ways.items()]
        sweep = [self._sweep, self._waited, self._spent]
        return {"ways": ways, "paths": self._paths.state_dict(), "sweep": sweep, "with_finales": self._with_finales}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._with_finales = state.get("with_finales", False)
        self._take_course()
        self._ways = {number: _Way(*way) for number, *way in state["ways"]}
        for number, way in self._ways.items():
            self._ways[number] = way._replace(points=self._course.counted_by_level(way.points, number))
        self._sweep, self._waited, self._spent = state["sweep"]
        self._paths.load_state_dict(state["paths"])
