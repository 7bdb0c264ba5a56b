"""Players: trained networks behind one interface, for watching and for scoring."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from atarilab.exploration import selection
from atarilab.exploration.bonus import Bonus
from atarilab.exploration.watching import WatchedBonus
from atarilab.learning import distributions, transfer


class Decision(NamedTuple):
    """B actions, and what the agent thought."""

    actions: np.ndarray
    """[B], or [B, D] if they are continuous or MultiDiscrete."""
    title: str
    """What `preferences` are."""
    preferences: np.ndarray
    """[B, A]"""
    traces: dict[str, np.ndarray]
    """Metrics [B] to plot over time, by name."""
    are_probabilities: bool = True
    outcomes: tuple[np.ndarray, np.ndarray] | None = None
    """The chosen action's return distribution, if the agent has one: returns [B, N] and their weights [B, N]."""
    action_sizes: tuple[int, ...] = ()
    """Of MultiDiscrete actions: how many of the `preferences` belong to each entry."""

    def most_preferred(self) -> np.ndarray:
        """The actions that leave nothing to chance: the likeliest, those of the highest value, or the means."""
        if self.action_sizes:
            entries = np.split(self.preferences, self._first_columns()[1:], axis=1)
            return np.stack([entry.argmax(1) for entry in entries], 1)
        return self.preferences if self.actions.dtype.kind == "f" else self.preferences.argmax(1)

    def chosen_columns(self) -> np.ndarray:
        """[B, ...] The columns of `preferences` that `actions` stand for. Continuous actions have none."""
        if self.action_sizes:
            return self._first_columns() + self.actions
        return self.actions[:, None] if self.actions.ndim == 1 else np.empty((len(self.actions), 0), int)

    def _first_columns(self) -> np.ndarray:
        return np.cumsum([0, *self.action_sizes[:-1]])


class Player(Protocol):
    """Acts in B environments. It draws from the generator it is given, and so never disturbs training."""

    def act(self, obs: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> Decision:
        """obs [B, ...]; starts [B] says which observations open an episode."""
        ...


class PolicyPlayer:
    """Samples from an actor-critic, as in training."""

    def __init__(self, policy: nn.Module, device: torch.device) -> None:
        self._policy = policy
        self._device = device
        self._state = torch.empty(0)

    def _memory(self, batch_size: int) -> Tensor:
        """That of the last `act`, or an empty one for a batch of another size."""
        if len(self._state) == batch_size:
            return self._state
        return torch.zeros((batch_size, getattr(self._policy, "state_size", 0)), device=self._device)

    def values(self, obs: Tensor, starts: Tensor) -> Tensor:
        """[B, K] The critic's, which gradients flow through. The memory is read, and left as it is."""
        _, values, _ = self._policy(obs[None], self._memory(len(obs)), starts[None])
        return values[0]

    @torch.no_grad()
    def act(self, obs: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> Decision:
        seen = transfer.upload(obs, self._device)[None]
        opening = transfer.upload(starts, self._device)[None]
        distribution, values, self._state = self._policy(seen, self._memory(len(obs)), opening)
        traces = dict(zip(("value of game reward", "value of bonus"), values[0].cpu().numpy().T, strict=False))

        def sample(*action_shape: int) -> np.ndarray:
            uniform = random.random((1, len(obs), *action_shape))
            return distribution.sample(transfer.upload(uniform, self._device))[0].cpu().numpy()

        if isinstance(distribution, distributions.Gaussian):
            means = distribution.mean[0].cpu().numpy()
            return Decision(sample(means.shape[1]), "mean action", means, traces, are_probabilities=False)
        probs = distribution.log_probs[0].exp().cpu().numpy()
        if isinstance(distribution, distributions.MultiCategorical):
            sizes = tuple(entry.log_probs.shape[-1] for entry in distribution.entries)
            return Decision(sample(len(sizes)), "action probabilities", probs, traces, action_sizes=sizes)
        return Decision(sample(), "action probabilities", probs, traces)


class GreedyPlayer:
    """Acts greedily on any network from obs [B, ...] to Q-values [B, A], but for a chance `epsilon`."""

    def __init__(self, network: nn.Module, device: torch.device, epsilon: float = 0.0) -> None:
        self._network = network
        self._device = device
        self._epsilon = epsilon

    def values(self, obs: Tensor, starts: Tensor) -> Tensor:
        """[B, A] Q-values, which gradients flow through."""
        return self._network(obs)

    @torch.no_grad()
    def act(self, obs: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> Decision:
        q = self._network(transfer.upload(obs, self._device)).cpu().numpy()
        actions = selection.epsilon_greedy(lambda: q.argmax(1), q.shape, self._epsilon, random)
        return Decision(actions, "Q-values", q, {"highest Q-value": q.max(1)}, are_probabilities=False)


class QPlayer:
    """Acts greedily on a Q-network in eval mode, but for a chance `epsilon`. Bootstrapped heads vote."""

    def __init__(
        self,
        network: Any,
        device: torch.device,
        epsilon: float,
        optimism: Callable[[Tensor], Tensor] | None = None,
        bonus: Bonus | None = None,
    ) -> None:
        self.network = network
        self.bonus = bonus
        """What it was trained with, for the maps of the maze."""
        self._device = device
        self._epsilon = epsilon
        self._optimism = optimism

    def values(self, obs: Tensor, starts: Tensor) -> Tensor:
        """[B, A] Q-values, which gradients flow through: the mean of any bootstrapped heads, with no optimism."""
        return self.network.by_member(self.network(obs).q).mean(0)

    @torch.no_grad()
    def act(self, obs: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> Decision:
        network = self.network
        seen = transfer.upload(obs, self._device)
        estimate = network(seen)
        each = network.by_member(estimate.q).cpu().numpy()
        if self._optimism:
            each = each + self._optimism(seen).cpu().numpy()
        q = each.mean(0)
        actions = selection.epsilon_greedy(lambda: selection.vote(each, random), q.shape, self._epsilon, random)
        outcomes = network.head.outcomes(estimate, transfer.upload(np.tile(actions, network.members), self._device))
        shown: Any = outcomes and tuple(network.by_member(x).transpose(0, 1).flatten(1).cpu().numpy() for x in outcomes)
        title = "Q-values with optimism" if self._optimism else "Q-values"
        return Decision(actions, title, q, {"highest Q-value": q.max(1)}, are_probabilities=False, outcomes=shown)


class ShowingBonus:
    """Adds to the traces of a player of one game the raw bonus of the step that led to each observation."""

    def __init__(self, player: Player, bonus: Bonus, device: torch.device) -> None:
        self._player = player
        self._bonus = WatchedBonus(bonus, device)

    def act(self, obs: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> Decision:
        decision = self._player.act(obs, starts, random)
        reward = self._bonus.reward(obs, bool(starts.all()), decision.actions)
        return decision._replace(traces=decision.traces | {"raw bonus": reward})
