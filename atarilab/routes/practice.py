"""The environment of both phases. It plays the search's trajectories, and then the policy's attempts at the route."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import zstandard

from atarilab.routes.cell_features import Bearing, CellFeatures
from atarilab.routes.course import Course
from atarilab.routes.scout import Kit, Plan, Scout, Trajectory
from atarilab.routes.settings import RouteConfig

STAGE = 8
"""Waypoints in a stage, which is the unit of starts and of failures."""
CAUSES = ("died", "stalled", "strayed")
"""Why an attempt fails: it lost a life, or ran out of patience where it had got to, or somewhere else."""
DIED, STALLED, STRAYED = CAUSES
LEAP = 24
"""Pixels in one step, which only a new life moves."""
_REFUNDED_STEPS = 10  # before a lost life; or a fatal leap towards the goal would pay
_PROVING_STAGES = 3  # that an attempt must get through before a state on its way counts as safe


class Start(NamedTuple):
    """A state that an attempt can begin in."""

    progress: int
    points: int
    emulator: bytes
    last_action: int
    obs: bytes
    """Compressed."""

    @classmethod
    def of(cls, progress: int, points: int, emulator: bytes, last_action: int, obs: np.ndarray) -> "Start":
        return cls(progress, points, emulator, last_action, zstandard.compress(obs.tobytes(), 1))


class Outcome(NamedTuple):
    """The waypoints at which an attempt began and ended."""

    first: int
    last: int
    failed: bool
    cause: str = ""
    """One of `CAUSES`, if it failed."""


@dataclasses.dataclass
class _Attempt:
    first: int
    progress: int
    points: int
    lives: int
    bearing: tuple[int, int | None] = (0, None)
    recovering: bool = False
    lost: bool = False
    """Its new life began somewhere else, and it has not met the route since."""
    steps: int = 0
    idle: int = 0
    position: tuple[int, int] | None = None
    earned: list[int] = dataclasses.field(default_factory=list)
    unproven: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    """Starts on its way. One is passed on once the attempt is well beyond it."""


class Practice:
    """An episode is an attempt, under the game's own sticky actions. It reports no game, so it logs no score."""

    _scout: Scout
    _course: Course

    def __init__(self, make_game: Callable[[], Any], config: RouteConfig, clip: bool) -> None:
        self._game = make_game()
        self._config = config
        self._clip = clip
        self.observation_space = self._game.observation_space
        self.action_space = self._game.action_space
        self.action_names = self._game.action_names
        self.close = self._game.close
        self._attempt = _Attempt(first=0, progress=0, points=0, lives=0)
        self._starts: list[Start] = []
        self._outcomes: list[Outcome] = []
        self._reached: list[Start] = []
        self._obs_to_go_on_from: np.ndarray | None = None

    def equip(self, kit: Kit) -> None:
        """Comes before all else."""
        self._scout = Scout(self._game, kit)

    def travel(self, plans: Sequence[Plan], grain: int) -> list[Trajectory]:
        """As `Scout.travel`."""
        return self._scout.travel(plans, grain)

    def follow(self, course: Course) -> None:
        """Comes before any attempt."""
        self._course = course

    def queue(self, starts: list[Start]) -> None:
        """The next attempts begin in these, in turn."""
        self._starts = starts

    def report(self) -> tuple[list[Outcome], list[Start]]:
        """The attempts that ended since the last call, and states on their way that proved safe."""
        report = (self._outcomes, self._reached)
        self._outcomes = []
        self._reached = []
        return report

    def reset(self, *, seed: int | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Begins the next attempt. With nothing queued, it only readies the game."""
        if seed is not None:
            obs = self._game.reset(seed=seed)[0]
            if not self._starts:
                return obs, {}
        if self._obs_to_go_on_from is not None:
            obs = self._obs_to_go_on_from
            self._obs_to_go_on_from = None
            before = self._attempt
            self._attempt = _Attempt(
                first=before.progress,
                progress=before.progress,
                points=before.points,
                lives=before.lives,
                bearing=before.bearing,
                recovering=True,
                position=before.position,
            )
            return obs, {}
        start = self._starts.pop(0)
        self._starts.append(start)
        obs = np.frombuffer(zstandard.decompress(start.obs), np.uint8).reshape(self.observation_space.shape).copy()
        self._scout.restore(start.emulator, start.last_action, obs)
        column, x = self._course.bearings[start.progress]
        self._attempt = _Attempt(
            first=start.progress,
            progress=start.progress,
            points=start.points,
            lives=self._game.ale.lives(),
            bearing=(column, x),
        )
        return obs, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """The attempt fails at a lost life or when patience runs out, and succeeds at the route's end."""
        config = self._config
        game = self._game
        attempt = self._attempt
        points = game.play(action, game.config.sticky_prob)
        obs = game.observe()
        lives = game.ale.lives()
        over = game.ale.game_over()
        died = lives < attempt.lives or over
        attempt.lives = lives
        attempt.points += max(int(points), 0)
        attempt.steps += 1
        earned = -sum(attempt.earned)
        if not died:
            earned = self._move(self._scout.see(attempt.points), int(action), obs)
        attempt.earned = [*attempt.earned[1 - _REFUNDED_STEPS :], earned]
        wait = self._course.waits[attempt.progress]
        failed = died or attempt.idle >= config.patience + wait
        terminated = failed or attempt.progress == self._course.end
        truncated = not terminated and attempt.steps >= config.attempt_steps + wait
        if (terminated or truncated) and not attempt.recovering:
            cause = self._cause(died) if failed else ""
            self._outcomes.append(Outcome(attempt.first, attempt.progress, failed, cause))
        if died and not over:
            draw = game.np_random.random()
            if draw < config.recovery:
                self._obs_to_go_on_from = obs
        paid = config.points_reward * (min(max(points, -1), 1) if self._clip else points)
        return obs, config.progress_reward * earned + paid, terminated, truncated, {}

    def _cause(self, died: bool) -> str:
        """Of the failure in this step."""
        if died:
            return DIED
        attempt = self._attempt
        features = self._scout.see(attempt.points)._replace(column=attempt.bearing[0])
        return STALLED if self._course.is_near(features, attempt.progress) else STRAYED

    def _move(self, features: CellFeatures, action: int, obs: np.ndarray) -> int:
        """Returns the waypoints passed."""
        attempt = self._attempt
        x, y = attempt.position or (features.x, features.y)
        attempt.position = (features.x, features.y)
        reborn = attempt.recovering and abs(features.x - x) + abs(features.y - y) > LEAP and not any(attempt.earned)
        column, last_x = attempt.bearing
        column, last_x = Bearing(column, None if reborn else last_x).after(features)
        attempt.lost = attempt.lost or reborn
        attempt.bearing = (column, last_x)
        features = features._replace(column=column)
        back_at = self._course.locate(features, range(attempt.progress + 1)) if attempt.lost else None
        if back_at is not None:
            attempt.progress = back_at
            attempt.idle = 0
            attempt.unproven = []
            attempt.lost = False
        before = attempt.progress
        attempt.progress = self._course.advance(attempt.progress, features)
        attempt.idle = 0 if attempt.progress > before else attempt.idle + 1
        if attempt.progress // STAGE > before // STAGE:
            start = Start.of(attempt.progress, attempt.points, self._scout.save(), action, obs)
            attempt.unproven.append(tuple(start))
            if len(attempt.unproven) > _PROVING_STAGES:
                proven = attempt.unproven.pop(0)
                self._reached.append(Start._make(proven))
        return attempt.progress - before

    def state_dict(self) -> dict[str, Any]:
        """Taken after a `report`."""
        attempt = dataclasses.asdict(self._attempt)
        starts = [tuple(start) for start in self._starts]
        return {"game": self._game.state_dict(), "attempt": attempt, "starts": starts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._game.load_state_dict(state["game"])
        self._attempt = _Attempt(**state["attempt"])
        self._starts = [Start._make(start) for start in state["starts"]]
