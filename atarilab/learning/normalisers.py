"""Running statistics. Their state is in buffers, so it moves and is saved like any module's."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from atarilab.learning import precision
from atarilab.learning.ranks import SOLO, current

_ROWS_AT_ONCE = 512  # bounds the float64 copy of a batch


class _InFloat64(nn.Module):
    """Its buffers stay on the host when it is moved to a device that has no float64."""

    stays_on_host = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        stays = fn(torch.empty(0)).device.type in precision.WITHOUT_FLOAT64
        return self if stays else super()._apply(fn, recurse)


class RunningMoments(_InFloat64):
    """The mean and population variance of everything seen, in float64, from a prior of N(0, 1) with weight 1e-4."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.ranks = SOLO
        """Those whose batches, all of one size, are merged as one."""
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("var", torch.ones(tuple(shape), dtype=torch.float64))
        self.register_buffer("count", torch.tensor(1e-4, dtype=torch.float64))

    def update(self, batch: Tensor) -> None:
        """Merges [B, *shape] (Chan et al., 1979)."""
        assert batch.shape[1:] == self.mean.shape
        for rows in batch.split(_ROWS_AT_ONCE if self.mean.dim() else len(batch)):
            values = rows.to(self.mean.device).to(torch.float64, copy=True)
            mean = self.ranks.all_reduce(values.mean(0)) / self.ranks.world_size
            count = len(rows) * self.ranks.world_size
            squares = self.ranks.all_reduce(values.sub_(mean).square_().sum(0))
            shift = mean - self.mean
            total = self.count + count
            self.var.copy_((self.count * self.var + squares + shift**2 * self.count * count / total) / total)
            self.mean.add_(shift * count / total)
            self.count.copy_(total)


class ObsNormaliser(RunningMoments):
    """Standardises each pixel of a frame [C, H, W], or each entry of a vector, and clips it to +-clip."""

    def __init__(self, frame_shape: Sequence[int], clip: float) -> None:
        super().__init__(frame_shape)
        self.clip = clip

    def newest(self, obs: Tensor) -> Tensor:
        """The newest frame of each stack in [B, ...]."""
        return obs[:, -len(self.mean) :]

    def observe(self, obs: Tensor) -> None:
        """Adds the newest frames of [B, ...] to the statistics."""
        self.update(self.newest(obs))

    def coefficients(self, channels: int) -> tuple[Tensor, Tensor]:
        """The mean and 1 / deviation for a stack with so many channels. The prior keeps the variance above zero."""
        copies = channels // len(self.mean)
        return torch.cat([self.mean.float()] * copies), torch.cat([self.var.rsqrt().float()] * copies)

    def forward(self, obs: Tensor) -> Tensor:
        """Frames, or stacks of them, [B, ...] -> the same shape in float32."""
        mean, scale = self.coefficients(obs.shape[1])
        return (obs - mean.to(obs.device)).mul_(scale.to(obs.device)).clamp_(-self.clip, self.clip)


class ReturnScaler(_InFloat64):
    """Divides rewards by the deviation of their running discounted sum (Burda et al., 2018).

    R_t = gamma * R_(t-1) + r_t, and the result is r_t / std(R).

    The sum runs forward in time, one per environment, and is never reset: it is an estimate of scale, not a return.
    With a `memory`, all earlier rewards together count as at most that many.
    """

    sums: Tensor

    def __init__(self, num_envs: int, gamma: float, memory: int = 0) -> None:
        super().__init__()
        self.gamma = gamma
        self._memory = memory
        self.moments = RunningMoments()
        self.register_buffer("sums", torch.zeros(num_envs, dtype=torch.float64))

    def forward(self, rewards: Tensor) -> Tensor:
        """Updates the scale with rewards [T, B], and returns them scaled. Under torchrun, B may be one rank's share."""
        every = rewards if rewards.shape[1:] == self.sums.shape else current().all_gather(rewards, 1)
        assert every.shape[1:] == self.sums.shape
        history = torch.stack([self.sums.mul_(self.gamma).add_(row).clone() for row in every.to(self.sums.device)])
        if self._memory:
            self.moments.count.clamp_(max=self._memory)
        self.moments.update(history.flatten())
        return rewards * self.moments.var.rsqrt().to(rewards.dtype)
