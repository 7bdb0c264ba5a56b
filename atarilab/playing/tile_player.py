"""How a policy that reads tiles plays."""

import collections
import dataclasses

import numpy as np
import torch
from torch import nn

from atarilab.playing import players
from atarilab.routes import paths, tiles
from atarilab.routes.cell_features import moved
from atarilab.routes.course import LEAP
from atarilab.routes.tile_encoder import TileEncoder

_SHARPNESS = 2.0
_LINGERING = 100  # steps of a game at one place, which is longer than a timed obstacle makes it wait
_SOFTENING = 0.02


@dataclasses.dataclass
class _Memory:
    """Of one game."""

    steps_at: collections.Counter[float] = dataclasses.field(default_factory=collections.Counter)
    arrivals: set[float] = dataclasses.field(default_factory=set)
    """The places at which the player has appeared out of nowhere."""
    position: tuple[int, int] | None = None
    pause_left: int = 0

    def add(self, place: float, position: tiles.Position, random: np.random.Generator) -> None:
        """Takes what a step has shown."""
        self.steps_at[place] += 1
        self.pause_left = max(self.pause_left - 1, 0)
        before = self.position
        self.position = position or before
        if position and before and moved(before, position) > LEAP:
            if place in self.arrivals:
                self.pause_left = int(random.integers(paths.LONGEST_PAUSE))
            self.arrivals.add(place)


class TilePlayer(players.PolicyPlayer):
    """Doubles the logits, and flattens them where a game lingers (after Ecoffet et al., 2021).

    logits * 2 / (1 + (0.02 * max(0, n - 100))^2), where n is the steps that this game has spent at this place

    Put back at a place where it has appeared before, it first waits for a random time. A life that is lost to a timed
    obstacle ends at one phase of it, so the next life would meet the same phase and end in the same way.
    """

    def __init__(self, policy: nn.Module, encoder: TileEncoder, device: torch.device) -> None:
        super().__init__(policy, device)
        self._encoder = encoder
        self._games: dict[int, _Memory] = collections.defaultdict(_Memory)

    def act(self, obs: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> players.Decision:
        landmarks = self._encoder.landmarks
        readings = self._encoder.read(obs)
        decision = super().act(readings, starts, random)
        weights = decision.preferences.astype(float).clip(1e-30)
        for game, place in enumerate(readings[:, tiles.PLACE].tolist()):
            if starts[game]:
                self._games[game] = _Memory()
            memory = self._games[game]
            memory.add(place, landmarks.avatar.find(obs[game, -1]) if landmarks else None, random)
            lingered = max(memory.steps_at[place] - _LINGERING, 0)
            weights[game] **= _SHARPNESS / (1 + (_SOFTENING * lingered) ** 2)
            if memory.pause_left:
                weights[game] = np.arange(weights.shape[1]) == paths.NOOP
        probs = weights / weights.sum(1, keepdims=True)
        return decision._replace(actions=random.multinomial(1, probs).argmax(1), preferences=probs)
