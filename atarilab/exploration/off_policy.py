"""Applying a bonus to a replay. Rewards and optimism are recomputed whenever a step is drawn, so none goes stale.

Only what `Bonus.key` and `Bonus.episodic` gave is stored with a step.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atarilab.environments.vector import Steps
from atarilab.exploration import optimism
from atarilab.exploration.bonus import Bonus, States, Transitions, checked
from atarilab.exploration.settings import ReplayBonusConfig
from atarilab.learning import normalisers, optimisers, transfer
from atarilab.learning.means import Means
from atarilab.learning.replay import Batch, Replay


class ReplayBonus:
    """Tells `bonus` of new steps, trains and normalises it, and adds it to batches."""

    def __init__(
        self, bonus: Bonus, replay: Replay, config: ReplayBonusConfig, clip: bool, device: torch.device
    ) -> None:
        self.bonus = bonus
        self._replay = replay
        self._config = config
        self._clip = clip
        self._device = device
        self._normalise = not bonus.has_scale if config.normalise_bonus == "auto" else config.normalise_bonus == "on"
        self._moments = normalisers.RunningMoments().to(device)
        self._means = Means()
        weights = bonus.trained_parameters()
        self._optimiser = optimisers.TorchRMSprop(weights, config.bonus_lr) if weights else None
        self._fresh: list[int] = []

    @torch.no_grad()
    def keys(self, obs: np.ndarray, envs: np.ndarray, starts: bool) -> np.ndarray:
        """The keys of the observations `obs[envs]`."""
        frames = obs[envs, -self.bonus.setup.frame_shape[0] :]
        states = States(
            frames=lambda: self._upload(frames), obs=lambda: self._upload(obs[envs]), envs=envs.tolist(), starts=starts
        )
        return checked(self.bonus.key(states), len(envs), dtype=torch.long).numpy()

    def step_keys(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """The keys of `steps.obs`, and those of the observations that the steps truly led to."""
        ended = np.flatnonzero(steps.terminated | steps.truncated)
        led_to = steps.obs.copy()
        led_to[ended] = steps.final_obs[ended]
        final_keys = self.keys(led_to, np.arange(len(led_to)), False)
        keys = final_keys.copy()
        if len(ended):
            keys[ended] = self.keys(steps.obs, ended, True)
        return keys, final_keys

    def visit(self, slots: np.ndarray) -> None:
        """Notes the steps just stored, one of each environment."""
        with torch.no_grad():
            steps = self._transitions(slots, are_new=True)
            self.bonus.visit(steps)
            if self.bonus.defines("episodic"):
                self._replay.set_episodic(slots, checked(self.bonus.episodic(steps), len(slots)).numpy())
        self._fresh += slots.tolist()
        size = self._config.bonus_batch
        while len(self._fresh) >= size:
            self._learn(np.array(self._fresh[:size]))
            del self._fresh[:size]

    def for_acting(self) -> Tensor:
        """[B, A] What to add to the Q-values of the current observations."""
        return optimism.for_acting(self._config, self.bonus, self._states(self._replay.newest())).to(self._device)

    @torch.no_grad()
    def add_to(self, batch: Batch, slots: np.ndarray) -> Batch:
        """The batch drawn at `slots`, with today's bonus in each of its n rewards and today's optimism."""
        config = self._config
        window = self._replay.window(slots)
        if config.bonus_scale:
            paid = self._scaled(self._raw(window.slots.reshape(-1))).view(window.slots.shape)
            batch = batch._replace(returns=batch.returns + (paid * self._upload(window.powers).float()).sum(1))
        if config.optimism_bootstrap:
            states = self._states(window.next_slots)
            added = optimism.from_counts(self.bonus, states, config.optimism_bootstrap, config.optimism_decay)
            batch = batch._replace(optimism=transfer.upload(added, self._device))
        return batch

    def pop_metrics(self) -> dict[str, float]:
        """Means over the new steps since the last call."""
        return self._means.take() | {f"bonus/{name}": value for name, value in self.bonus.metrics().items()}

    def state_dict(self) -> dict[str, Any]:
        optimiser = self._optimiser and self._optimiser.state_dict()
        statistics = {"moments": self._moments.state_dict(), "means": self._means.state_dict()}
        return {"fresh": list(self._fresh), "optimiser": optimiser, **statistics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._fresh = list(state["fresh"])
        self._moments.load_state_dict(state["moments"])
        self._means.load_state_dict(state["means"])
        if self._optimiser:
            self._optimiser.load_state_dict(state["optimiser"])

    def _learn(self, slots: np.ndarray) -> None:
        steps = self._transitions(slots)
        with torch.no_grad():
            if self.bonus.obs_normaliser is not None:
                self.bonus.obs_normaliser.observe(steps.next_state.frames)
            raw = self._raw(slots)
            self._moments.update(raw)
            metrics: dict[str, Any] = {"bonus/raw": raw.mean(), "bonus/normalised": self._scaled(raw).mean()}
            metrics["bonus/game_reward"] = float(np.abs(self._replay.rewards(slots)).mean())
        if self._optimiser:
            self._optimiser.zero_grad()
            loss = checked(self.bonus.loss(steps), len(slots), self._device).mean()
            loss.backward()
            self._optimiser.step()
            metrics["loss/predictor"] = loss.detach()
        self._means.add(metrics)

    def _raw(self, slots: np.ndarray) -> Tensor:
        return checked(self.bonus.reward(self._transitions(slots)), len(slots), self._device)

    def _scaled(self, raw: Tensor) -> Tensor:
        if self._normalise:
            raw = raw * (self._moments.var + self._moments.mean**2).rsqrt().float()
        scaled = self._config.bonus_scale * raw
        return scaled.clamp(-1, 1) if self._clip else scaled

    def _upload(self, data: np.ndarray | Tensor) -> Tensor:
        return transfer.upload(data, self._device)

    def _states(self, slots: np.ndarray) -> States:
        replay = self._replay
        return States(
            frames=lambda: self._upload(replay.frames(slots)),
            obs=lambda: self._upload(replay.obs(slots)),
            keys=lambda: torch.from_numpy(replay.keys(slots)),
        )

    def _transitions(self, slots: np.ndarray, are_new: bool = False) -> Transitions:
        replay = self._replay
        has_episodic = self.bonus.defines("episodic") and not are_new
        stored = {"episodic": lambda: self._upload(replay.episodic(slots))} if has_episodic else {}
        return Transitions(
            state=self._states(slots),
            next_state=lambda: self._states(replay.following(slots)),
            actions=lambda: self._upload(replay.actions(slots)),
            starts=lambda: self._upload(replay.starts(slots)),
            terminated=lambda: self._upload(replay.endings(slots)[0]),
            truncated=lambda: self._upload(replay.endings(slots)[1]),
            precomputed=None,
            **stored,
        )
