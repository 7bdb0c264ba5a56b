"""The running scores of a run."""

import collections
import statistics
from collections.abc import Mapping
from typing import Any

from atarilab.environments.games import Game

SCORE_WINDOW = 100


class Scoreboard:
    """Scores and rooms of the finished games."""

    def __init__(self) -> None:
        self.recent: collections.deque[tuple[float, int, int]] = collections.deque(maxlen=SCORE_WINDOW)
        self.games = 0
        self.top_score = -float("inf")
        self.rooms: set[int] = set()

    def add(self, game: Game) -> None:
        """Counts one finished game."""
        self.recent.append((game.score, game.length, len(game.rooms)))
        self.games += 1
        self.top_score = max(self.top_score, game.score)
        self.rooms.update(game.rooms)

    def metrics(self) -> dict[str, float]:
        """Means are over the last 100 games. Empty until a game has finished."""
        if not self.recent:
            return {}
        metrics = {
            "score/mean": statistics.fmean(score for score, _, _ in self.recent),
            "score/max": self.top_score,
            "score/length": statistics.fmean(length for _, length, _ in self.recent),
            "score/games": self.games,
        }
        if self.rooms:
            metrics["rooms/mean"] = statistics.fmean(rooms for _, _, rooms in self.recent)
            metrics["rooms/total"] = len(self.rooms)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self.recent), "games": self.games, "top": self.top_score, "rooms": sorted(self.rooms)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.recent = collections.deque(state["recent"], maxlen=SCORE_WINDOW)
        self.games = state["games"]
        self.top_score = state["top"]
        self.rooms = set(state["rooms"])
