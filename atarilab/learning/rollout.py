"""Storage for an on-policy rollout, on the training device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from atarilab.environments.games import Game
from atarilab.environments.vector import Spaces, Steps
from atarilab.learning import memory, minibatches, ranks
from atarilab.learning.frames import interleave
from atarilab.learning.transfer import upload

_ACTIVATIONS_PER_BYTE = 11  # of an observation, from profiles


class Observations:
    """[T, B, ...] observations: uint8 and channels-last for images, which is how the convolutions read them."""

    def __init__(self, steps: int, num_envs: int, shape: Sequence[int], device: torch.device) -> None:
        self._images = len(shape) == 3
        stored = (*shape[1:], shape[0]) if self._images else shape
        dtype = torch.uint8 if self._images else torch.float32
        self._rows = torch.zeros((steps * num_envs, *stored), dtype=dtype, device=device)
        self.all = self._view(self._rows).unflatten(0, (steps, num_envs))

    def _view(self, rows: Tensor) -> Tensor:
        return rows.permute(0, 3, 1, 2) if self._images else rows

    def put(self, step: int, obs: np.ndarray) -> None:
        """Stores obs [B, ...], as a vector env gives them."""
        if self._images and self._rows.is_cpu:
            self._rows.numpy()[step * len(obs) : (step + 1) * len(obs)] = interleave(obs.swapaxes(0, 1))
        else:
            self.all[step] = upload(obs, self.all.device)

    def take(self, indices: Tensor) -> Tensor:
        """The observations at flat indices t * B + b, as [*indices.shape, ...]."""
        return self._view(self._rows.index_select(0, indices.flatten())).unflatten(0, indices.shape)

    @staticmethod
    def size(steps: int, num_envs: int, shape: Sequence[int]) -> int:
        """Bytes needed."""
        return steps * num_envs * math.prod(shape) * (1 if len(shape) == 3 else 4)


class Rollout:
    """T steps of B environments, with K value streams. Step t leads from `obs[t]` to `obs[t + 1]`.

    Under torchrun B is this rank's share of the environments. Random draws, finished games and the state dict are
    those of all ranks, so the code that fills a rollout is the same for one process and for many.
    """

    def __init__(
        self,
        steps: int,
        num_envs: int,
        obs_shape: Sequence[int],
        frame_shape: Sequence[int] | None,
        streams: int,
        state_size: int,
        device: torch.device,
        action_shape: Sequence[int] = (),
        multi_discrete: bool = False,
    ) -> None:
        self.obs = Observations(steps + 1, num_envs, obs_shape, device)
        self.starts = torch.zeros(steps + 1, num_envs, dtype=torch.bool, device=device)
        """[T + 1, B] The observation opens an episode."""
        self.values = torch.zeros(steps + 1, num_envs, streams, device=device)
        action_dtype = torch.float32 if action_shape and not multi_discrete else torch.long
        self.actions = torch.zeros(steps, num_envs, *action_shape, dtype=action_dtype, device=device)
        self.log_probs = torch.zeros(steps, num_envs, device=device)
        self.rewards = torch.zeros(steps, num_envs, device=device)
        self.terminated = torch.zeros(steps, num_envs, dtype=torch.bool, device=device)
        self.final_values = torch.zeros(steps, num_envs, device=device)
        """[T, B] The value of the true last observation where a time limit is bootstrapped, and 0 elsewhere."""
        self.first_state = torch.zeros(num_envs, state_size, device=device)
        """The recurrent state before step 0."""
        self.next_frames = Observations(steps, num_envs, frame_shape, device) if frame_shape else None
        """The newest frame that each step led to, before any reset. Kept only for a bonus."""
        self.state = torch.zeros_like(self.first_state)
        """The recurrent state as it now is. It carries over to the next rollout."""
        self.next_starts = torch.ones(num_envs, dtype=torch.bool, device=device)
        """[B] The observation that the next rollout begins with opens an episode."""
        self.device = device
        self.ranks = ranks.SOLO
        self.footprint = ""
        """From `allocate`: the run's expected memory, in words."""
        self._games: list[tuple[int, int, int, Game]] = []

    @classmethod
    def allocate(
        cls,
        steps: int,
        num_envs: int,
        spaces: Spaces,
        device: torch.device,
        streams: int = 1,
        state_size: int = 0,
        frame_shape: Sequence[int] | None = None,
        bonus_features: int = 0,
    ) -> Self:
        """A rollout for a run with `num_envs` in all. One that cannot fit is refused before anything is allocated.

        A bonus needs the `frame_shape`, and keeps `bonus_features` numbers for each step.
        """
        share = num_envs // ranks.current().world_size
        footprint = require_memory(steps, share, spaces.obs_shape, device, frame_shape, bonus_features)
        rollout = cls(
            steps,
            share,
            spaces.obs_shape,
            frame_shape,
            streams,
            state_size,
            device,
            spaces.action_shape,
            multi_discrete=bool(spaces.action_sizes),
        )
        rollout.ranks = ranks.current()
        rollout.footprint = footprint
        return rollout

    def begin(self, obs: np.ndarray) -> None:
        """Starts afresh from `obs` [B, ...], where the last rollout ended."""
        self.obs.all[0] = upload(obs, self.device)
        self.starts[0] = self.next_starts
        self.first_state[:] = self.state
        self.final_values.zero_()
        self._games = []

    def uniform(self) -> Tensor:
        """[T, B, ...] Numbers in [0, 1), one for each number of `actions`, to sample them with."""
        steps, _, *action_shape = self.actions.shape
        drawn = torch.rand(steps, self._all_envs, *action_shape)
        return upload(self.ranks.shard(drawn, 1).contiguous(), self.device)

    def random_actions(self, spaces: Spaces) -> np.ndarray:
        """[B, ...] Uniform over the actions, or over [-1, 1] if they are continuous."""
        shape = (self._all_envs, *spaces.action_shape)
        if spaces.continuous:
            drawn = 2 * torch.rand(shape) - 1
        elif spaces.action_sizes:
            drawn = torch.stack([torch.randint(size, shape[:1]) for size in spaces.action_sizes], 1)
        else:
            drawn = torch.randint(spaces.num_actions, shape)
        return self.ranks.shard(drawn).numpy()

    def add(self, t: int, group: slice, steps: Steps) -> None:
        """Stores what step `t` gave in the environments `group`."""
        obs = upload(steps.obs, self.device)
        ended = steps.terminated | steps.truncated
        self.obs.all[t + 1, group] = obs
        self.starts[t + 1, group] = upload(ended, self.device)
        self.rewards[t, group] = upload(steps.rewards, self.device)
        self._games += [(t + 1, env, self.ranks.rank, game) for env, game in steps.games]
        if self.next_frames:
            frames = self.next_frames.all[t, group]
            channels = frames.shape[1]
            self.terminated[t, group] = upload(steps.terminated, self.device)
            frames[:] = obs[:, -channels:]
            for row in np.flatnonzero(ended).tolist():
                frames[row] = upload(steps.final_obs[row, -channels:], self.device)

    def game_ends(self) -> set[tuple[int, int]]:
        """Each (t, environment) whose step ended a whole game, and not just a life."""
        return {(steps - 1, env) for steps, env, _, _ in self._games}

    def finish(self) -> list[tuple[int, Game]]:
        """Returns the games that ended, each with the steps that all environments had taken by then."""
        self.next_starts = self.starts[-1].clone()
        games = sorted(game for theirs in self.ranks.all_gather_object(self._games) for game in theirs)
        return [(t * self._all_envs, game) for t, _, _, game in games]

    def state_dict(self) -> dict[str, Any]:
        """What carries over to the next rollout."""
        return {"state": self.ranks.all_gather(self.state), "starts": self.ranks.all_gather(self.next_starts)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state.copy_(self.ranks.shard(state["state"]))
        self.next_starts.copy_(self.ranks.shard(state["starts"]))

    @property
    def _all_envs(self) -> int:
        return len(self.state) * self.ranks.world_size


def require_memory(
    steps: int,
    num_envs: int,
    obs_shape: Sequence[int],
    device: torch.device,
    frame_shape: Sequence[int] | None = None,
    bonus_features: int = 0,
) -> str:
    """Refuses a rollout that cannot fit. Returns the run's expected memory, in words."""
    samples = steps * num_envs
    size = Observations.size(steps + 1, num_envs, obs_shape)
    if frame_shape:
        size += Observations.size(steps + 1, num_envs, frame_shape)
        size += 3 * 4 * bonus_features * samples  # float32, with two working copies
    chunk = Observations.size(1, min(samples, minibatches.chunk_size(device)), obs_shape)
    advice = "Lower --num-envs or --rollout-steps."
    return memory.require(size, "the rollout", advice, num_envs, device, _ACTIVATIONS_PER_BYTE * chunk)
