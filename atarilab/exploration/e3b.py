"""E3B: a count of an episode's visits, generalised to learned features."""

import dataclasses

import torch
from torch import Tensor

from atarilab.config.settings import Positive
from atarilab.exploration.bonus import Setup, Transitions
from atarilab.exploration.icm import InverseDynamics


class E3B(InverseDynamics):
    """The elliptical episodic bonus (Henaff et al., 2022). For the step from s_t to s_(t+1) of an episode:

    bonus = phi(s_(t+1))^T C_t^-1 phi(s_(t+1)), where C_t = ridge * I + sum_(i <= t) phi(s_i) phi(s_i)^T

    Each environment keeps its C^-1, in float64, by the formula of Sherman and Morrison:

    C_t^-1 = C_(t-1)^-1 - u u^T / (1 + phi(s_t)^T u), where u = C_(t-1)^-1 phi(s_t)
    """

    @dataclasses.dataclass(frozen=True)
    class Settings(InverseDynamics.Settings):
        ridge: Positive = 0.1
        """Lambda: each episode's covariance starts as this times the identity."""

    inverse_covariance: Tensor
    """[num_envs, F, F]"""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        size = self.settings.features
        self.register_buffer("inverse_covariance", torch.zeros(setup.num_envs, size, size, dtype=torch.float64))

    def episodic(self, steps: Transitions) -> Tensor:
        inverse = self.inverse_covariance
        inverse.masked_fill_(steps.starts[:, None, None], 0)
        inverse.diagonal(dim1=1, dim2=2).masked_fill_(steps.starts[:, None], 1 / self.settings.ridge)
        features = self.features(steps.state).double()[:, :, None]  # [B, F, 1]
        u = inverse @ features
        inverse.baddbmm_(u / (1 + features.mT @ u), u.mT, alpha=-1)
        next_features = self.features(steps.next_state).double()[:, :, None]
        return (next_features.mT @ inverse @ next_features).flatten()
