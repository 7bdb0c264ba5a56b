"""Applying a bonus to a game that is being watched."""

import numpy as np
import torch
from torch import Tensor

from atarilab.exploration.bonus import Bonus, States, Transitions, checked
from atarilab.learning import transfer


class WatchedBonus:
    """Gives the raw bonus of each step of one game. The bonus learns nothing.

    An episodic bonus has a memory for each environment of its training, so it is shown the game in all of them.
    """

    def __init__(self, bonus: Bonus, device: torch.device) -> None:
        self._bonus = bonus
        self._device = device
        self._copies = bonus.setup.num_envs if bonus.defines("episodic") else 1
        self._last: tuple[States, Tensor, bool] | None = None

    @torch.no_grad()
    def reward(self, obs: np.ndarray, starts: bool, actions: np.ndarray) -> np.ndarray:
        """[B] For the step that led to `obs`, in which `actions` are about to be taken.

        No step leads to an episode's first observation. It stands for both ends of one, or if episodic, earns 0.
        """
        here = self._states(self._upload(obs), starts)
        before = self._last
        self._last = (here, self._upload(actions), starts)
        is_first = before is None or starts
        state, taken, opens = self._last if before is None or starts else before
        count = len(taken)
        never = torch.zeros(count, dtype=torch.bool, device=self._device)
        steps = Transitions(
            state=state,
            actions=taken,
            next_state=here,
            starts=torch.full_like(never, opens),
            terminated=never,
            truncated=never,
            precomputed=None,
        )
        if self._bonus.defines("episodic"):
            if is_first:
                return np.zeros(len(obs), np.float32)
            self._bonus.visit(steps)
            steps.episodic = checked(self._bonus.episodic(steps), count, self._device)
        return checked(self._bonus.reward(steps), count).numpy()[: len(obs)]

    def _upload(self, rows: np.ndarray) -> Tensor:
        return transfer.upload(np.concatenate([rows] * self._copies), self._device)

    def _states(self, obs: Tensor, starts: bool) -> States:
        frames = obs[:, -self._bonus.setup.frame_shape[0] :]
        keys = self._bonus.key(States(frames=frames, obs=obs, envs=list(range(len(obs))), starts=starts))
        return States(frames=frames, obs=obs, keys=checked(keys, len(obs), dtype=torch.long))
