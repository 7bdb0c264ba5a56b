"""Train PQN (Gallici et al., 2024): Q-learning from many environments, with no replay and no target network.

A whole agent in one file. The defaults are the paper's, for Atari. docs/change-something.md has its results.
"""

import copy
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

sys.path.append(str(Path(__file__).resolve().parent.parent))  # the checkout. A file beside utils.py needs no such line.

import utils  # before torch

# isort: split
import numpy as np
import torch
from torch import Tensor, nn

import envs
import models
from atarilab.config.settings import ADJUSTABLE, Fraction, NonNegative, Positive, PositiveCount
from atarilab.environments.games import Game
from atarilab.environments.vector import Spaces, VectorEnv, env_seeds, probe
from atarilab.errors import exit_status
from atarilab.learning import encoders, minibatches, optimisers, returns, schedules
from atarilab.learning.means import Means
from atarilab.learning.rollout import Rollout
from atarilab.learning.transfer import upload
from atarilab.playing import evaluation, players
from atarilab.runs import command_line, networks
from atarilab.runs.config import EvaluationConfig
from atarilab.runs.launch import Launch
from atarilab.system import signals

PRESETS = Path(__file__).parent / "configs" / "pqn"  # any TOML file that is put there


@dataclasses.dataclass(frozen=True)
class Config(envs.ClassicEnvConfig, EvaluationConfig):
    """Settings of PQN."""

    total_steps: Annotated[PositiveCount, ADJUSTABLE] = 10_000_000
    """Agent actions to train for, over all environments, rounded up to whole rollouts."""
    num_envs: PositiveCount = 128
    """Environments played side by side."""
    rollout_steps: PositiveCount = 32
    """Steps of each environment between updates."""
    epochs: PositiveCount = 2
    """Passes over each rollout."""
    minibatches: PositiveCount = 32
    """Optimiser steps per pass."""
    hidden: PositiveCount = 512
    """Units of each dense layer."""
    gamma: Fraction = 0.99
    """Discount."""
    q_lambda: Fraction = 0.65
    """Lambda of the targets. 0 gives one-step Q-learning."""
    reward_scale: Positive = 1.0
    """Multiplies the rewards that are learned from, after any clipping."""
    lr: Positive = 2.5e-4
    """RAdam's learning rate."""
    lr_decay: bool = False
    """Lower the learning rate linearly to 0 at total_steps."""
    max_grad_norm: NonNegative = 10.0
    """Clip the norm of the whole gradient to this. 0 means no clipping."""
    epsilon_end: Fraction = 0.001
    """The chance of a random action falls from 1 to this."""
    epsilon_steps: PositiveCount = 1_000_000
    """Steps that the fall takes. The paper's is a tenth of the run."""
    eval_epsilon: Fraction = 0.001
    """Chance of a random action in evaluation and in enjoy.py."""

    def __post_init__(self) -> None:
        super().__post_init__()
        minibatches.check(self.rollout_steps, self.num_envs, self.minibatches, recurrent=False)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of feature maps [B, C, H, W]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@networks.rebuildable
class QNetwork(nn.Module):
    """The Nature network with LayerNorm before every ReLU. For vectors, a dense layer replaces the convolutions."""

    init_kwargs: dict[str, Any]

    def __init__(self, obs_shape: Sequence[int], num_actions: int, hidden: int) -> None:
        super().__init__()
        self.encoder: nn.Module
        if len(obs_shape) == 1:
            self.encoder = nn.Sequential(nn.Linear(obs_shape[0], hidden), nn.LayerNorm(hidden), nn.ReLU())
            num_features = hidden
        else:
            convolutions = nn.Sequential(
                nn.Conv2d(obs_shape[0], 32, kernel_size=8, stride=4),
                ChannelNorm(32),
                nn.ReLU(),
                nn.Conv2d(32, 64, kernel_size=4, stride=2),
                ChannelNorm(64),
                nn.ReLU(),
                nn.Conv2d(64, 64, kernel_size=3, stride=1),
                ChannelNorm(64),
                nn.ReLU(),
            )
            self.encoder = encoders.ImageEncoder(convolutions, obs_shape, pad=True)
            num_features = self.encoder.num_features
        self.head = nn.Sequential(
            nn.Linear(num_features, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, num_actions)
        )

    def forward(self, obs: Tensor) -> Tensor:
        """obs [B, ...] -> Q-values [B, A]."""
        return self.head(self.encoder(obs))

    def player(self, config: Mapping[str, Any], device: torch.device) -> players.Player:
        """How enjoy.py and evaluate.py play it."""
        return players.GreedyPlayer(self, device, config["eval_epsilon"])


class Agent:
    """The network, its optimiser and the rollout they learn from."""

    def __init__(self, config: Config, spaces: Spaces, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.network = models.place(QNetwork(spaces.obs_shape, spaces.num_actions, config.hidden), device)
        self.optimiser = torch.optim.RAdam(self.network.parameters(), config.lr)
        self.rollout = Rollout.allocate(config.rollout_steps, config.num_envs, spaces, device)
        self.means = Means()

    def player(self) -> players.Player:
        """Plays a copy of the network, so that training cannot notice an evaluation."""
        return copy.deepcopy(self.network).eval().player(self.config.values(), self.device)


@torch.no_grad()
def collect(agent: Agent, vector_env: VectorEnv, step: int) -> list[tuple[int, Game]]:
    """Fills the rollout epsilon-greedily. Its `values` are max_a Q(s, a). Returns the games that ended."""
    config = agent.config
    rollout = agent.rollout
    epsilon = schedules.linear(1.0, config.epsilon_end, step, config.epsilon_steps)
    rollout.begin(vector_env.obs)
    for t, uniform in enumerate(rollout.uniform()):
        best_q, best_actions = agent.network(rollout.obs.all[t]).max(1)
        random_actions = upload(rollout.random_actions(vector_env.spaces), agent.device)
        rollout.values[t, :, 0] = best_q
        rollout.actions[t] = torch.where(uniform < epsilon, random_actions, best_actions)
        steps = vector_env.step(rollout.actions[t].cpu().numpy())
        rollout.add(t, vector_env.groups[0], steps)
        cut = np.flatnonzero(steps.truncated)
        if len(cut):  # by a time limit, so the game would have gone on
            rollout.final_values[t, cut] = agent.network(upload(steps.final_obs[cut], agent.device)).amax(1)
    rollout.values[-1, :, 0] = agent.network(rollout.obs.all[-1]).amax(1)
    agent.means.add({"policy/epsilon": epsilon, "q/mean": rollout.values})
    return rollout.finish()


def lambda_returns(config: Config, rollout: Rollout) -> Tensor:
    """[T, B] The targets of Peng's Q(lambda).

    G_t = reward_t + discount_t * (lambda * G_(t+1) + (1 - lambda) * max_a Q(s_(t+1), a))
    """
    rewards = rollout.rewards.clamp(-1, 1) if envs.clips(config.env, config.clip_rewards) else rollout.rewards
    rewards = config.reward_scale * rewards + config.gamma * rollout.final_values
    discounts = config.gamma * ~rollout.starts[1:]
    best_q = rollout.values[..., 0]
    return best_q[:-1] + returns.advantages(rewards, discounts, best_q, config.q_lambda)


def update(agent: Agent, step: int) -> None:
    """Minimises (Q(s, a) - G)^2 / 2 on the rollout."""
    config = agent.config
    rollout = agent.rollout
    targets = lambda_returns(config, rollout).flatten()
    lr = schedules.linear(config.lr, 0.0, step, config.total_steps) if config.lr_decay else config.lr
    optimisers.set_lr(agent.optimiser, lr)
    for _ in range(config.epochs):
        plan = minibatches.plan(
            config.rollout_steps, config.num_envs, config.minibatches, shuffle=True, recurrent=False
        )
        for indices in upload(plan.flatten(1), agent.device):
            q = agent.network(rollout.obs.take(indices))
            taken = q.gather(1, rollout.actions.flatten()[indices, None])[:, 0]
            loss = (taken - targets[indices]).square().mean() / 2
            agent.optimiser.zero_grad()
            loss.backward()
            norm = optimisers.clip_gradients(agent.network.parameters(), config.max_grad_norm)
            agent.optimiser.step()
            agent.means.add({"loss/total": loss, "optimiser/grad_norm": norm, "optimiser/lr": lr})


def train(config: Config, run_dir: Path | None = None) -> Path:
    """Trains, or continues the run in `run_dir`, and returns the run folder."""
    utils.set_up_threads(config.threads)
    device = utils.pick_device(config.device)
    random = utils.Randomness(config.seed, device)
    factory = envs.factory(config.env, config)
    spaces = probe(factory)
    spaces.require_discrete(config.env)
    with Launch("pqn", config, run_dir, device) as launch:
        agent = Agent(config, spaces, device)
        vector_env = launch.start_envs(factory)
        vector_env.reset(env_seeds(config.seed, config.num_envs))
        parts: dict[str, Any] = {"network": agent.network, "optimiser": agent.optimiser, "means": agent.means}
        parts |= {"envs": vector_env, "random": random}  # all that a resumed run needs
        run = launch.open_run(parts, {"network": agent.network.init_kwargs}, utils.device_name(device))
        run.announce(envs.describe(config.env, config), agent.rollout.footprint)
        run.start_training()
        while run.active:
            if run.due(config.log_steps, config.eval_steps):
                evaluation.evaluate_if_due(run, agent.player, factory)
                run.log(agent.means.take())
            else:
                games = collect(agent, vector_env, run.step)
                update(agent, run.step)
                run.add_games((run.step + offset, game) for offset, game in games)
                run.advance(config.num_envs * config.rollout_steps)
            run.save_if_due()
    return run.dir


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status(), signals.exiting_cleanly():
        config, run_dir = command_line.parse_trainer(Config, "pqn", PRESETS, argv, __doc__)
        train(config, run_dir)


if __name__ == "__main__":
    main()
