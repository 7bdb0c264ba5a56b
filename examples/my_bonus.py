"""Curiosity: the error of a learned guess at the next observation. Use --bonus examples/my_bonus.py:Surprise."""

import math

import torch
from torch import Tensor, nn

from atarilab.exploration.bonus import Bonus, Setup, Transitions


class Surprise(Bonus):
    per = ("action",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        size = math.prod(setup.frame_shape)
        self.model = nn.Sequential(nn.Linear(size + setup.num_actions, 64), nn.ReLU(), nn.Linear(64, size))

    def loss(self, steps: Transitions) -> Tensor:
        now, then = (states.frames.flatten(1).float() for states in (steps.state, steps.next_state))
        action = nn.functional.one_hot(steps.actions, self.setup.num_actions)
        return (now + self.model(torch.cat([now, action], 1)) - then).square().mean(1)

    def reward(self, steps: Transitions) -> Tensor:
        return self.loss(steps)
