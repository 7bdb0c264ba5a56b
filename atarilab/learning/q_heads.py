"""The ways in which a Q-network can describe a return. Each reads the network's outputs, and fits them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atarilab.kernels.dense import Linear
from atarilab.learning import q_losses
from atarilab.learning.q_losses import Backup

_COSINES = 64


class Estimate(NamedTuple):
    """What a Q-network says about B states."""

    q: Tensor
    """[B, A] Expected returns."""
    outputs: Tensor
    """[B, A, N] Values or quantiles; for C51, log-probabilities."""
    taus: Tensor | None = None
    """[B or 1, N] The levels of the quantiles."""

    def of(self, actions: Tensor) -> Tensor:
        """The outputs [B, N] for actions [B]."""
        return self.outputs.gather(1, actions[:, None, None].expand(-1, 1, self.outputs.shape[2]))[:, 0]


class Fit(NamedTuple):
    """Both are [B]."""

    loss: Tensor
    priority: Tensor


class Scalar(nn.Module):
    """One number for each action, under the Huber loss (Mnih et al., 2015). The other heads build on it."""

    size = 1
    """Outputs of the last layer, for each action."""
    is_sampled = False
    """Whether two passes over one state give different quantiles."""

    def embed(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """[B, F] -> the dense layers' inputs [B, samples, F], and the levels of the quantiles, if any."""
        return features[:, None], None

    def estimate(self, outputs: Tensor, taus: Tensor | None) -> Estimate:
        """Reads outputs [B, A, N]."""
        return Estimate(outputs.mean(2), outputs, taus)

    def fit(self, estimate: Estimate, actions: Tensor, next_estimate: Estimate, backup: Backup, huber: float) -> Fit:
        """The loss of `estimate` for `actions`, against `next_estimate` backed up: huber(target - Q(s, a))."""
        errors = (self._targets(next_estimate, backup) - estimate.of(actions))[:, 0]
        return Fit(q_losses.huber(errors, huber), errors.detach().abs())

    def outcomes(self, estimate: Estimate, actions: Tensor) -> tuple[Tensor, Tensor] | None:
        """The return distribution of `actions`, to be shown: returns [B, N] and their weights."""
        return None

    def _targets(self, next_estimate: Estimate, backup: Backup) -> Tensor:
        followed = (backup.policy[..., None] * next_estimate.outputs).sum(1)
        return backup.reward[:, None] + backup.discount[:, None] * followed


class Categorical(Scalar):
    """C51: probabilities of fixed returns, under the cross-entropy (Bellemare et al., 2017)."""

    support: Tensor

    def __init__(self, atoms: int, low: float, high: float) -> None:
        super().__init__()
        self.size = atoms
        self._low = low
        self._high = high
        self.register_buffer("support", torch.linspace(low, high, atoms), persistent=False)

    def estimate(self, outputs: Tensor, taus: Tensor | None) -> Estimate:
        log_probs = outputs.log_softmax(2)
        return Estimate((log_probs.exp() * self.support).sum(2), log_probs)

    def fit(self, estimate: Estimate, actions: Tensor, next_estimate: Estimate, backup: Backup, huber: float) -> Fit:
        """-sum_i m_i * log p_i(s, a), where m is the backed-up distribution, projected onto the atoms."""
        probs = (backup.policy[..., None] * next_estimate.outputs.exp()).sum(1)
        returns = backup.reward[:, None] + backup.discount[:, None] * self.support
        loss = -(q_losses.project(returns, probs, self._low, self._high) * estimate.of(actions)).sum(1)
        return Fit(loss, loss.detach())

    def outcomes(self, estimate: Estimate, actions: Tensor) -> tuple[Tensor, Tensor]:
        return self.support.expand(len(actions), -1), estimate.of(actions).exp()


class Quantiles(Scalar):
    """QR-DQN: the quantiles at fixed, even levels (Dabney et al., 2018a)."""

    midpoints: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.size = count
        self.register_buffer("midpoints", (torch.arange(count)[None] + 0.5) / count, persistent=False)

    def embed(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return features[:, None], self.midpoints

    def fit(self, estimate: Estimate, actions: Tensor, next_estimate: Estimate, backup: Backup, huber: float) -> Fit:
        """The quantile Huber loss of each quantile against each backed-up one."""
        assert estimate.taus is not None
        errors = self._targets(next_estimate, backup)[:, None, :] - estimate.of(actions)[:, :, None]  # [B, N, N']
        return Fit(q_losses.quantile_huber(errors, estimate.taus, huber), errors.detach().abs().mean((1, 2)))

    def outcomes(self, estimate: Estimate, actions: Tensor) -> tuple[Tensor, Tensor]:
        quantiles = estimate.of(actions)
        return quantiles, torch.ones_like(quantiles)


class ImplicitQuantiles(Quantiles):
    """IQN: the quantiles at levels drawn afresh in each pass (Dabney et al., 2018b). In eval mode they are even."""

    frequencies: Tensor
    is_sampled = True

    def __init__(self, count: int, num_features: int) -> None:
        super().__init__(count)
        self.size = 1
        self.embedding = Linear(_COSINES, num_features)
        self.register_buffer("frequencies", math.pi * torch.arange(1, _COSINES + 1), persistent=False)

    def embed(self, features: Tensor) -> tuple[Tensor, Tensor]:
        taus = torch.rand_like(self.midpoints.expand(len(features), -1)) if self.training else self.midpoints
        return features[:, None] * self.embedding((taus[..., None] * self.frequencies).cos()).relu_(), taus


def build(num_features: int, kind: str, **settings: Any) -> Scalar:
    """The head named q, c51, qr or iqn."""
    if kind == "iqn":
        return ImplicitQuantiles(num_features=num_features, **settings)
    return {"q": Scalar, "c51": Categorical, "qr": Quantiles}[kind](**settings)
