"""Seeing how far along a route a whole game gets. The game and its player notice nothing of it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from atarilab.routes.cell_features import Bearing, CellFeatures
from atarilab.routes.course import Course
from atarilab.routes.practice import LEAP
from atarilab.routes.scout import Kit, Scout


class Progress:
    """The furthest waypoint that one game has reached, over all its lives."""

    def __init__(self, course: Course) -> None:
        self.waypoint = 0
        self._course = course
        self._bearing = Bearing()
        self._last: CellFeatures | None = None
        self._awaits_new_life = False

    def add(self, features: CellFeatures, died: bool) -> None:
        """Takes the state after a step."""
        last = self._last or features
        self._last = features
        self._awaits_new_life = self._awaits_new_life or died
        if self._awaits_new_life and abs(features.x - last.x) + abs(features.y - last.y) > LEAP:
            self._bearing = Bearing(self._bearing.column)  # it was put there, and crossed no edge
        self._bearing = self._bearing.after(features)
        features = features._replace(column=self._bearing.column)
        reached = self._course.advance(self.waypoint, features)
        if features.points > last.points:  # it may have taken a short cut to them
            reached = self._course.locate(features, range(reached, self._course.end + 1)) or reached
        if reached > self.waypoint and not died:
            self.waypoint = reached
            self._awaits_new_life = False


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
        self._points += max(int(reward), 0)
        self._progress.add(self._scout.see(self._points), died=info["lives"] < self._lives)
        self._lives = info["lives"]
        if "game" in info:
            info["game"] = info["game"]._replace(waypoint=self._progress.waypoint)
        return obs, reward, terminated, truncated, info
