"""The environment of both phases. It plays the search's trajectories, and then the policy's attempts at the route."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import zstandard

from atarilab.routes import paths, tiles
from atarilab.routes.cell_features import CellFeatures
from atarilab.routes.course import Course
from atarilab.routes.following import Follower
from atarilab.routes.landmarks import Landmarks
from atarilab.routes.scout import Kit, Plan, Scout, Trajectory
from atarilab.routes.settings import RouteConfig

STAGE = 8
"""Waypoints in a stage, which is the unit of starts and of failures."""
CAUSES = ("died", "stalled", "strayed")
"""Why an attempt fails: it lost a life, or ran out of patience where it had got to, or somewhere else."""
DIED, STALLED, STRAYED = CAUSES
_LONGEST_FALL = 16  # steps
_PAUSE_ENDS = 0.5  # the chance, each time that something on the screen switches on or off
_LONGEST_PAUSE = 2 * paths.LONGEST_PAUSE
_PROVING_STAGES = 3  # that an attempt must get through before a state on its way counts as safe


class Start(NamedTuple):
    """A state that an attempt can begin in."""

    progress: int
    points: int
    emulator: bytes
    last_action: int
    obs: bytes
    """Compressed."""
    new_life: bool = False
    """The game put the player here, after a lost life."""

    @classmethod
    def of(cls, progress: int, points: int, emulator: bytes, last_action: int, obs: np.ndarray) -> "Start":
        return cls(progress, points, emulator, last_action, zstandard.compress(obs.tobytes(), 1))


NEW_GAME = Start(progress=0, points=0, emulator=b"", last_action=0, obs=b"")
"""The game's own start, one step before the route's first state."""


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
    points: int
    lives: int
    recovering: bool = False
    pause_left: int = 0
    steps: int = 0
    idle: int = 0
    earned: list[float] = dataclasses.field(default_factory=list)
    """The way made in each of its last steps."""
    unproven: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    """Starts on its way. One is passed on once the attempt is well beyond it."""


def _has_switched(obs: np.ndarray) -> bool:
    """Whether much more of the picture changed in the last step than in the one before it."""
    changes = np.count_nonzero(obs[-3:][1:] != obs[-3:][:-1], axis=(1, 2))
    return len(changes) == 2 and bool(changes[1] > 2 * changes[0] + obs[0].size // 1000)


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
        self._attempt = _Attempt(first=0, points=0, lives=0)
        self._follower = Follower()
        self._starts: list[Start] = []
        self._dangers: list[float] = []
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
        self._obs_to_go_on_from = None

    def queue(self, starts: list[Start], dangers: Sequence[float] = ()) -> None:
        """The next attempts begin in these, in turn. `dangers` has the share of attempts that die around each stage."""
        self._starts = starts
        self._dangers = list(dangers)

    def must_wait(self) -> bool:
        """Whether the next action has to be a no-op. A policy seldom tries a long pause by itself."""
        attempt = self._attempt
        random = self._game.np_random
        if attempt.pause_left:
            attempt.pause_left -= 1
        elif self._config.pauses and self._dangers and not attempt.idle:
            danger = self._dangers[min(self._follower.at // STAGE, len(self._dangers) - 1)]
            if random.random() < self._config.pauses * danger:
                self._record(failed=False)  # what follows from the pause is not the policy's doing
                attempt.first = (self._follower.progress // STAGE + 2) * STAGE
                attempt.pause_left = int(random.integers(1, _LONGEST_PAUSE + 1))
        return attempt.pause_left > 0

    def report(self) -> tuple[list[Outcome], list[Start]]:
        """The attempts that ended since the last call, and states on their way that proved safe or began a life."""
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
            self._attempt = _Attempt(self._follower.progress, before.points, before.lives, recovering=True)
            return obs, {}
        start = self._starts.pop(0)
        self._starts.append(start)
        if start == NEW_GAME:
            obs = self._game.reset()[0]
        else:
            obs = np.frombuffer(zstandard.decompress(start.obs), np.uint8).reshape(self._game.observation_space.shape)
            self._scout.restore(start.emulator, start.last_action, obs)
        self._attempt = _Attempt(start.progress, start.points, self._game.ale.lives())
        column, x = self._course.bearings[start.progress]
        self._follower = Follower(start.progress, (column, x), lives_spent=self._course.lives_lost[start.progress])
        return obs.copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """The attempt fails at a lost life or when patience runs out, and succeeds at the route's end."""
        config = self._config
        game = self._game
        attempt = self._attempt
        follower = self._follower
        points = game.play(action, game.config.sticky_prob)
        obs = game.observe()
        over = game.ale.game_over()
        died = over
        if game.ale.lives() < attempt.lives and not over:
            died = follower.lose_life(self._course)
            attempt.idle = 0
        attempt.lives = game.ale.lives()
        attempt.points += max(int(points), 0)
        attempt.steps += 1
        overshot = False
        if died:  # a fatal leap towards the goal must pay no more than walking
            beyond_walking = sum(attempt.earned) - len(attempt.earned)
            earned = -max(beyond_walking, 0)
        else:
            features = self._scout.see(attempt.points)
            overshot = config.exact_points and points > 0 and not self._course.knows_points(features)
            earned = 0.0 if overshot else self._move(features, int(action), obs)
        attempt.earned = [*attempt.earned[1 - _LONGEST_FALL :], earned]
        wait = self._course.waits[follower.progress]
        failed = died or overshot or attempt.idle >= config.patience + wait
        terminated = failed or follower.progress == self._course.end
        truncated = not terminated and attempt.steps >= config.attempt_steps + wait
        earned -= config.failure_cost * failed
        if terminated or truncated:
            self._record(failed, DIED if died else STRAYED if overshot else "")
        if attempt.pause_left and _has_switched(obs) and game.np_random.random() < _PAUSE_ENDS:
            attempt.pause_left = 1
        if died and not over:
            draw = game.np_random.random()
            if draw < config.recovery:
                self._obs_to_go_on_from = obs
        paid = config.points_reward * (min(max(points, -1), 1) if self._clip else points) * (not overshot)
        return obs, config.progress_reward * earned + paid, terminated, truncated, {}

    def _record(self, failed: bool, cause: str = "") -> None:
        """The outcome of the stretch that the policy played by itself, in its first life."""
        attempt = self._attempt
        if not attempt.recovering and self._follower.progress >= attempt.first:
            if failed and not cause:
                cause = self._why_patience_ran_out()
            self._outcomes.append(Outcome(attempt.first, self._follower.progress, failed, cause))

    def _why_patience_ran_out(self) -> str:
        features = self._scout.see(self._attempt.points)._replace(column=self._follower.bearing[0])
        return STALLED if self._course.is_near(features, self._follower.progress) else STRAYED

    def _move(self, features: CellFeatures, action: int, obs: np.ndarray) -> float:
        """Returns the way made, in waypoints."""
        attempt = self._attempt
        attempt.points = features.points  # a new level counts them afresh
        before = self._follower.progress
        earned = self._follower.move(self._course, features)
        progress = self._follower.progress
        if progress != before:
            attempt.idle = 0
        elif not attempt.pause_left:
            attempt.idle += 1
        if attempt.recovering and progress < before:
            self._reached.append(
                Start.of(progress, attempt.points, self._scout.save(), action, obs)._replace(new_life=True)
            )
        if progress // STAGE > before // STAGE and progress < self._course.end:
            start = Start.of(progress, attempt.points, self._scout.save(), action, obs)
            attempt.unproven.append(tuple(start))
            if len(attempt.unproven) > _PROVING_STAGES:
                proven = attempt.unproven.pop(0)
                self._reached.append(Start(*proven))
        return earned

    def state_dict(self) -> dict[str, Any]:
        """Taken after a `report`."""
        attempt = dataclasses.asdict(self._attempt) | dataclasses.asdict(self._follower)
        starts = [tuple(start) for start in self._starts]
        return {"game": self._game.state_dict(), "attempt": attempt, "starts": starts, "dangers": self._dangers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def part(kind: Any) -> Any:  # older checkpoints have other fields
            return kind(**{name: value for name, value in state["attempt"].items() if name in kind.__annotations__})

        self._game.load_state_dict(state["game"])
        self._attempt = part(_Attempt)
        self._follower = part(Follower)
        self._dangers = state.get("dangers", [])
        self._starts = [Start(*start) for start in state["starts"]]


class TilePractice(Practice):
    """Its observations are already read as tiles, once each and in the environment's own process."""

    def __init__(self, make_game: Callable[[], Any], config: RouteConfig, clip: bool) -> None:
        super().__init__(make_game, config, clip)
        self.observation_space = gymnasium.spaces.Box(0, tiles.ROWS, (tiles.SIZE,), np.float32)
        self._landmarks: Landmarks | None = None

    def read_by(self, landmarks: Landmarks) -> None:
        """Comes before any attempt."""
        self._landmarks = landmarks

    def reset(self, *, seed: int | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        screens, info = super().reset(seed=seed)
        return tiles.read(self._landmarks, screens), info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        screens, reward, terminated, truncated, info = super().step(action)
        return tiles.read(self._landmarks, screens), reward, terminated, truncated, info
