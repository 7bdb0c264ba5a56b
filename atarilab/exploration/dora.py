"""DORA (Fox et al., 2018): E-values, which fall from 0.5 towards 0 as an action and its sequels are repeated."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from atarilab.exploration.bonus import Bonus, Setup, Transitions
from atarilab.kernels.dense import Linear
from atarilab.learning import encoders, optimisers

_BATCHES_KEPT = 4
_MAX_GRAD_NORM = 5.0


class Dora(Bonus):
    """Learns E by n-step SARSA with no reward, from the last few steps only. The bonus is 1 / sqrt(-ln E)."""

    per = ("action",)
    has_scale = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = setup.config
        convs = setup.encoder()
        hidden = Linear(convs.num_features, config.bonus_features)
        last = Linear(config.bonus_features, setup.num_actions)
        for weight in last.parameters():
            nn.init.zeros_(weight)
        self.logits = encoders.Network(convs, hidden, nn.ReLU(), last)
        self.target = copy.deepcopy(self.logits).requires_grad_(False)
        self.optimiser = optimisers.TorchRMSprop(self.logits.parameters(), config.dora_lr)
        self.recent: dict[str, Tensor] = {}
        """Each is [T, B, ...], oldest first."""
        self.steps = 0

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The optimiser's state must be laid out as the weights are, so it starts anew."""
        super().to(*args, **kwargs)
        self.optimiser = optimisers.TorchRMSprop(self.logits.parameters(), self.setup.config.dora_lr)
        return self

    def action_bonuses(self, frames: Tensor) -> Tensor:
        """[B, A]"""
        return nn.functional.softplus(-self.logits(frames)).clamp(min=1e-6).rsqrt()  # softplus(-x) is -ln sigmoid(x)

    def reward(self, steps: Transitions) -> Tensor:
        return self.action_bonuses(steps.state.frames).gather(1, steps.actions[:, None])[:, 0]

    def visit(self, steps: Transitions) -> None:
        config = self.setup.config
        num_envs = len(steps.actions)
        new = {"frames": steps.state.frames, "actions": steps.actions}
        new |= {"terminated": steps.terminated, "ended": steps.terminated | steps.truncated}
        if not self.recent or self.recent["actions"].shape[1] != num_envs:
            self.recent = {name: value[None][:0] for name, value in new.items()}
        length = -(-_BATCHES_KEPT * config.dora_batch // num_envs) + config.dora_n_step
        self.recent = {
            name: torch.cat([self.recent[name][1 - length :].to(value.device), value[None]])
            for name, value in new.items()
        }
        before = self.steps
        self.steps = self.steps + num_envs
        if len(self.recent["actions"]) > config.dora_n_step:
            for _ in range(self.steps // config.dora_steps_per_update - before // config.dora_steps_per_update):
                self._update()
        if self.steps // config.dora_target_steps > before // config.dora_target_steps:
            self.target.load_state_dict(self.logits.state_dict())

    @torch.no_grad()
    def targets(self, times: Tensor, envs: Tensor) -> Tensor:
        """[B] SARSA's targets for steps of `recent`. At a time limit, the last action taken is the one followed."""
        config = self.setup.config
        recent = self.recent
        window = times[:, None] + torch.arange(config.dora_n_step, device=times.device)
        ahead = (~recent["ended"][window, envs[:, None]]).long().cumprod(1).sum(1)
        last = times + ahead, envs
        died = recent["terminated"][last] & (ahead < config.dora_n_step)
        values = self.target(recent["frames"][last]).gather(1, recent["actions"][last][:, None])[:, 0].sigmoid()
        return config.dora_gamma**ahead * values * ~died

    @torch.enable_grad()
    def _update(self) -> None:
        config = self.setup.config
        actions = self.recent["actions"]
        sizes = len(actions) - config.dora_n_step, actions.shape[1]
        times, envs = (torch.randint(size, (config.dora_batch,)).to(actions.device) for size in sizes)
        values = self.logits(self.recent["frames"][times, envs]).gather(1, actions[times, envs, None])[:, 0].sigmoid()
        self.optimiser.zero_grad()
        (values - self.targets(times, envs)).square().mean().backward()
        optimisers.clip_gradients(self.logits.parameters(), _MAX_GRAD_NORM)
        self.optimiser.step()
