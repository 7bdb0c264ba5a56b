"""Search for a route through a hard game, then teach a policy to follow it from pixels.

Training restores saved emulator states, which RND and DQN do not. Scores come from whole games with no such help.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import utils  # before torch

# isort: split
import numpy as np
import torch
from torch import Tensor

import envs
import models
from atarilab import compat, launcher
from atarilab.config.settings import ADJUSTABLE, Count, Fraction, NonNegative, Positive, PositiveCount
from atarilab.environments import games, rooms
from atarilab.environments.vector import Spaces, VectorEnv, env_seeds, probe
from atarilab.errors import UsageError, exit_status, note
from atarilab.learning import minibatches, optimisers, policy_losses, ppo, returns, schedules
from atarilab.learning.means import Means
from atarilab.learning.rollout import Observations, Rollout
from atarilab.learning.transfer import upload
from atarilab.logs.route_map import RouteMap
from atarilab.playing import evaluation, players
from atarilab.routes import settings
from atarilab.routes.curriculum import Curriculum
from atarilab.routes.finding import Finder
from atarilab.routes.practice import Practice
from atarilab.routes.tracking import TrackedGame
from atarilab.runs import checkpoints, command_line, folder
from atarilab.runs.config import EvaluationConfig
from atarilab.runs.launch import Launch
from atarilab.runs.run import Run
from atarilab.system import signals

PRESETS = launcher.scripts_folder() / "configs" / "route"
_IMITATION_BATCH = 32
_SMOOTHING = 0.1
_STARTS_EACH = 6  # queued in an environment for a rollout


@dataclasses.dataclass(frozen=True)
class Config(settings.RouteConfig, models.EncoderConfig, envs.EnvConfig, EvaluationConfig):
    """Settings of the search, and of learning its route."""

    env: str = "montezuma_revenge"
    """An Atari game in any spelling (pitfall, ALE/Pitfall-v5, PitfallNoFrameskip-v4)."""
    total_steps: Annotated[PositiveCount, ADJUSTABLE] = 10_000_000
    """Steps of searching, shortening and practising together. The learning rate falls to 0 at this step."""
    num_envs: PositiveCount = 16
    """Environments played side by side, in both phases."""
    log_steps: Annotated[PositiveCount, ADJUSTABLE] = 20_000
    """Steps between log points."""
    eval_steps: Annotated[Count, ADJUSTABLE] = 250_000
    """Steps between evaluations, which give the only scores. There is one at the end, and with 0 no other."""

    encoder: models.EncoderName = "small"
    """The policy's convolutions, from the table in models.py: small, nature, rnd, der, tiny or impala."""
    imitation_updates: Count = 1000
    """Updates on the route's actions alone, before any practice."""
    imitation_weight: NonNegative = 0.02
    """Weight of that loss during practice. It falls with the learning rate."""
    rollout_steps: PositiveCount = 64
    """Steps of each environment between updates."""
    epochs: PositiveCount = 3
    """Passes over each rollout."""
    minibatches: PositiveCount = 4
    """Optimiser steps per pass."""
    lr: Positive = 5e-4
    """Adam's learning rate at the start of practice."""
    max_grad_norm: NonNegative = 0.5
    """Clip the norm of the whole gradient to this. 0 means no clipping."""
    clip_range: Positive = 0.2
    """How far PPO lets the probability ratio move from 1."""
    entropy_weight: NonNegative = 0.005
    """Weight of the policy's entropy. It falls with the learning rate."""
    value_weight: NonNegative = 0.5
    """Weight of the value's mean squared error."""
    gamma: Fraction = 0.98
    """Discount."""
    gae_lambda: Fraction = 0.9
    """Lambda of the advantages."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cells == "ram" and games.atari_game(self.env) not in (rooms.MAPPED_GAME, None):
            raise UsageError(f"--cells ram has a map of {rooms.MAPPED_GAME} only. Use --cells screen.")
        if self.life_loss_terminal:
            raise UsageError("--life-loss-terminal means nothing here, as a lost life always ends an attempt. Drop it.")
        finding = self.search_steps + self.shorten_steps
        if finding >= self.total_steps:
            raise UsageError(
                f"--search-steps and --shorten-steps take up to {finding:,}. Raise --total-steps above that."
            )
        minibatches.check(self.rollout_steps, self.num_envs, self.minibatches, recurrent=False)


class Agent:
    """The policy, and its two lessons: the route's actions, and its own rollouts."""

    def __init__(self, config: Config, spaces: Spaces, device: torch.device) -> None:
        self.config = config
        self.device = device
        policy = models.PpoPolicy(
            spaces.obs_shape,
            spaces.num_actions,
            encoder=config.encoder,
            recurrent=False,
            heads="linear",
            streams=1,
            pad_frames=config.pad_frames,
        )
        self.policy = models.place(policy, device)
        self.optimiser = optimisers.Adam(policy.parameters(), config.lr, eps=1e-5)
        self.rollout = Rollout.allocate(config.rollout_steps, config.num_envs, spaces, device)

    def player(self) -> players.Player:
        """Plays a copy of the policy, so that training cannot notice an evaluation."""
        return copy.deepcopy(self.policy).eval().player(self.config.values(), self.device)

    def forward(self, obs: Tensor) -> models.PolicyOutput:
        """The policy on obs [B, ...], as one time step. It has no memory, so it needs no state."""
        return self.policy(obs[None], self.rollout.first_state, self.rollout.starts)

    def show(self, obs: np.ndarray, actions: bytes) -> None:
        """Takes the route's observations [N, ...], and the action taken in each."""
        self._shown = Observations(1, len(obs), obs.shape[1:], self.device)
        self._shown.all[0] = upload(obs, self.device)
        self._answers = upload(torch.tensor(list(actions)), self.device)

    def imitation_loss(self) -> Tensor:
        """Cross-entropy with smoothed labels, on a random batch from the route."""
        rows = upload(torch.randint(len(self._answers), (_IMITATION_BATCH,)).sort().values, self.device)
        distribution: Any = self.forward(self._shown.take(rows)).distribution
        log_probs = distribution.log_probs[0]
        return torch.nn.functional.cross_entropy(log_probs, self._answers[rows], label_smoothing=_SMOOTHING)

    def step(self) -> Tensor:
        """Applies the gradients, and returns their norm."""
        norm = optimisers.clip_gradients(self.policy.parameters(), self.config.max_grad_norm)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return norm


class Student:
    """Learns the finder's route, once that is final."""

    def __init__(self, agent: Agent, finder: Finder, vector_env: VectorEnv, random: np.random.Generator) -> None:
        self.agent = agent
        self.finder = finder
        self.vector_env = vector_env
        self.random = random
        self.config = agent.config
        self.curriculum: Curriculum | None = None
        self.imitations_left = self.config.imitation_updates
        self.first_step = 0
        self.means = Means()
        self.reached: list[int] = []
        """The furthest waypoint of each game in the last evaluation."""

    @property
    def practising(self) -> bool:
        """Whether the search, the shortening and the first imitation are behind it."""
        return self.curriculum is not None and not self.imitations_left

    def begin(self, step: int) -> None:
        """Starts the first attempts."""
        self.first_step = step
        self._deal(self._take_route())
        self.vector_env.reset(env_seeds(self.config.seed, self.vector_env.num_envs))

    def _take_route(self) -> Curriculum:
        actions = self.finder.actions
        steps = self.finder.steps
        self.curriculum = Curriculum(actions, steps, self.config.own_starts)
        self.agent.show(np.stack([step.obs for step in steps[:-1]]), actions[1:])
        self.vector_env.call("follow", [(self.curriculum.course,)] * self.vector_env.num_envs)
        return self.curriculum

    def _deal(self, curriculum: Curriculum) -> None:
        count = self.vector_env.num_envs
        starts = curriculum.deal(_STARTS_EACH * count, self.random)
        self.vector_env.call("queue", [(starts[first::count],) for first in range(count)])

    def imitate(self) -> None:
        """One of the updates that come before practice."""
        self.agent.imitation_loss().backward()
        self.agent.step()
        self.imitations_left -= 1

    def practise(self, step: int) -> int:
        """One rollout and its update. Returns the steps that it took."""
        assert self.curriculum is not None
        collect(self.agent, self.vector_env)
        for outcomes, reached in self.vector_env.call("report"):
            self.curriculum.absorb(outcomes, reached)
        self._deal(self.curriculum)
        left = schedules.linear(1.0, 0.0, step - self.first_step, self.config.total_steps - self.first_step)
        self.means.add(update(self.agent, left))
        return self.agent.rollout.rewards.numel()

    def evaluate_if_due(self, run: Run, make_game: Callable[[], Any]) -> None:
        """Plays whole games from the true start, the only ones that are scored, and maps the route for the report."""
        assert self.curriculum is not None
        course = self.curriculum.course
        make_tracked = functools.partial(TrackedGame, make_game, self.finder.kit, course)
        played = evaluation.evaluate_if_due(run, self.agent.player, make_tracked, as_episodes=True)
        if played:
            self.reached = [game.waypoint or 0 for game in played]
            self.means.add({"eval/route_share": np.divide(self.reached, max(course.end, 1))})
        RouteMap.of(self.finder, self.curriculum, self.reached).write(run.dir)

    def pop_metrics(self) -> dict[str, float]:
        """What has happened since the last log point."""
        return self.means.take() | (self.curriculum.metrics() if self.curriculum else {})

    def state_dict(self) -> dict[str, Any]:
        curriculum = self.curriculum and self.curriculum.state_dict()
        counts = [self.imitations_left, self.first_step]
        return {"curriculum": curriculum, "counts": counts, "means": self.means.state_dict(), "reached": self.reached}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.imitations_left, self.first_step = state["counts"]
        self.means.load_state_dict(state["means"])
        self.reached = state.get("reached", [])
        if state["curriculum"]:
            self._take_route().load_state_dict(state["curriculum"])


@torch.no_grad()
def collect(agent: Agent, vector_env: VectorEnv) -> None:
    """Fills the rollout."""
    rollout = agent.rollout
    rollout.begin(vector_env.obs)
    for t, uniform in enumerate(rollout.uniform()):
        output = agent.forward(rollout.obs.all[t])
        actions = output.distribution.sample(uniform[None])
        rollout.values[t] = output.values[0]
        rollout.actions[t] = actions[0]
        rollout.log_probs[t] = output.distribution.log_prob(actions)[0]
        steps = vector_env.step(actions[0].cpu().numpy())
        rollout.add(t, vector_env.groups[0], steps)
        cut = np.flatnonzero(steps.truncated)
        if len(cut):
            rollout.final_values[t, cut] = agent.forward(upload(steps.final_obs[cut], agent.device)).values[0, :, 0]
    rollout.values[-1] = agent.forward(rollout.obs.all[-1]).values[0]


def policy_loss(agent: Agent, batch: ppo.Batch, left: float) -> dict[str, Tensor]:
    """The mean of "loss/total" is minimised, and the mean of every entry is logged.

    loss = clipped surrogate + value_weight * (V - return)^2 - left * entropy_weight * entropy
    """
    config = agent.config
    output = agent.forward(batch.obs[0])
    log_probs = output.distribution.log_prob(batch.actions)
    surrogate = policy_losses.ppo(log_probs, batch.log_probs, batch.advantages, config.clip_range)
    entropy = output.distribution.entropy()
    value_error = (output.values - batch.returns)[..., 0].square()
    loss = surrogate.loss + config.value_weight * value_error - left * config.entropy_weight * entropy
    return {"loss/total": loss, "loss/value_ext": value_error, "policy/entropy": entropy, **surrogate.metrics()}


def update(agent: Agent, left: float) -> dict[str, Tensor | float]:
    """PPO and imitation on the rollout, with the share `left` of the practice still to come. Returns means."""
    config = agent.config
    rollout = agent.rollout
    values = rollout.values[..., 0]
    rewards = rollout.rewards + config.gamma * rollout.final_values
    discounts = config.gamma * ~rollout.starts[1:]
    advantages = returns.advantages(rewards, discounts, values, config.gae_lambda)
    value_targets = advantages + values[:-1]
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)

    def imitation_losses(_minibatch: Tensor) -> Iterator[ppo.AuxiliaryLoss]:
        if config.imitation_weight:
            yield ppo.AuxiliaryLoss("loss/imitation", agent.imitation_loss(), weight=left * config.imitation_weight)

    optimisers.set_lr(agent.optimiser, left * config.lr)
    updater = ppo.Updater(
        rollout,
        loss=lambda batch: policy_loss(agent, batch, left),
        optimiser=agent.optimiser,
        epochs=config.epochs,
        num_minibatches=config.minibatches,
        max_grad_norm=config.max_grad_norm,
        auxiliary_losses=imitation_losses,
    )
    metrics = updater.update(advantages, value_targets[..., None])
    return metrics | {
        "practice/reward": rollout.rewards.mean(),
        "value/mean_ext": values.mean(),
        "value/explained_variance_ext": returns.explained_variance(values[:-1], value_targets),
    }


def train(config: Config, run_dir: Path | None = None) -> Path:
    """Trains, or continues the run in `run_dir`, and returns the run folder."""
    config = folder.with_former_settings(config, run_dir)
    utils.set_up_threads(config.threads)
    device = utils.pick_device(config.device)
    random = utils.Randomness(config.seed, device)
    planning = np.random.default_rng(config.seed)
    make_game = envs.factory(config.env, config)
    spaces = probe(make_game)
    if not games.atari_game(config.env):
        raise UsageError(
            f"{config.env} is no Atari game, and the search needs the emulator's states. Use train_rnd.py."
        )
    clip = envs.clips(config.env, config.clip_rewards)
    make_practice = functools.partial(Practice, make_game, settings.RouteConfig.subset_of(config.values()), clip)
    with Launch("route", config, run_dir, device) as launch:
        agent = Agent(config, spaces, device)
        game = launch.enter_context(contextlib.closing(make_game()))
        vector_env = launch.start_envs(make_practice)
        seeds = env_seeds(config.seed, config.num_envs)
        vector_env.reset(seeds)
        game.reset(seed=seeds[0])
        finder = Finder(config, game, vector_env, planning)
        student = Student(agent, finder, vector_env, planning)
        parts: dict[str, Any] = {"policy": agent.policy, "optimiser": agent.optimiser, "finder": finder}
        parts |= {"student": student, "pool": vector_env, "random": random}
        run = launch.open_run(parts, {"policy": agent.policy.init_kwargs}, utils.device_name(device))
        run.announce(envs.describe(config.env, config), agent.rollout.footprint)
        run.start_training()
        while run.active:
            if run.due(config.log_steps, config.eval_steps):
                if student.practising:
                    student.evaluate_if_due(run, make_game)
                run.log(finder.metrics() | student.pop_metrics())
            elif not finder.done:
                steps = finder.play_round()
                run.advance(steps, activity=finder.summary())
            elif not student.curriculum:
                student.begin(run.step)
            elif student.imitations_left:
                student.imitate()
                run.advance(0, activity=f"imitating: {student.imitations_left:,} updates left")
            else:
                steps = student.practise(run.step)
                run.advance(steps, activity="practising")
            run.save_if_due()
        if run.finished and not student.practising:
            note("the steps ran out before the policy had learned anything. Raise --total-steps to go on.")
    return run.dir


def network_settings(checkpoint: checkpoints.Checkpoint) -> dict[str, Any]:
    """For --init-from: the settings that give the policy in a checkpoint of this script."""
    names = ("frame_size", "frame_stack", "encoder") if "search_steps" in checkpoint.config else ()
    return {name: checkpoint.config[name] for name in names}


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status(), signals.exiting_cleanly():
        config, run_dir = command_line.parse_trainer(Config, "route", PRESETS, argv, __doc__, network_settings)
        train(config, run_dir)


compat.keep_released_names(globals())

if __name__ == "__main__":
    main()
