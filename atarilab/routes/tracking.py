"""Seeing how far along a route a whole game gets. The game and its player notice nothing of it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from atarilab.routes.cell_features import CellFeatures
from atarilab.routes.course import Course
from atarilab.routes.following import Follower
from atarilab.routes.scout import Kit, Scout


class Progress:
    """The furthest waypoint that one game has reached, over all its lives."""

    def __init__(self, course: Course) -> None:
        self.waypoint = 0
        self._course = course
        self._follower = Follower()
        self._points = 0

    def add(self, features: CellFeatures, died: bool) -> None:
        """Takes the state after a step."""
        if died:
            self._follower.lose_life(self._course)
            return
        if features.points > self._points:  # it may have taken a short cut to them
            self._follower.look_everywhere()
        self._points = features.points
        self._follower.move(self._course, features)
        self.waypoint = max(self.waypoint, self._follower.progress)


class TrackedGame:
    """An environment whose finished games have their `waypoint`."""

    def __init__(self, make_game: Callable[[], Any], kit: Kit, course: Course) -> None:
        self._game = make_game()
        self._scout = Scout(self._game, kit)
        self._course = course
        self.observation_space = self._game.observation_space
        self.action_space = self._game.action_space
        self.action_names = self._game.action_names
        self.close = self._game.close

    def reset(self, *, seed: int | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self._game.reset(seed=seed)
        self._progress = Progress(self._course)
        self._points = 0
        self._lives = info["lives"]
        return obs, info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._game.step(action)
        features = self._scout.see(self._points + max(int(reward), 0))
        self._points = features.points
        self._progress.add(features, died=info["lives"] < self._lives)
        self._lives = info["lives"]
        if "game" in info:
            info["game"] = info["game"]._replace(waypoint=self._progress.waypoint)
        return obs, reward, terminated, truncated, info
