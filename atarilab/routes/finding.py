"""From a game's start to a short route: the search, and then the shortening. Both can go on from a route."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from atarilab.environments import rooms
from atarilab.environments.games import Trail
from atarilab.environments.vector import VectorEnv
from atarilab.errors import RunError, note, say
from atarilab.routes import cell_features, course, paths, scout
from atarilab.routes.archive import Archive
from atarilab.routes.settings import RouteConfig
from atarilab.routes.shortening import Shortener

_TRAJECTORIES_EACH = 3  # for an environment in a round. Fewer leave workers waiting; more act on older news
_SHORTENING = 2  # the usual ratio of a route's lengths before and after
_HOPELESS_AFTER = 2000  # steps in which every trajectory ended at once


def _updated(metrics: Mapping[str, float], news: Mapping[str, float]) -> dict[str, float]:
    """New points without a level are on level 1, whatever the earlier ones were on."""
    levels = [name.replace("/points", "/level") for name in news if name.endswith("/points")]
    return {**metrics, **{name: 1 for name in levels if name in metrics}, **news}


class Finder:
    """Plans each round of trajectories, which the vector env plays. `game` is its own, and has just been reset."""

    def __init__(
        self,
        config: RouteConfig,
        game: Any,
        vector_env: VectorEnv,
        random: np.random.Generator,
        needs_player: bool = False,
    ) -> None:
        """With `needs_player`, the kit has the player's looks even where cells come from RAM."""
        self._config = config
        self._game = game
        self._found: dict[str, float] = {}
        self._vector_env = vector_env
        self._random = random
        kit, self._uncounted = scout.equip(game, config.cells == "ram", random, needs_player)
        self._equip(kit)
        self._phase: Archive | Shortener | None = self._new_archive()
        self._fruitless: Archive | None = None  # the next search goes on with it
        self._searched = 0
        self._to_beat = -1  # points
        self._draft = b""  # the route that is being shortened
        self.actions = b""
        """Those of the latest finished route."""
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
        """Whether the route is finished, until `search_again`."""
        return self._phase is None

    def search_again(self, frontier: int) -> None:
        """Looks for more points than the route has after `frontier` steps, from all the states on the way there.

        If the last search found none, this one goes on with its cells, and may spend one more life.
        """
        archive = self._fruitless or self._new_archive()
        archive.add_route(self.actions, self.steps[:frontier])
        allowed = max(archive.spare_lives, self.steps[frontier - 1].lives_lost)
        archive.spare_lives = min(allowed + bool(self._fruitless), self._config.spare_lives)
        self._phase = archive
        self._fruitless = None
        self._to_beat = archive.points
        self._searched = 0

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
            hopeless = self._searched > _HOPELESS_AFTER and phase.metrics()["search/cells"] == 1
            if self._searched >= self._config.search_steps or self._has_enough(phase.points) or hopeless:
                spent += self._end_search(phase)
        elif phase.done:
            spent += self._end_shortening(phase)
        return spent

    def metrics(self) -> dict[str, float]:
        """For the logs. The archive's last metrics stay in them."""
        return _updated(self._found, self._phase.metrics() if self._phase else {})

    def summary(self) -> str:
        """For the progress bar."""
        metrics = self.metrics()
        rooms = f", {metrics['search/rooms']} rooms" if "search/rooms" in metrics else ""
        if isinstance(self._phase, Shortener):
            return f"shortening the route: {metrics['route/swept']:.0%}"
        level = f" of level {metrics['search/level']}" if metrics.get("search/level", 1) > 1 else ""
        return f"searching: {metrics['search/points']:,} points{level}{rooms}"

    def state_dict(self) -> dict[str, Any]:
        """As in older checkpoints, "actions" is the draft, if any, until the route is finished."""
        return {
            "kit": tuple(self._scout.kit),
            "counts": [self._uncounted, self._searched],
            "random": self._random.bit_generator.state,
            "actions": (self._draft if self._phase else self.actions).hex(),
            "earlier_actions": self.actions.hex() if self._phase else "",
            "to_beat": self._to_beat,
            "found": dict(self._found),
            "phase": self._phase and self._phase.state_dict(),
            "fruitless": self._fruitless and self._fruitless.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._equip(scout.Kit._make(state["kit"]))
        self._uncounted, self._searched = state["counts"]
        self._random.bit_generator.state = state["random"]
        self._found = dict(state["found"])
        self._to_beat = state.get("to_beat", -1)
        actions = bytes.fromhex(state["actions"])
        self._follow(bytes.fromhex(state.get("earlier_actions", "")) if state["phase"] else actions)
        if state["phase"]:
            self._phase = self._shortener(actions) if actions else self._new_archive()
            self._phase.load_state_dict(state["phase"])
        if state.get("fruitless"):
            self._fruitless = self._new_archive()
            self._fruitless.load_state_dict(state["fruitless"])

    def _equip(self, kit: scout.Kit) -> None:
        self._scout = scout.Scout(self._game, kit)
        self._vector_env.call("equip", [(kit,)] * self._vector_env.num_envs)

    def _new_archive(self) -> Archive:
        longest = self._game.config.max_episode_steps or math.inf
        if self._config.cells == "ram" and self._config.shorten_steps:  # a level is longer than a game, as it is found
            longest *= _SHORTENING
        return Archive(self._config, self._vector_env.num_actions, self._scout.start, longest)

    def _has_enough(self, points: int) -> bool:
        """Where more searches may follow, a new level is enough: the policy has to learn the way there first."""
        level, in_level = divmod(points, cell_features.LEVEL)
        is_new_level = level > max(self._to_beat, 0) // cell_features.LEVEL
        has_points = 0 < self._config.enough_points <= in_level and points > self._to_beat
        return has_points or (is_new_level and self._config.practice_steps > 0)

    def _end_search(self, archive: Archive) -> int:
        """Returns the steps that it took."""
        self._found = _updated(self._found, archive.metrics())
        if archive.points <= self._to_beat:
            say(f"Route       kept: the search found no more than {cell_features.in_words(self._to_beat)}")
            self._fruitless = archive
            self._phase = None
            return 0
        actions = archive.best()
        if len(actions) < 2:
            raise RunError(
                "the search found no way on from the start that loses neither points nor a life. Use train_rnd.py for "
                "such a game or, if it starts with a long pause, start again with more --trip-steps."
            )
        if not archive.points:
            note("the search found no points, so the route leads as far from the start as it got.")
        if self._config.shorten_steps:
            self._phase = self._shortener(actions, archive.points)
        else:
            self._follow(actions, archive.points)
        return self._announce("found", actions, archive.points)

    def _end_shortening(self, shortener: Shortener) -> int:
        """Returns the steps that it took."""
        if not shortener.reached_end:
            note("--shorten-steps ran out, so the route is cut off or left as found. Give a new run more of them.")
        self._follow(shortener.best() if shortener.points > self._to_beat else self._draft, shortener.points)
        if 0 < self._game.config.max_episode_steps < len(self.actions):
            flag = "--max-episode-steps" if shortener.reached_end else "--shorten-steps"
            note(f"the route outlasts a game, so no game reaches its end. Give a new run more {flag}.")
        return self._announce("shortened", self.actions, self.steps[-1].features.points)

    def _announce(self, verb: str, actions: bytes, points: int) -> int:
        self._found = _updated(self._found, cell_features.as_metrics("route", points) | {"route/length": len(actions)})
        say(f"Route       {verb}: {cell_features.in_words(points)} in {len(actions):,} steps")
        return len(actions)

    def _shortener(self, actions: bytes, points: int = 0) -> Shortener:
        self._draft = actions
        steps, _ = self._replay(actions, points)
        kept = paths.shared_steps(actions, self.actions)
        return Shortener(self._config, self._vector_env.num_actions, actions, steps, kept)

    def _follow(self, actions: bytes, points: int = 0) -> None:
        self.steps, self.trail = self._replay(actions, points)
        self.actions = actions
        self._draft = b""
        self._phase = None

    def _replay(self, actions: bytes, points: int) -> tuple[list[course.Step], Trail | None]:
        tracker = rooms.Tracker(getattr(self._config, "env", ""), self._game.ale)
        steps = course.replay(self._scout, actions, after_step=lambda: tracker.note(died=False))
        if len(steps) != len(actions) or (steps and steps[-1].features.points < points):
            raise RunError("the route does not replay: this game's saved states leave something out. Try another.")
        return steps, tracker.record()[1]
