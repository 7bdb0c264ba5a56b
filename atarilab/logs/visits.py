"""Where a run's finished games have been: visits, deaths, and each room's picture and first visit."""

import collections
import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch

from atarilab.environments import rooms
from atarilab.environments.games import Game
from atarilab.errors import note
from atarilab.storage import files

_FILE = "atlas.pt"


class VisitMap:
    """A place is a `rooms.place` in Montezuma's Revenge, and an environment's own `state_id` elsewhere."""

    def __init__(self) -> None:
        self.visits: collections.Counter[int] = collections.Counter()
        self.deaths: collections.Counter[int] = collections.Counter()
        self.actions: collections.Counter[tuple[int, int]] = collections.Counter()
        """By (place, action)."""
        self.first_visits: dict[int, int] = {}
        """The run's step, by room."""
        self.pictures: dict[int, bytes] = {}
        """A PNG, by room."""

    def add(self, step: int, game: Game, num_envs: int) -> None:
        """Counts a game that ended at `step`, and was one of `num_envs` played side by side."""
        steps_ago = dict.fromkeys(game.rooms, 0)  # all that is known without a trail
        trail = game.trail
        if trail:
            self.visits.update(trail.places)
            self.deaths.update(trail.deaths)
            self.actions.update(zip(trail.places, trail.actions, strict=False))
            self.pictures = dict(trail.pictures) | self.pictures
            for ago, place in enumerate(reversed(trail.places) if game.rooms else ()):
                steps_ago[rooms.unpack(place)[0]] = ago * num_envs
        for room, ago in steps_ago.items():
            self.first_visits[room] = min(max(step - ago, 0), self.first_visits.get(room, step))

    def metrics(self) -> dict[str, float]:
        """Empty where the environment names no places."""
        counts = {"visits/states": len(self.visits), "visits/state_actions": len(self.actions)}
        return {name: count for name, count in counts.items() if count}

    def write(self, run_dir: Path) -> None:
        """For the report, which then need not wait for a checkpoint."""
        buffer = io.BytesIO()
        torch.save(self.state_dict(), buffer)
        with files.replacing(run_dir / _FILE) as file:
            file.write(buffer.getbuffer())

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        """What `write` left, or an empty one."""
        visit_map = cls()
        if (run_dir / _FILE).is_file():
            try:
                visit_map.load_state_dict(torch.load(run_dir / _FILE, weights_only=True))
            except (OSError, EOFError, pickle.PickleError, RuntimeError, ValueError, KeyError, TypeError):
                note(f"{run_dir / _FILE} is damaged, so there is no map. The run's next checkpoint renews it.")
                return cls()
        return visit_map

    def state_dict(self) -> dict[str, Any]:
        def table(rows: Any, width: int) -> torch.Tensor:
            return torch.tensor(list(rows), dtype=torch.long).view(-1, width)

        return {
            "visits": table(self.visits.items(), 2),
            "deaths": table(self.deaths.items(), 2),
            "actions": table(((place, action, count) for (place, action), count in self.actions.items()), 3),
            "first_visits": dict(self.first_visits),
            "pictures": dict(self.pictures),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.visits = collections.Counter(dict(state["visits"].tolist()))
        self.deaths = collections.Counter(dict(state["deaths"].tolist()))
        self.actions = collections.Counter({(place, action): n for place, action, n in state["actions"].tolist()})
        self.first_visits = dict(state["first_visits"])
        self.pictures = dict(state["pictures"])
