"""Random network distillation (Burda et al., 2018): novelty is a predictor's error on a fixed random network."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from atarilab.learning import minibatches, normalisers, transfer
from atarilab.learning.rollout import Observations

_PAD_TO = 32  # batch sizes are rounded up to this, because convolution libraries tune and cache per shape


class Rnd(nn.Module):
    """The target, the predictor, and the statistics that whiten their input: one frame [C, H, W], or a vector."""

    def __init__(self, target: nn.Module, predictor: nn.Module, frame_shape: Sequence[int], clip: float) -> None:
        super().__init__()
        self.target = target.requires_grad_(False)
        self.predictor = predictor
        self.whitener = normalisers.Whitener(frame_shape, clip)

    def features(self, frames: Tensor) -> Tensor:
        """[B, ...] -> the target's outputs [B, F]."""
        return self.target(frames, self.whitener)

    def error(self, frames: Tensor, features: Tensor | None = None) -> Tensor:
        """[B, ...] -> [B], the mean squared error: both the raw bonus and the predictor's loss."""
        features = self.features(frames) if features is None else features
        return (self.predictor(frames, self.whitener) - features).square().mean(1)

    @torch.no_grad()
    def bonus(self, frames: Observations) -> Tensor:
        """The raw bonus [T, B] of a rollout's frames."""
        steps, num_envs = frames.all.shape[:2]
        errors = [self.error(frames.take(chunk)) for chunk in _by_env(frames)]
        return torch.cat(errors).view(num_envs, steps).T


def _by_env(frames: Observations) -> tuple[Tensor, ...]:
    """Chunks of flat indices that go through one environment's steps after another."""
    (steps, num_envs), device = frames.all.shape[:2], frames.all.device
    order = torch.arange(steps * num_envs, device=device).view(steps, num_envs).T.flatten()
    return order.split(minibatches.chunk_size(device))


class Distillation:
    """Trains the predictor on one rollout. The target's outputs are computed once, for all epochs."""

    def __init__(self, rnd: Rnd, frames: Observations, share: float) -> None:
        self._rnd, self._frames, self._share = rnd, frames, share
        steps, num_envs = frames.all.shape[:2]
        with torch.no_grad():
            features = torch.cat([rnd.features(frames.take(chunk)) for chunk in _by_env(frames)])
        self._features = features.view(num_envs, steps, -1).transpose(0, 1).flatten(0, 1)

    def losses(self, minibatch: Tensor) -> Iterator[Tensor]:
        """Keeps each sample of `minibatch` (flat indices [L, M], on the host) with chance `share`.

        Yields, chunk by chunk, terms that add up to the mean error of the kept samples. Only those are computed.
        """
        indices = minibatch.T.flatten()
        kept = indices[torch.rand(len(indices)) < self._share]
        if len(kept) == 0:
            return
        padding = -len(kept) % _PAD_TO
        weights = torch.cat([torch.full((len(kept),), 1 / len(kept)), torch.zeros(padding)])
        kept = torch.cat([kept, kept[-1:].expand(padding)])
        device = self._features.device
        size = minibatches.chunk_size(device) + _PAD_TO  # a draw just above the expected size stays in one chunk
        kept, weights = transfer.upload(kept, device), transfer.upload(weights, device)
        for chunk, weight in zip(kept.split(size), weights.split(size), strict=True):
            yield (self._rnd.error(self._frames.take(chunk), self._features[chunk]) * weight).sum()
