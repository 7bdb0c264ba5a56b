"""Train A3C (Mnih et al., 2016): workers that each play their own games, and update shared weights without locks.

With no preset, this runs the paper's settings, which need 16 cores. On a few cores, start with --config fast.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import utils  # before torch

# isort: split
import numpy as np
import torch
from torch import Tensor

import envs
import models
from atarilab import compat, launcher
from atarilab.config.settings import ADJUSTABLE, Fraction, NonNegative, Positive, PositiveCount, Range
from atarilab.environments.games import Game
from atarilab.environments.vector import WARM_UP, Spaces, VectorEnv, env_seeds, probe
from atarilab.errors import RunError, UsageError, exit_status
from atarilab.learning import footprints, hogwild, optimisers, returns, schedules
from atarilab.learning.means import Means
from atarilab.learning.rollout import Observations
from atarilab.learning.transfer import upload
from atarilab.learning.workers import WorkerError, WorkerGroup, WorkerLink
from atarilab.playing import evaluation, players
from atarilab.runs import command_line, folder
from atarilab.runs.config import EvaluationConfig
from atarilab.runs.launch import Launch
from atarilab.runs.run import Run
from atarilab.system import signals

PRESETS = launcher.scripts_folder() / "configs" / "a3c"
CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Config(models.EncoderConfig, envs.ClassicEnvConfig, EvaluationConfig):
    """Settings of A3C."""

    total_steps: Annotated[PositiveCount, ADJUSTABLE] = 80_000_000
    """Agent actions to train for, over all workers. Each worker finishes the segment that it is in."""
    device: Annotated[str, ADJUSTABLE] = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto is the CPU: on a GPU, every worker would hold a context of its own, and copy
    all weights and gradients through the host for each segment."""
    workers: PositiveCount = 16
    """Processes that play and learn, with one thread each."""
    envs_per_worker: PositiveCount = 1
    """Games that each worker plays side by side. Its loss is the mean over them."""
    t_max: PositiveCount = 5
    """Steps of each game in a segment. The loss is the sum over them."""

    policy: Literal["ff", "lstm"] = "ff"
    """Feed-forward, or with an LSTM of 256 cells."""
    encoder: models.EncoderName = "small"
    """The convolutions, from the table in models.py: small, nature, rnd, der, tiny or impala."""
    whiten_obs: bool = False
    """Standardise each pixel by its statistics under random play, instead of dividing it by 255."""
    warmup_steps: Annotated[int, Range(1, 10**7)] = 2048
    """Random steps that give those statistics."""
    whiten_clip: Positive = 5.0
    """Whitened pixels are clipped to plus or minus this."""

    gamma: Fraction = 0.99
    """Discount."""
    gae_lambda: Fraction = 1.0
    """Lambda of the advantages and value targets. 1 gives the paper's n-step returns."""
    entropy_weight: NonNegative = 0.01
    """Weight of the policy's entropy."""
    value_weight: NonNegative = 0.25
    """Weight of the value's squared error."""
    optimiser: Literal["rmsprop", "adam"] = "rmsprop"
    """Either one's statistics are shared by all workers."""
    lr: Positive = 7e-4
    """Learning rate."""
    lr_decay: bool = True
    """Lower the learning rate linearly to 0 at total_steps."""
    rmsprop_eps: Positive = 0.1
    """RMSProp's epsilon, which is inside the root."""
    rmsprop_decay: Fraction = 0.99
    """Decay of RMSProp's average."""
    adam_eps: Positive = 1e-5
    """Adam's epsilon."""
    max_grad_norm: NonNegative = 40.0
    """Clip the norm of the whole gradient to this. 0 means no clipping."""

    hang_seconds: Annotated[Positive, ADJUSTABLE] = 300.0
    """A worker that finishes no segment for this long ends the run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deterministic:
            raise UsageError("A3C's workers race by design, so no run repeats. Drop --deterministic.")

    @property
    def side_by_side(self) -> int:
        return self.workers * self.envs_per_worker


def build(config: Config, spaces: Spaces) -> tuple[models.A3cPolicy, torch.optim.Optimizer]:
    """The network, on the CPU, and its optimiser."""
    frame_shape = envs.frame_shape(config.env, config, spaces.obs_shape)
    policy = models.A3cPolicy(
        spaces.obs_shape,
        spaces.num_actions,
        encoder=config.encoder,
        lstm=config.policy == "lstm",
        whitening={"frame_shape": frame_shape, "clip": config.whiten_clip} if config.whiten_obs else None,
        continuous=spaces.continuous,
        pad_frames=config.pad_frames,
        layout=spaces.layout,
        action_sizes=spaces.action_sizes,
    )
    weights = models.place(policy, CPU).parameters()
    if config.optimiser == "adam":
        return policy, optimisers.Adam(weights, config.lr, config.adam_eps).allocated()
    if config.fast_kernels and config.rmsprop_decay < 1:
        return policy, optimisers.FusedRMSprop(weights, config.lr, config.rmsprop_eps, config.rmsprop_decay)
    return policy, optimisers.RMSprop(weights, config.lr, config.rmsprop_eps, config.rmsprop_decay, centred=False)


class Segment(NamedTuple):
    """T <= t_max steps of a worker's B games."""

    obs: Tensor
    """[T + 1, B, ...]"""
    starts: Tensor
    """[T + 1, B] The observation opens an episode."""
    first_state: Tensor
    actions: Tensor
    rewards: Tensor
    """[T, B] At a time limit, these include the discounted value of the true last observation."""
    games: list[Game]


class Worker:
    """Plays with its own copy of the network, and applies its gradients to the shared one."""

    def __init__(
        self, config: Config, shared: hogwild.SharedModel, vector_env: VectorEnv, device: torch.device
    ) -> None:
        self.config = config
        self.vector_env = vector_env
        self.device = device
        self.clips = envs.clips(config.env, config.clip_rewards)
        self.shared, self.optimiser = build(config, vector_env.spaces)
        shared.attach(self.shared, self.optimiser)
        self.local = models.place(copy.deepcopy(self.shared), device)
        self.weights = list(self.local.parameters())
        self.pairs = list(zip(self.weights, self.shared.parameters(), strict=True))
        self.buffer_pairs = hogwild.moving_buffers(self.local, self.shared)
        self.observations = Observations(config.t_max + 1, vector_env.num_envs, vector_env.obs_shape, device)
        self.obs = self.observations.all
        self.state = torch.zeros(vector_env.num_envs, self.local.state_size, device=device)
        self.starts = torch.ones(vector_env.num_envs, dtype=torch.bool, device=device)

    @torch.no_grad()
    def play(self) -> Segment:
        """Copies the shared weights, and plays `t_max` steps. A lone game's segment also ends with its episode."""
        for local, shared in self.pairs:
            local.copy_(shared)
        config = self.config
        device = self.device
        first_state = self.state
        starts = [self.starts]
        actions = []
        rewards = []
        games = []
        self.observations.put(0, self.vector_env.obs)
        action_shape = self.vector_env.spaces.action_shape
        uniforms = upload(torch.rand(config.t_max, 1, self.vector_env.num_envs, *action_shape), device)
        for t, uniform in enumerate(uniforms):
            output = self.local(self.obs[t : t + 1], self.state, self.starts[None])
            actions.append(output.distribution.sample(uniform)[0].cpu())
            steps = self.vector_env.step(actions[-1].numpy())
            ended = steps.terminated | steps.truncated
            self.observations.put(t + 1, steps.obs)
            self.state = output.state
            self.starts = upload(ended, device)
            rewards.append(steps.rewards.clip(-1, 1) if self.clips else steps.rewards.copy())
            if steps.truncated.any():
                final = self.local(upload(steps.final_obs, device)[None], self.state, torch.zeros_like(starts[0])[None])
                rewards[-1][steps.truncated] += config.gamma * final.values[0, :, 0].cpu().numpy()[steps.truncated]
            starts.append(self.starts)
            games += [game for _, game in steps.games]
            if len(ended) == 1 and ended[0]:
                break
        taken = upload(torch.stack(actions), device)
        earned = upload(np.stack(rewards), device)
        return Segment(self.obs[: len(starts)], torch.stack(starts), first_state, taken, earned, games)

    def update(self, segment: Segment, step: int) -> dict[str, float]:
        """Backpropagates through the local network, and steps the shared one. Other workers may be doing the same."""
        config = self.config
        for weight in self.weights:
            weight.grad = None
        terms = segment_loss(config, self.local, segment)
        terms["loss/total"].backward()
        terms["optimiser/grad_norm"] = optimisers.clip_gradients(self.weights, config.max_grad_norm)
        means = Means()
        means.add(terms)
        metrics = means.take()
        if not math.isfinite(metrics["loss/total"] + metrics["optimiser/grad_norm"]):
            raise FloatingPointError("the loss or its gradient is not finite, so it was not applied")
        for local, shared in self.pairs:
            shared.grad = None if local.grad is None else local.grad.cpu()
        optimisers.set_lr(self.optimiser, learning_rate(config, step))
        self.optimiser.step()
        for local_buffer, shared_buffer in self.buffer_pairs:
            shared_buffer.copy_(local_buffer)
        return metrics


def segment_loss(config: Config, policy: models.A3cPolicy, segment: Segment) -> dict[str, Tensor]:
    """The entry "loss/total" is minimised, and the mean of every entry is logged.

    loss = sum_t (-log pi(a_t) * A_t + value_weight * (return_t - V_t)^2 - entropy_weight * entropy_t), averaged over
    the games. A term that is added to `total` may be a value for each step [T, B], or a mean over them.
    """
    output = policy(segment.obs, segment.first_state, segment.starts)  # its last state is dropped: that obs comes again
    values = output.values[..., 0]
    distribution = output.distribution.first(len(segment.actions))
    discounts = config.gamma * ~segment.starts[1:]
    advantages = returns.advantages(segment.rewards, discounts, values.detach(), config.gae_lambda)
    policy_loss = -distribution.log_prob(segment.actions) * advantages
    value_loss = (advantages + values[:-1].detach() - values[:-1]).square()
    entropy = distribution.entropy()
    total = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
    return {
        "loss/total": total.sum(0).mean(),
        "loss/policy": policy_loss.mean(),
        "loss/value_ext": value_loss.mean(),
        "policy/entropy": entropy.mean(),
        "value/mean_ext": values[:-1].mean(),
    }


def learning_rate(config: Config, step: int) -> float:
    """The rate at the run's `step`, which counts all workers."""
    return schedules.linear(config.lr, 0.0, step, config.total_steps) if config.lr_decay else config.lr


def work(link: WorkerLink, config: Config, shared: hogwild.SharedModel, first_step: int) -> None:
    """A worker process's life. A continued run starts fresh games, from seeds that it has not used."""
    utils.set_up_threads(1)
    device = utils.pick_device(config.device, prefer_cpu=True)
    count = config.envs_per_worker
    first = (first_step * config.workers + link.index) * (count + 1)
    own_seed, *game_seeds = env_seeds(config.seed, count + 1, first=first)
    utils.Randomness(own_seed % 2**63, device)
    with VectorEnv(envs.factory(config.env, config), count, num_processes=1) as vector_env:
        vector_env.reset(game_seeds)
        worker = Worker(config, shared, vector_env, device)
        for _ in link.turns():
            segment = worker.play()
            metrics = worker.update(segment, link.step)
            link.add(segment.rewards.numel(), segment.games, metrics)


class Owner:
    """The process that logs, evaluates and saves. Its network and optimiser hold snapshots of the shared ones."""

    def __init__(self, config: Config, spaces: Spaces, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.factory = envs.factory(config.env, config)
        self.policy, self.optimiser = build(config, spaces)
        self.means = Means()
        self.parts: dict[str, Any] = {"policy": self.policy, "optimiser": self.optimiser, "means": self.means}

    def warm_up(self, go_on: Callable[[], bool] = lambda: True) -> None:
        """Gives a new policy's normaliser its statistics, which then stay as they are. If stopped, it keeps none."""
        if self.policy.obs_normaliser is None or self.policy.obs_normaliser.count >= 1:
            return
        obs_normaliser = copy.deepcopy(self.policy.obs_normaliser)
        random = np.random.default_rng(self.config.seed)
        with VectorEnv(self.factory, 1) as vector_env:
            vector_env.reset(env_seeds(self.config.seed, 1, WARM_UP))
            for action in vector_env.spaces.random_actions(self.config.warmup_steps, random):
                if not go_on():
                    return
                obs_normaliser.observe(torch.from_numpy(vector_env.step(action).obs))
        self.policy.obs_normaliser.load_state_dict(obs_normaliser.state_dict())

    @contextlib.contextmanager
    def employing(self, run: Run) -> Iterator[WorkerGroup]:
        """Starts the workers, and ends them however the block ends. If one fails, what they have learned is saved."""
        self.shared = hogwild.SharedModel(self.policy, self.optimiser)
        config = self.config
        try:
            with WorkerGroup(
                config.workers, run.step, config.hang_seconds, work, config, self.shared, run.step
            ) as workers:
                while run.active and not workers.idle:
                    workers.listen()
                run.start_training()
                yield workers
        except WorkerError as error:
            self.gather(workers, run)
            run.save()
            raise RunError(f"{error}\nThe run is saved at step {run.step:,}, and --resume continues it.") from None
        self.gather(workers, run)

    def gather(self, workers: WorkerGroup, run: Run) -> None:
        """Counts what the workers have reported, and takes a snapshot."""
        for report in workers.take_reports():
            run.advance(report.steps, report.games)
            self.means.merge(report.means)
        self.shared.copy_to(self.policy, self.optimiser)

    def player(self) -> players.Player:
        """Plays a copy of the snapshot."""
        return models.place(copy.deepcopy(self.policy), self.device).eval().player(self.config.values(), self.device)


def train(config: Config, run_dir: Path | None = None) -> Path:
    """Trains, or continues the run in `run_dir`, and returns the run folder."""
    config = folder.with_former_settings(config, run_dir)
    utils.set_up_threads(config.threads)
    device = utils.pick_device(config.device, prefer_cpu=True)
    utils.Randomness(config.seed, device)
    factory = envs.factory(config.env, config)
    spaces = probe(factory)
    with Launch("a3c", config, run_dir, device) as launch:
        owner = Owner(config, spaces, device)
        footprint = footprints.require_workers(config, spaces.obs_shape, owner.policy, device)
        who = "1 worker" if config.workers == 1 else f"{config.workers} workers"
        where = f"{who} on {utils.device_name(device, threads=1)}"
        run = launch.open_run(owner.parts, {"policy": owner.policy.init_kwargs}, where)
        run.announce(envs.describe(config.env, config), footprint)
        owner.warm_up(lambda: run.active)
        if not run.active:
            return run.dir
        workers = launch.enter_context(owner.employing(run))
        while run.active:
            limit = run.next_multiple(config.eval_steps)  # the workers idle there, during an evaluation
            workers.allow(limit)
            workers.listen()
            owner.gather(workers, run)
            settled = run.step < limit or workers.idle
            if settled and run.due(config.log_steps, config.eval_steps):
                evaluation.evaluate_if_due(run, owner.player, factory)
                run.log(owner.means.take() | {"optimiser/lr": learning_rate(config, run.step)})
            run.save_if_due()
    return run.dir


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status(), signals.exiting_cleanly():
        config, run_dir = command_line.parse_trainer(Config, "a3c", PRESETS, argv, __doc__)
        train(config, run_dir)


compat.keep_released_names(globals())

if __name__ == "__main__":
    main()
