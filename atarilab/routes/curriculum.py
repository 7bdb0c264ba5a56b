"""Where along the route attempts begin: a little before the stages at which the policy fails."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from atarilab.routes import paths
from atarilab.routes.course import Course, Step
from atarilab.routes.practice import CAUSES, DIED, NEW_GAME, STAGE, Outcome, Start

_MEMORY = 0.95  # how much of a stage's record each new try leaves
_KEPT = 6  # of the policy's own states, for each stage
_KEPT_NEW_LIVES = 4  # beside those. Each is much the same, so a policy that fails from one loses every life there
_NEW_GAMES = 2 / 3  # of the first stage's own starts
_RUN_UP = 4  # stages, at most
_REVISION = 0.02  # the weight of a stage that never fails, so that it is not forgotten
_BLOCKED = 0.95  # a rate of failure at which six lives get through in one game of four
_FAR_OFF = 0.1  # the weight of one that a game never reaches, beside one that every game does


class Curriculum:
    """Keeps each stage's rate of failure, and states to start it in."""

    def __init__(self, actions: bytes, steps: Sequence[Step], own_share: float, by_heading: bool = False) -> None:
        self.course = Course.of(steps, by_heading, with_finales=by_heading)  # the release's stages had neither
        self._own_share = own_share
        indices = [0, *self.course.indices[STAGE:-1:STAGE]]
        self._routes = [
            Start.of(STAGE * stage, steps[i].features.points, steps[i].state, actions[i], steps[i].obs)
            for stage, i in enumerate(indices)
        ]
        self._own: list[list[Start]] = [[] for _ in indices]
        self._failures = np.ones(len(indices))
        self._tries = np.full(len(indices), 2.0)
        self._endings = np.zeros((len(indices), 1 + len(CAUSES)))  # passes, then each cause; with no prior

    @property
    def failure_rates(self) -> np.ndarray:
        """Of recent attempts that entered each stage."""
        return self._failures / self._tries

    @property
    def reach(self) -> np.ndarray:
        """The chance that one life gets through each stage and all before it, if stages are independent."""
        return np.cumprod(1 - self.failure_rates)

    @property
    def cause_rates(self) -> np.ndarray:
        """[stages, causes] The share of recent attempts that fail in each way. 0 in a stage that none has entered."""
        tries = self._endings.sum(1, keepdims=True)
        return self._endings[:, 1:] / np.maximum(tries, 1)

    @property
    def dangers(self) -> list[float]:
        """For each stage, the share of recent attempts that die in it or, if that is more, in the next one."""
        died = self.cause_rates[:, CAUSES.index(DIED)]
        return np.maximum(died, np.append(died[1:], 0)).tolist()

    @property
    def frontier(self) -> int:
        """How many of the route's steps the policy gets through: those before a stage that nearly always fails."""
        blocked = np.flatnonzero(self.failure_rates > _BLOCKED)
        return self.course.indices[STAGE * blocked[0] if len(blocked) else -1] + 1

    def inherit(self, other: "Curriculum") -> None:
        """Takes the record and the starts of the stages with which both routes begin."""
        shared = slice(paths.shared_steps(self._routes[1:], other._routes[1:]))
        self._own[shared] = other._own[shared]
        self._failures[shared] = other._failures[shared]
        self._tries[shared] = other._tries[shared]
        self._endings[shared] = other._endings[shared]

    def deal(self, count: int, random: np.random.Generator) -> list[Start]:
        """Stages count the more, the more often a whole game gets to them."""
        weights = (self.failure_rates + _REVISION) * (_FAR_OFF + np.append(1, self.reach[:-1]) ** 0.5)
        stages = random.choice(len(weights), count, p=weights / weights.sum())
        run_ups = random.integers(_RUN_UP + 1, size=count)
        starts = []
        for stage in np.maximum(stages - run_ups, 0).tolist():
            draw = random.random()
            own = self._own[stage] if draw < self._own_share else []
            if stage == 0 and draw < _NEW_GAMES * self._own_share:
                own = [NEW_GAME]
            starts.append(own[random.integers(len(own))] if own else self._routes[stage])
        return starts

    def absorb(self, outcomes: Iterable[Outcome], reached: Iterable[Start]) -> None:
        """Takes an environment's report."""
        for first, last, failed, cause in itertools.starmap(Outcome, outcomes):
            last_stage_decided = failed or last == self.course.end
            tried = slice(first // STAGE, last // STAGE + int(last_stage_decided))
            self._tries[tried] = _MEMORY * self._tries[tried] + 1
            self._failures[tried] *= _MEMORY
            self._endings[tried] *= _MEMORY
            self._endings[tried.start : tried.stop - int(failed), 0] += 1
            if failed:
                self._failures[last // STAGE] += 1
            if cause:
                self._endings[last // STAGE, 1 + CAUSES.index(cause)] += 1
        for start in reached:
            own = self._own[start.progress // STAGE]
            own.append(start)
            alike = [index for index, other in enumerate(own) if other.new_life == start.new_life]
            if len(alike) > (_KEPT_NEW_LIVES if start.new_life else _KEPT):
                del own[alike[0]]

    def metrics(self) -> dict[str, float]:
        """For the logs."""
        rates = self.failure_rates
        return {
            "practice/failure_rate": float(rates.mean()),
            "practice/reach": float(self.reach.mean()),
            "practice/hardest": float(rates.argmax() / len(rates)),
        }

    def state_dict(self) -> dict[str, Any]:
        own = [[tuple(start) for start in starts] for starts in self._own]
        counts = {"failures": self._failures, "tries": self._tries, "endings": self._endings}
        return {"own": own} | {name: values.tolist() for name, values in counts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def restored(start: Start) -> Start:
            return start._replace(points=self.course.counted_by_level(start.points, start.progress))

        self._own = [[restored(Start(*start)) for start in starts] for starts in state["own"]]
        self._failures[:] = state["failures"]
        self._tries[:] = state["tries"]
        self._endings[:] = state.get("endings", 0)  # older checkpoints lack them
