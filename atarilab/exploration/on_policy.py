"""Applying a bonus to a rollout: its rewards, and the losses that train it."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from atarilab.errors import UsageError
from atarilab.exploration.bonus import Bonus, States, Transitions, checked
from atarilab.learning import minibatches, transfer
from atarilab.learning.ranks import Ranks
from atarilab.learning.rollout import Rollout

_PAD_TO = 32  # batch sizes are rounded up to this, because convolution libraries tune and cache per shape
_PAD_TO_ON_GPU = 256  # tuning for one more shape takes cuDNN most of a second


class RolloutBonus:
    """For each rollout call `rewards`, then `prepare`, then `losses` for each minibatch."""

    def __init__(self, bonus: Bonus, rollout: Rollout, share: float, ranks: Ranks | None = None) -> None:
        ranks = ranks or rollout.ranks
        if ranks.world_size > 1 and any(map(bonus.defines, ("key", "visit", "episodic"))):
            name = bonus.setup.config.bonus
            raise UsageError(
                f"--bonus {name} keeps a memory that ranks cannot share. Run it in one process, or use rnd."
            )
        self._ranks = ranks
        assert rollout.next_frames is not None
        self.bonus = bonus
        self._rollout = rollout
        self._next_frames = rollout.next_frames
        self._share = share
        self._length, self._num_envs = rollout.rewards.shape
        self._device = rollout.rewards.device
        self._keys = torch.zeros(2, self._length, self._num_envs, dtype=torch.long)  # of each state, and of its next
        self._current: Tensor | None = None  # the keys of the observations that the next rollout starts from
        self._precomputed: Tensor | None = None
        self._episodic: Tensor | None = None  # by flat index, once the whole rollout has been visited
        order = torch.arange(self._length * self._num_envs).view(self._length, self._num_envs)
        self._by_time = order
        self._by_env = order.T.flatten().split(minibatches.chunk_size(self._device))

    @torch.no_grad()
    def rewards(self) -> Tensor:
        """[T, B] The raw bonus, read once the whole rollout has been visited."""
        if self.bonus.defines("key"):
            self._compute_keys()
        if self.bonus.defines("visit") or self.bonus.defines("episodic"):
            self._visit()
        rewards = [checked(self.bonus.reward(self._take(chunk)), len(chunk), self._device) for chunk in self._by_env]
        return torch.cat(rewards).view(self._num_envs, self._length).T

    def metrics(self, raw: Tensor, normalised: Tensor) -> dict[str, Tensor | float]:
        """The size of the bonus [T, B] before and after its normaliser, and the bonus's own metrics."""
        metrics: dict[str, Tensor | float] = {f"bonus/{name}": value for name, value in self.bonus.metrics().items()}
        for name, share in (("raw", raw), ("normalised", normalised)):
            whole = self._ranks.all_gather(share, 1)
            metrics[f"bonus/{name}"] = whole.mean()
            metrics[f"bonus/{name}_max"] = whole.max()
        return metrics

    @torch.no_grad()
    def prepare(self) -> None:
        """Computes what all epochs share."""
        if self.bonus.defines("precompute"):
            pieces: list[Any] = [self.bonus.precompute(self._take(chunk)) for chunk in self._by_env]
            self._precomputed = torch.cat(pieces).unflatten(0, (self._num_envs, -1)).transpose(0, 1).flatten(0, 1)

    def losses(self, minibatch: Tensor) -> Iterator[Tensor]:
        """Keeps each sample of `minibatch` (flat indices [L, M] into the batch of all ranks, on the host)
        with chance `share`.

        Yields, chunk by chunk, terms that add up to the mean loss of the kept samples. Only those are computed.
        """
        if not self.bonus.defines("loss"):
            return
        indices = minibatch.T.flatten()
        chosen = indices[torch.rand(len(indices)) < self._share]
        kept = self._ranks.shard_indices(chosen[None])[0]
        if len(kept) == 0:
            return
        pad_to = _PAD_TO_ON_GPU if self._device.type == "cuda" else _PAD_TO
        padding = -len(kept) % pad_to
        weights = torch.cat([torch.full((len(kept),), 1 / len(chosen)), torch.zeros(padding)])
        kept = torch.cat([kept, kept[-1:].expand(padding)])
        size = minibatches.chunk_size(self._device) + pad_to  # a draw just above the expected size stays in one chunk
        for chunk, weight in zip(kept.split(size), transfer.upload(weights, self._device).split(size), strict=True):
            yield (checked(self.bonus.loss(self._take(chunk)), len(chunk), self._device) * weight).sum()

    def state_dict(self) -> dict[str, Any]:
        return {"keys": self._current}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._current = state["keys"]

    def _newest(self, obs: Tensor) -> Tensor:
        return obs[:, -self.bonus.setup.frame_shape[0] :]

    def _next_obs(self, obs: Tensor, next_frames: Tensor) -> Tensor:
        """The stacks that steps from `obs` led to, before any reset."""
        return torch.cat([obs[:, next_frames.shape[1] :], next_frames], 1)

    def _visit(self) -> None:
        self._episodic = None
        episodic = []
        for row in self._by_time:
            steps = self._take(row)
            self.bonus.visit(steps)
            if self.bonus.defines("episodic"):  # the copy is in case the bonus goes on to change that tensor
                episodic.append(checked(self.bonus.episodic(steps), len(row), self._device).clone())
        self._episodic = torch.cat(episodic) if episodic else None

    def _compute_keys(self) -> None:
        obs = self._rollout.obs.all
        everyone = list(range(self._num_envs))

        def keys(states: States) -> Tensor:
            return checked(self.bonus.key(states), len(states.envs), dtype=torch.long)

        def first_keys(first_obs: Tensor, envs: list[int]) -> Tensor:
            return keys(States(frames=self._newest(first_obs), obs=first_obs, envs=envs, starts=True))

        current = first_keys(obs[0], everyone) if self._current is None else self._current
        for t, ended in enumerate(self._rollout.starts[1:].cpu()):
            self._keys[0, t] = current
            frames = self._next_frames.all[t]
            next_obs = functools.partial(self._next_obs, obs[t], frames)
            current = keys(States(frames=frames, obs=next_obs, envs=everyone, starts=False))
            self._keys[1, t] = current
            envs = ended.nonzero()[:, 0].tolist()
            if envs:
                current[envs] = first_keys(obs[t + 1, envs], envs)
        self._current = current

    def _take(self, on_host: Tensor) -> Transitions:
        """The steps at flat indices t * B + b."""
        rollout = self._rollout
        keys = self._keys.flatten(1)
        indices = transfer.upload(on_host, self._device)
        episodic = self._episodic
        stored = {} if episodic is None else {"episodic": lambda: episodic[indices]}
        return Transitions(
            state=States(
                frames=lambda: self._newest(rollout.obs.take(indices)),
                obs=lambda: rollout.obs.take(indices),
                keys=lambda: keys[0, on_host],
            ),
            next_state=States(
                frames=lambda: self._next_frames.take(indices),
                obs=lambda: self._next_obs(rollout.obs.take(indices), self._next_frames.take(indices)),
                keys=lambda: keys[1, on_host],
            ),
            starts=lambda: rollout.starts.flatten()[indices],
            actions=lambda: rollout.actions.flatten(0, 1)[indices],
            terminated=lambda: rollout.terminated.flatten()[indices],
            truncated=lambda: (rollout.starts[1:] & ~rollout.terminated).flatten()[indices],
            precomputed=lambda: None if self._precomputed is None else self._precomputed[indices],
            **stored,
        )
