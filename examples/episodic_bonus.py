"""Pays for distance from the episode's recent observations. Use --bonus examples/episodic_bonus.py:Distance."""

import dataclasses
import math

import torch
from torch import Tensor

from atarilab.exploration.bonus import Bonus, Setup, Transitions


class Distance(Bonus):
    @dataclasses.dataclass
    class Settings:
        rate: float = 0.1
        """How fast the episode's running mean follows the observations."""

    mean: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.register_buffer("mean", torch.zeros(setup.num_envs, math.prod(setup.obs_shape)))

    def episodic(self, steps: Transitions) -> Tensor:
        obs = steps.state.obs.flatten(1).float()
        next_obs = steps.next_state.obs.flatten(1).float()
        self.mean = torch.where(steps.starts[:, None], obs, self.mean.lerp(obs, self.settings.rate))
        return (next_obs - self.mean).norm(dim=1)
