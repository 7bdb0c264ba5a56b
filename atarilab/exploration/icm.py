"""ICM, and the features that it learns by inverse dynamics."""

import dataclasses
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atarilab.config.settings import Range
from atarilab.errors import UsageError
from atarilab.exploration.bonus import Bonus, Setup, States, Transitions
from atarilab.learning.normalisers import ObsNormaliser


class InverseDynamics(Bonus):
    """A base for bonuses whose features phi hold what the agent's actions change (Pathak et al., 2017).

    loss = -log softmax(inverse_model(phi(s), phi(s')))_a, where s and s' are whole stacks of frames
    """

    @dataclasses.dataclass(frozen=True)
    class Settings:
        features: Annotated[int, Range(1, 4096)] = 128
        """The size of the features that are learned by predicting the action."""
        hidden: Annotated[int, Range(1, 2**16)] = 256
        """Hidden units of each model that reads those features."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if not setup.num_actions:
            raise UsageError(f"--bonus {setup.config.bonus} predicts actions, and needs Discrete ones. Use rnd.")
        self.encoder = setup.encoder(stacked=True)
        self.projection = nn.Linear(self.encoder.num_features, self.settings.features)
        self.inverse_model = self.mlp(2 * self.settings.features, setup.num_actions)
        if setup.config.whiten_bonus:
            self.obs_normaliser = ObsNormaliser(setup.frame_shape, setup.config.whiten_clip)

    def mlp(self, inputs: int, outputs: int) -> nn.Sequential:
        """A new network with one hidden layer."""
        hidden = self.settings.hidden
        return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

    def features(self, states: States) -> Tensor:
        """[B, F] phi."""
        return self.projection(self.encoder(states.obs, self.obs_normaliser))

    def inverse_loss(self, features: Tensor, next_features: Tensor, actions: Tensor) -> Tensor:
        """[B] From features [B, F] and actions [B]."""
        logits = self.inverse_model(torch.cat([features, next_features], 1))
        return F.cross_entropy(logits, actions, reduction="none")

    def loss(self, steps: Transitions) -> Tensor:
        return self.inverse_loss(self.features(steps.state), self.features(steps.next_state), steps.actions)


class ICM(InverseDynamics):
    """The intrinsic curiosity module (Pathak et al., 2017): a forward model's error in those features.

    bonus = mean_f (forward_model(phi(s), a)_f - phi(s')_f)^2
    loss = inverse loss + bonus

    The second term does not train phi, which could lower it by shrinking. So the two share no weight, and the paper's
    beta between them is left out, as is its eta, which the trainer's normaliser would cancel.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.forward_model = self.mlp(self.settings.features + setup.num_actions, self.settings.features)

    def reward(self, steps: Transitions) -> Tensor:
        return self._forward_error(self.features(steps.state), self.features(steps.next_state), steps.actions)

    def loss(self, steps: Transitions) -> Tensor:
        features = self.features(steps.state)
        next_features = self.features(steps.next_state)
        inverse_loss = self.inverse_loss(features, next_features, steps.actions)
        return inverse_loss + self._forward_error(features.detach(), next_features.detach(), steps.actions)

    def _forward_error(self, features: Tensor, next_features: Tensor, actions: Tensor) -> Tensor:
        one_hot = F.one_hot(actions, self.setup.num_actions)
        predicted = self.forward_model(torch.cat([features, one_hot], 1))
        return (predicted - next_features).square().mean(1)
