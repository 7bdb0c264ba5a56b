"""From a game's start to a short route: the search, and then the shortening."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from atarilab.environments import rooms
from atarilab.environments.games import Trail
from atarilab.environments.vector import VectorEnv
from atarilab.errors import RunError, note, say
from atarilab.routes import course, scout
from atarilab.routes.archive import Archive
from atarilab.routes.settings import RouteConfig
from atarilab.routes.shortening import Shortener

_TRAJECTORIES_EACH = 3  # for an environment in a round. Fewer leave workers waiting; more act on older news
_HOPELESS_AFTER = 2000  # steps in which every trajectory ended at once


class Finder:
    """Plans each round of trajectories, which the vector env plays. `game` is its own, and has just been reset."""

    def __init__(self, config: RouteConfig, game: Any, vector_env: VectorEnv, random: np.random.Generator) -> None:
        self._config = config
        self._game = game
        self._found: dict[str, float] = {}
        self._vector_env = vector_env
        self._random = random
        kit, self._uncounted = scout.equip(game, ram=config.cells == "ram", random=random)
        self._equip(kit)
        self._phase: Archive | Shortener | None = self._new_archive()
        self._searched = 0
        self.actions = b""
        self.steps: list[course.Step] = []
        """What each of the route's actions leads to."""
        self.trail: Trail | None = None
        """In a game with a map: the place that each leads to, and pictures of the rooms."""

    @property
    def kit(self) -> scout.Kit:
        """What the search knows of the game."""
        return self._scout.kit

    @property
    def done(self) -> bool:
        """Whether the route is final."""
        return self._phase is None

    def play_round(self) -> int:
        """Returns the steps that it took."""
        assert self._phase is not None
        phase = self._phase
        spent = self._uncounted
        self._uncounted = 0
        if spent and not (self._scout.kit.ram or self._scout.kit.shades):
            note("no player was recognised on the screen, so cells are coarse pictures. They are harder to follow.")
        count = self._vector_env.num_envs
        plans = phase.plan(_TRAJECTORIES_EACH * count, self._random)
        shares = self._vector_env.call("travel", [(plans[first::count], phase.grain) for first in range(count)])
        trajectories = [shares[index % count][index // count] for index in range(len(plans))]
        phase.absorb(plans, trajectories)
        spent += sum(trajectory.steps for trajectory in trajectories)
        if isinstance(phase, Archive):
            self._searched += spent
            has_enough = 0 < self._config.enough_points <= phase.points
            hopeless = self._searched > _HOPELESS_AFTER and phase.metrics()["search/cells"] == 1
            ended = self._searched >= self._config.search_steps or has_enough or hopeless
        else:
            ended = phase.done
        if ended:
            spent += self._take_route(phase)
        return spent

    def metrics(self) -> dict[str, float]:
        """For the logs. The archive's last metrics stay in them."""
        return self._found | (self._phase.metrics() if self._phase else {})

    def summary(self) -> str:
        """For the progress bar."""
        metrics = self.metrics()
        rooms = f", {metrics['search/rooms']} rooms" if "search/rooms" in metrics else ""
        if isinstance(self._phase, Shortener):
            return f"shortening the route: {metrics['route/swept']:.0%}"
        return f"searching: {metrics['search/points']:,} points{rooms}"

    def state_dict(self) -> dict[str, Any]:
        return {
            "kit": tuple(self._scout.kit),
            "counts": [self._uncounted, self._searched],
            "random": self._random.bit_generator.state,
            "actions": self.actions.hex(),
            "found": dict(self._found),
            "phase": self._phase and self._phase.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._equip(scout.Kit._make(state["kit"]))
        self._uncounted, self._searched = state["counts"]
        self._random.bit_generator.state = state["random"]
        self._found = dict(state["found"])
        if state["actions"]:
            self._follow(bytes.fromhex(state["actions"]), shorten=state["phase"] is not None)
        else:
            self._phase = self._new_archive()
        if self._phase:
            self._phase.load_state_dict(state["phase"])

    def _equip(self, kit: scout.Kit) -> None:
        self._scout = scout.Scout(self._game, kit)
        self._vector_env.call("equip", [(kit,)] * self._vector_env.num_envs)

    def _new_archive(self) -> Archive:
        longest = self._game.config.max_episode_steps or math.inf
        return Archive(self._config, self._vector_env.num_actions, self._scout.start, longest)

    def _take_route(self, phase: Archive | Shortener) -> int:
        actions = phase.best()
        if len(actions) < 2:
            raise RunError(
                "the search found no way on from the start that loses neither points nor a life. Use train_rnd.py for "
                "such a game or, if it starts with a long pause, start again with more --trip-steps."
            )
        self._follow(actions, shorten=isinstance(phase, Archive) and self._config.shorten_steps > 0)
        points = self.steps[-1].features.points if self.steps else 0
        if len(self.steps) != len(actions) or points < phase.points:
            raise RunError("the route does not replay: this game's saved states leave something out. Try another.")
        if isinstance(phase, Archive):
            self._found = phase.metrics()
            if not points:
                note("the search found no points, so the route leads as far from the start as it got.")
        elif not phase.reached_end:
            note("--shorten-steps ran out, so the route is cut off or left as found. Give a new run more of them.")
        self._found |= {"route/points": points, "route/length": len(actions)}
        verb = "found" if isinstance(phase, Archive) else "shortened"
        say(f"Route       {verb}: {points:,} points in {len(actions):,} steps")
        return len(actions)

    def _follow(self, actions: bytes, shorten: bool) -> None:
        self.actions = actions
        tracker = rooms.Tracker(getattr(self._config, "env", ""), self._game.ale)
        self.steps = course.replay(self._scout, actions, after_step=lambda: tracker.note(died=False))
        self.trail = tracker.record()[1]
        self._phase = None
        if shorten and len(self.steps) == len(actions):
            self._phase = Shortener(self._config, self._vector_env.num_actions, actions, self.steps)
