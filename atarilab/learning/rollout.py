"""Storage for an on-policy rollout, on the training device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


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

    def take(self, indices: Tensor) -> Tensor:
        """The observations at flat indices t * B + b, as [*indices.shape, ...]."""
        return self._view(self._rows.index_select(0, indices.flatten())).unflatten(0, indices.shape)

    @staticmethod
    def size(steps: int, num_envs: int, shape: Sequence[int]) -> int:
        """Bytes needed."""
        return steps * num_envs * math.prod(shape) * (1 if len(shape) == 3 else 4)


class Rollout:
    """T steps of B environments, with K value streams. Step t leads from `obs[t]` to `obs[t + 1]`."""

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
    ) -> None:
        self.obs = Observations(steps + 1, num_envs, obs_shape, device)
        self.starts = torch.zeros(steps + 1, num_envs, dtype=torch.bool, device=device)
        """[T + 1, B] The observation opens an episode."""
        self.values = torch.zeros(steps + 1, num_envs, streams, device=device)
        self.actions = torch.zeros(
            steps, num_envs, *action_shape, dtype=None if action_shape else torch.long, device=device
        )
        self.log_probs = torch.zeros(steps, num_envs, device=device)
        self.rewards = torch.zeros(steps, num_envs, device=device)
        self.terminated = torch.zeros(steps, num_envs, dtype=torch.bool, device=device)
        self.final_values = torch.zeros(steps, num_envs, device=device)
        """[T, B] The value of the true last observation where a time limit is bootstrapped, and 0 elsewhere."""
        self.first_state = torch.zeros(num_envs, state_size, device=device)
        """The recurrent state before step 0."""
        self.next_frames = Observations(steps, num_envs, frame_shape, device) if frame_shape else None
        """The newest frame that each step led to, before any reset. Kept only for a bonus."""
