"""Novelty as a predictor's error on a fixed random network: RND, and NovelD, which builds on it."""

import collections
from typing import ClassVar

import torch
from torch import Tensor, nn

from atarilab.exploration import tables
from atarilab.exploration.bonus import Bonus, Setup, States, Transitions
from atarilab.kernels.dense import Linear
from atarilab.learning import encoders, layers, normalisers

_SLOPE = 0.2


class Rnd(Bonus):
    """Random network distillation (Burda et al., 2018). Per action, each action has its own outputs.

    bonus = loss = mean_f (predictor(s')_f - target(s')_f)^2
    """

    per: ClassVar[tuple[str, ...]] = ("state", "action")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = setup.config
        width = setup.config.bonus_features
        outputs = width * (setup.num_actions if setup.per_action else 1)

        def network(hidden_layers: int) -> encoders.Network:
            convs = setup.encoder(_SLOPE)
            dense: list[nn.Module] = []
            for inputs in [convs.num_features, width][:hidden_layers]:
                dense += [Linear(inputs, width), nn.ReLU()]
            last = Linear(width if hidden_layers else convs.num_features, outputs)
            return layers.orthogonal(encoders.Network(convs, *dense, last))

        self.target = network(0).requires_grad_(False)
        self.predictor = network(2)
        if config.whiten_bonus:
            self.obs_normaliser = normalisers.ObsNormaliser(setup.frame_shape, config.whiten_clip)

    def reward(self, steps: Transitions) -> Tensor:
        return self._error(steps, self.precompute(steps))

    def loss(self, steps: Transitions) -> Tensor:
        return self._error(steps, self.precompute(steps) if steps.precomputed is None else steps.precomputed)

    def precompute(self, steps: Transitions) -> Tensor:
        return self._outputs(self.target, steps)

    def _error(self, steps: Transitions, targets: Tensor) -> Tensor:
        return (self._outputs(self.predictor, steps) - targets).square().mean(1)

    def _outputs(self, network: nn.Module, steps: Transitions) -> Tensor:
        """[B, F]"""
        if not self.setup.per_action:
            return network(steps.next_state.frames, self.obs_normaliser)
        outputs = network(steps.state.frames, self.obs_normaliser).unflatten(1, (self.setup.num_actions, -1))
        return outputs.take_along_dim(steps.actions[:, None, None], 1)[:, 0]


class NovelD(Rnd):
    """The rise in RND's novelty over a step, paid for an episode's first visit to a frame (Zhang et al., 2021).

    bonus = max(novelty(s') - alpha * novelty(s), 0) * 1(s' is new), where novelty = ||predictor - target||
    """

    per = ("state",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.seen: dict[int, set[int]] = collections.defaultdict(set)

    def key(self, states: States) -> Tensor:
        """1 for a frame that its episode has not shown before, otherwise 0."""
        firsts = []
        for env, digest in zip(states.envs, tables.digests(states.frames.cpu().numpy()).tolist(), strict=True):
            if states.starts:
                self.seen[env].clear()
            firsts.append(digest not in self.seen[env])
            self.seen[env].add(digest)
        return torch.tensor(firsts).long()

    def reward(self, steps: Transitions) -> Tensor:
        before = self._novelty(steps.state.frames)
        rise = self._novelty(steps.next_state.frames) - self.setup.config.noveld_alpha * before
        return rise.clamp(min=0) * steps.next_state.keys.to(rise.device)

    def _novelty(self, frames: Tensor) -> Tensor:
        return (self.predictor(frames, self.obs_normaliser) - self.target(frames, self.obs_normaliser)).norm(dim=1)
