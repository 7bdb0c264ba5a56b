"""Players: trained networks behind one interface, for watching and for scoring."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from atarilab.exploration import selection
from atarilab.exploration.rnd import Rnd
from atarilab.learning import transfer


class Decision(NamedTuple):
    """B actions, and what the agent thought."""

    actions: np.ndarray
    """[B]"""
    title: str
    """What `preferences` are."""
    preferences: np.ndarray
    """[B, A]"""
    traces: dict[str, np.ndarray]
    """Figures [B] to plot over time, by name."""
    are_probabilities: bool = True
    outcomes: tuple[np.ndarray, np.ndarray] | None = None
    """The chosen action's return distribution, if the agent has one: returns [B, N] and their weights [B, N]."""


class Player(Protocol):
    """Acts in B environments. It draws from the generator it is given, and so never disturbs training."""

    def act(self, obs: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> Decision:
        """obs [B, ...]; starts [B] says which observations open an episode."""
        ...


class PolicyPlayer:
    """Samples from an actor-critic, as in training."""

    def __init__(self, policy: nn.Module, device: torch.device, rnd: Rnd | None = None) -> None:
        self._policy, self._device, self._rnd = policy, device, rnd
        self._state = torch.empty(0)

    @torch.no_grad()
    def act(self, obs: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> Decision:
        if len(self._state) != len(obs):
            self._state = torch.zeros((len(obs), getattr(self._policy, "state_size", 0)), device=self._device)
        seen = transfer.upload(obs, self._device)
        output = self._policy(seen[None], self._state, transfer.upload(starts, self._device)[None])
        self._state = output.state
        probs, values = output.log_probs[0].exp().cpu(), output.values[0].cpu().numpy()
        actions = selection.sample(probs, torch.from_numpy(random.random(len(obs))))
        traces = dict(zip(("value of game reward", "value of bonus"), values.T, strict=False))
        if self._rnd is not None:
            traces["raw bonus"] = self._rnd.error(self._rnd.whitener.newest(seen)).cpu().numpy()
        return Decision(actions.numpy(), "action probabilities", probs.numpy(), traces)


class QPlayer:
    """Acts greedily on a Q-network in eval mode, but for a chance `epsilon`."""

    def __init__(self, network: Any, device: torch.device, epsilon: float) -> None:
        self._network, self._device, self._epsilon = network, device, epsilon

    @torch.no_grad()
    def act(self, obs: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> Decision:
        estimate = self._network(transfer.upload(obs, self._device))
        q = estimate.q.cpu().numpy()
        actions = selection.epsilon_greedy(lambda: q.argmax(1), q.shape, self._epsilon, random)
        outcomes = self._network.head.outcomes(estimate, transfer.upload(actions, self._device))
        shown = outcomes and (outcomes[0].cpu().numpy(), outcomes[1].cpu().numpy())
        return Decision(actions, "Q-values", q, {"highest Q-value": q.max(1)}, are_probabilities=False, outcomes=shown)
