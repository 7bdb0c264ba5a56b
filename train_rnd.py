"""Train PPO with the random network distillation bonus (Burda et al., 2018).

With no preset, this runs the paper's settings, which need a GPU. On a CPU, start with --config laptop.
"""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import utils  # before torch

# isort: split
import numpy as np
import torch
from torch import Tensor

import envs
import models
from atarilab.config.settings import ADJUSTABLE, Count, Fraction, NonNegative, Positive, PositiveCount, Range, Switch
from atarilab.environments.games import Game
from atarilab.environments.vector import TRAINING, WARM_UP, Spaces, Steps, VectorEnv, env_seeds, probe
from atarilab.errors import UsageError, exit_status
from atarilab.exploration import catalogue
from atarilab.exploration.on_policy import RolloutBonus
from atarilab.exploration.settings import BonusConfig
from atarilab.learning import memory, minibatches, normalisers, optimisers, policy_losses, returns, schedules
from atarilab.learning.ranks import SOLO, GatheredVectorEnv, Ranks, joining, launched
from atarilab.learning.rollout import Observations, Rollout
from atarilab.learning.transfer import upload
from atarilab.logs import progress
from atarilab.runs import checkpoints, command_line
from atarilab.runs.config import RunConfig
from atarilab.runs.follower import Follower
from atarilab.runs.run import Run
from atarilab.system import signals

PRESETS = Path(__file__).parent / "configs" / "rnd"
STREAMS = ("ext", "int")  # the game's reward, and the bonus


@dataclasses.dataclass(frozen=True)
class Config(BonusConfig, envs.EnvConfig, RunConfig):
    """Settings of RND-PPO."""

    total_steps: Annotated[PositiveCount, ADJUSTABLE] = 491_520_000
    """Agent actions to train for, over all environments, rounded up to whole rollouts. The warm-up is extra."""
    num_envs: PositiveCount = 128
    """Environments played side by side, over all ranks."""
    rollout_steps: PositiveCount = 128
    """Steps of each environment between updates."""
    reward_scale: Positive = 1.0
    """Multiplies the rewards that are learned from, after any clipping. Returns of about 1 are learned best."""
    time_limit: Literal["bootstrap", "terminal"] = "bootstrap"
    """At the step cap, bootstrap from the last observation, or count it as death like the paper's code."""

    policy: Literal["cnn", "gru"] = "cnn"
    """Feed-forward or recurrent."""
    encoder: Literal["rnd", "nature", "small", "tiny"] = "rnd"
    """The policy's convolutions: those of the paper's code, of Nature DQN, of A3C, or for small images."""
    heads: Literal["residual", "linear"] = "residual"
    """The paper's extra layers before the actions and the values, or none."""
    whiten_obs: bool = False
    """Whiten the policy's input as RND's is, instead of dividing it by 255. Small moving objects then stand out."""
    warmup_steps: Count = 6400
    """Random steps of each environment that start the whitening statistics, if anything is whitened."""

    epochs: PositiveCount = 4
    """Passes over each rollout."""
    minibatches: PositiveCount = 4
    """Optimiser steps per pass."""
    shuffle: bool = False
    """Deal steps (for a GRU, trajectories) into minibatches at random, not whole trajectories in a fixed order."""
    lr: Positive = 1e-4
    """Adam's learning rate."""
    lr_decay: bool = False
    """Lower the learning rate linearly to 0 at total_steps."""
    adam_eps: Positive = 1e-8
    """Adam's epsilon."""
    max_grad_norm: NonNegative = 0.0
    """Clip the norm of the whole gradient to this. 0 means no clipping."""
    normalise_advantages: bool = False
    """Standardise the advantages of each minibatch."""
    clip_range: Positive = 0.1
    """How far PPO lets the probability ratio move from 1."""
    entropy_weight: NonNegative = 0.001
    """Weight of the policy's entropy."""
    value_weight: NonNegative = 0.5
    """Weight of each value head's mean squared error."""
    gae_lambda: Fraction = 0.95
    """Lambda of both streams' advantages."""
    gamma_ext: Fraction = 0.999
    """Discount of game rewards."""
    ext_weight: NonNegative = 2.0
    """Weight of the game reward's advantage."""

    bonus: str = "rnd"
    """rnd, noveld, simhash, cells, dora, or your own class as my_file.py:MyBonus. none is plain PPO."""
    gamma_int: Fraction = 0.99
    """Discount of the bonus, whose stream runs on across the ends of episodes."""
    int_weight: NonNegative = 1.0
    """Weight of the bonus's advantage."""
    bonus_memory: Count = 0
    """Steps that the bonus's normaliser remembers; 0 is all. A short memory keeps a fast-falling bonus alive."""
    predictor_share: Annotated[float, Range(0, 1, exclude_low=True)] = 0.25
    """Share of samples that train the predictor. The paper uses min(1, 32 / num_envs)."""

    overlap: Annotated[Switch, ADJUSTABLE] = "auto"
    """Step half of the games while the policy computes the other half's actions. auto: on a GPU."""
    bf16: Annotated[bool, ADJUSTABLE] = False
    """Run the policy in bfloat16, for recent GPUs. Weights, losses and the bonus stay in float32."""
    compile: Annotated[bool, ADJUSTABLE] = False
    """Compile the update's loss with torch.compile, for GPUs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        minibatches.check(self.rollout_steps, self.num_envs, self.minibatches, self.policy == "gru")


class Agent:
    """The networks, the optimiser and the rollout they learn from."""

    def __init__(self, config: Config, spaces: Spaces, device: torch.device, ranks: Ranks = SOLO) -> None:
        self.config = config
        self.device = device
        self.ranks = ranks
        obs_shape = spaces.obs_shape
        self.streams = STREAMS[:1] if config.bonus == "none" else STREAMS
        frame_shape = envs.frame_shape(config.env, config, obs_shape)
        whitening = {"frame_shape": frame_shape, "clip": config.whiten_clip}
        policy = models.PpoPolicy(
            obs_shape,
            spaces.num_actions,
            config.encoder,
            config.policy == "gru",
            config.heads,
            len(self.streams),
            whitening if config.whiten_obs else None,
            spaces.continuous,
        )
        self.policy = models.place(policy, device)
        self.parts: dict[str, checkpoints.Stateful] = {"policy": self.policy}
        self.init_kwargs = {"policy": policy.init_kwargs}
        self.parameters = list(policy.parameters())
        kept_frame = None if config.bonus == "none" else frame_shape
        sizes = config.rollout_steps, config.num_envs // ranks.world_size, obs_shape, kept_frame, len(self.streams)
        self.rollout = Rollout(*sizes, policy.state_size, device, spaces.action_shape)
        self.bonus = self.explorer = None
        if config.bonus != "none":
            choices = 0 if spaces.continuous else spaces.num_actions
            self.init_kwargs["bonus"] = catalogue.init_kwargs(config, frame_shape, choices, prefer_state=True)
            self.bonus = models.place(catalogue.build(**self.init_kwargs["bonus"]), device)
            self.explorer = RolloutBonus(self.bonus, self.rollout, config.predictor_share, ranks)
            self.bonus_scaler = normalisers.ReturnScaler(config.num_envs, config.gamma_int, config.bonus_memory).to(
                device
            )
            self.parts |= {"bonus": self.bonus, "explorer": self.explorer, "bonus_scaler": self.bonus_scaler}
            self.parameters += self.bonus.trained_parameters()
        self.parts["optimiser"] = self.optimiser = optimisers.Adam(self.parameters, config.lr, config.adam_eps)
        self.obs_normalisers = [net.obs_normaliser for net in (self.policy, self.bonus) if net and net.obs_normaliser]
        for obs_normaliser in self.obs_normalisers:
            obs_normaliser.ranks = ranks
        self.loss = torch.compile(policy_loss) if config.compile else policy_loss

    def forward(self, obs: Tensor, state: Tensor, starts: Tensor) -> models.PolicyOutput:
        """The policy on obs [T, B, ...], in the chosen precision."""
        if not self.config.bf16:
            return self.policy(obs, state, starts)
        with torch.autocast(self.device.type, torch.bfloat16):
            return self.policy(obs, state, starts)


class Actor:
    """Plays the vector env into the agent's rollout. Between rollouts it holds what the next one starts from."""

    def __init__(self, agent: Agent, vector_env: VectorEnv) -> None:
        self.agent = agent
        self.vector_env = vector_env
        self.config = agent.config
        self.ranks = agent.ranks
        self.state = torch.zeros_like(agent.rollout.first_state)
        self.starts = torch.ones(vector_env.num_envs, dtype=torch.bool, device=agent.device)
        self.warmup_left = self.config.warmup_steps if agent.obs_normalisers else 0
        self._reset()

    def _reset(self) -> None:
        purpose = WARM_UP if self.warmup_left else TRAINING
        self.vector_env.reset(self.ranks.shard(env_seeds(self.config.seed, self.config.num_envs, purpose)))

    def warm_up(self) -> None:
        """One random step whose frames start the whitening statistics. After the last, all games begin afresh."""
        spaces = self.vector_env.spaces
        shape = (self.config.num_envs, *self.vector_env.spaces.action_shape)
        actions = 2 * torch.rand(shape) - 1 if spaces.continuous else torch.randint(spaces.num_actions, shape)
        steps = self.vector_env.step(self.ranks.shard(actions).numpy())
        for obs_normaliser in self.agent.obs_normalisers:
            obs_normaliser.observe(upload(steps.obs, self.agent.device))
        self.warmup_left -= 1
        if not self.warmup_left:
            self._reset()

    @torch.no_grad()
    def collect(self) -> list[tuple[int, Game]]:
        """Fills the rollout. Returns the finished games, each with the steps of this rollout taken by then."""
        rollout = self.agent.rollout
        vector_env = self.vector_env
        length = self.config.rollout_steps
        uniform = torch.rand(length, self.config.num_envs, *vector_env.spaces.action_shape)
        uniform = upload(self.ranks.shard(uniform, 1).contiguous(), self.agent.device)
        rollout.obs.all[0] = upload(vector_env.obs, self.agent.device)
        rollout.starts[0] = self.starts
        rollout.first_state[:] = self.state
        rollout.final_values.zero_()
        games = []
        for t in range(length + 1):
            for group in vector_env.groups:  # with two groups, one is being stepped while the other is handled here
                if t > 0:
                    steps = vector_env.receive(group)
                    self._record(t - 1, group, steps)
                    games += [(t, env, self.ranks.rank, game) for env, game in steps.games]
                output = self.agent.forward(
                    rollout.obs.all[t, None, group], self.state[group], rollout.starts[t, None, group]
                )
                rollout.values[t, group] = output.values[0]
                if t < length:  # the last pass is for the bootstrap value alone, and leaves the state as it is
                    self.state[group] = output.state
                    actions = output.distribution.sample(uniform[t, None, group])
                    vector_env.send(actions[0].cpu().numpy(), group)
                    rollout.actions[t, group] = actions[0]
                    rollout.log_probs[t, group] = output.distribution.log_prob(actions)[0]
        self.starts = rollout.starts[-1].clone()
        everyones = sorted(game for theirs in self.ranks.all_gather_object(games) for game in theirs)
        return [(t * self.config.num_envs, game) for t, _, _, game in everyones]

    def _record(self, t: int, group: slice, steps: Steps) -> None:
        rollout = self.agent.rollout
        device = self.agent.device
        obs = upload(steps.obs, device)
        ended = steps.terminated | steps.truncated
        rollout.obs.all[t + 1, group] = obs
        rollout.starts[t + 1, group] = upload(ended, device)
        rollout.rewards[t, group] = upload(steps.rewards, device)
        frames = rollout.next_frames
        if frames:
            rollout.terminated[t, group] = upload(steps.terminated, device)
            frames.all[t, group] = obs[:, -frames.all.shape[2] :]
        for row in np.flatnonzero(ended).tolist():
            env = group.start + row
            final = upload(steps.final_obs[row : row + 1], device)
            if frames:
                frames.all[t, env] = final[0, -frames.all.shape[2] :]
            if steps.truncated[row] and self.config.time_limit == "bootstrap":
                going_on = torch.zeros(1, 1, dtype=torch.bool, device=device)
                output = self.agent.forward(final[None], self.state[env, None], going_on)
                rollout.final_values[t, env] = output.values[0, 0, 0]

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": self.ranks.all_gather(self.state),
            "starts": self.ranks.all_gather(self.starts),
            "warmup_left": self.warmup_left,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state.copy_(self.ranks.shard(state["state"]))
        self.starts.copy_(self.ranks.shard(state["starts"]))
        self.warmup_left = state["warmup_left"]


class Targets(NamedTuple):
    """What the update aims at. B counts the environments of all ranks."""

    advantages: Tensor
    """[T, B], both streams weighted and added."""
    returns: Tensor
    """[T, B, K]"""
    diagnostics: dict[str, Tensor | float]


@torch.no_grad()
def estimate(agent: Agent) -> Targets:
    """Computes the bonus, then each stream's advantages and returns."""
    config = agent.config
    rollout = agent.rollout
    metrics: dict[str, Tensor | float] = {}
    game_rewards = rollout.rewards.clamp(-1, 1) if envs.clips(config.env, config.clip_rewards) else rollout.rewards
    rewards = [agent.ranks.all_gather(config.reward_scale * game_rewards + config.gamma_ext * rollout.final_values, 1)]
    discounts = [agent.ranks.all_gather(config.gamma_ext * ~rollout.starts[1:], 1)]
    values = agent.ranks.all_gather(rollout.values, 1)
    if agent.bonus and agent.explorer:
        raw = agent.ranks.all_gather(agent.explorer.rewards(), 1)
        bonus = agent.bonus_scaler(raw)
        rewards.append(bonus)
        discounts.append(torch.full_like(raw, config.gamma_int))  # non-episodic: game over ends nothing
        if agent.bonus.obs_normaliser:
            agent.bonus.obs_normaliser.observe(
                rollout.obs.all[:-1].flatten(0, 1)
            )  # the bonus uses the earlier statistics
        metrics |= {f"bonus/{name}": value for name, value in agent.bonus.metrics().items()}
        metrics |= {"bonus/raw": raw.mean(), "bonus/raw_max": raw.max()}
        metrics |= {"bonus/normalised": bonus.mean(), "bonus/normalised_max": bonus.max()}
    per_stream = returns.advantages(torch.stack(rewards, -1), torch.stack(discounts, -1), values, config.gae_lambda)
    values = values[:-1]
    targets = per_stream + values
    weighted = per_stream * upload(torch.tensor([config.ext_weight, config.int_weight])[: len(rewards)], agent.device)
    sizes = weighted.abs().mean((0, 1))
    for k, name in enumerate(agent.streams):
        metrics[f"advantage/share_{name}"] = sizes[k] / sizes.sum().clamp(min=1e-30)
        metrics[f"value/mean_{name}"] = values[..., k].mean()
        metrics[f"value/explained_variance_{name}"] = returns.explained_variance(values[..., k], targets[..., k])
    return Targets(weighted.sum(-1), targets, metrics)


def policy_loss(agent: Agent, chunk: Tensor, advantages: Tensor, value_targets: Tensor) -> dict[str, Tensor]:
    """PPO's loss ("loss/total") and its parts, summed over the samples at the flat indices `chunk` [L, M]."""
    config = agent.config
    rollout = agent.rollout
    state = rollout.first_state[chunk[0] % len(rollout.first_state)]
    output = agent.forward(rollout.obs.take(chunk.T).transpose(0, 1), state, rollout.starts.flatten()[chunk])
    log_probs = output.distribution.log_prob(rollout.actions.flatten(0, 1)[chunk])
    ppo = policy_losses.ppo(log_probs, rollout.log_probs.flatten()[chunk], advantages, config.clip_range)
    entropy = output.distribution.entropy().sum()
    value_errors = (output.values - value_targets).square().sum((0, 1))  # [K]
    return {
        "loss/total": ppo.loss.sum() + config.value_weight * value_errors.sum() - config.entropy_weight * entropy,
        **{f"loss/value_{name}": value_errors[k] for k, name in enumerate(agent.streams)},
        "policy/entropy": entropy,
        **ppo.sums(),
    }


def update(agent: Agent, targets: Targets, step: int) -> dict[str, Tensor | float]:
    """Trains the policy and the predictor on the rollout, and returns means. It never waits for the device."""
    config = agent.config
    rollout = agent.rollout
    ranks = agent.ranks
    lr = schedules.linear(config.lr, 0.0, step, config.total_steps) if config.lr_decay else config.lr
    optimisers.set_lr(agent.optimiser, lr)
    if agent.explorer:
        agent.explorer.prepare()
    sums: dict[str, Any] = collections.defaultdict(float)
    count = config.epochs * config.minibatches
    norms = torch.zeros((), device=agent.device)
    value_targets = ranks.shard(targets.returns, 1).flatten(0, 1)
    for _ in range(config.epochs):
        for minibatch in minibatches.plan(
            config.rollout_steps, config.num_envs, config.minibatches, config.shuffle, config.policy == "gru"
        ):
            advantages = targets.advantages
            if config.normalise_advantages:
                deviation, mean = torch.std_mean(advantages.flatten()[upload(minibatch, agent.device)], correction=0)
                advantages = (advantages - mean) / (deviation + 1e-8)
            advantages = ranks.shard(advantages, 1).flatten()
            agent.optimiser.zero_grad()
            for chunk in minibatches.chunks(upload(ranks.shard_indices(minibatch), agent.device)):
                terms = agent.loss(agent, chunk, advantages[chunk], value_targets[chunk])
                (terms["loss/total"] / minibatch.numel()).backward()
                for name, value in terms.items():
                    sums[name] += value.detach() / minibatch.numel()
            for loss in agent.explorer.losses(minibatch) if agent.explorer else ():
                loss.backward()
                sums["loss/predictor"] += loss.detach()
            ranks.all_reduce_gradients(agent.parameters)
            norms += optimisers.clip_gradients(agent.parameters, config.max_grad_norm)
            agent.optimiser.step()
    if agent.policy.obs_normaliser:  # only now, so that the update saw the observations as the actor did
        agent.policy.obs_normaliser.observe(rollout.obs.all[:-1].flatten(0, 1))
    means = {name: total / count for name, total in ranks.all_reduce_metrics(sums).items()}
    return means | {"optimiser/grad_norm": norms / count, "optimiser/lr": lr}


def train(config: Config, run_dir: Path | None = None) -> Path:
    """Trains, or continues the run in `run_dir`, and returns the run folder. Under torchrun, the ranks share it."""
    utils.set_up_threads(config.threads)
    device = utils.pick_device(config.device)
    random = utils.Randomness(config.seed, device)
    overlap = device.type == "cuda" if config.overlap == "auto" else config.overlap == "on"
    factory = envs.factory(config.env, config)
    num_envs, left_over = divmod(config.num_envs, launched())
    if left_over:
        raise UsageError(f"--num-envs {config.num_envs} does not divide among {launched()} ranks. Change either.")
    spaces = probe(factory)
    footprint = expected_memory(config, spaces.obs_shape, num_envs, device)
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(joining(device))
        agent = Agent(config, spaces, device, ranks)
        if num_envs >= 64 and ranks.rank == 0:
            print(f"Starting    {config.num_envs} environments", flush=True)
        vector_env = stack.enter_context(VectorEnv(factory, num_envs, config.env_processes, overlap))
        actor = Actor(agent, vector_env)
        parts = {**agent.parts, "actor": actor, "pool": GatheredVectorEnv(vector_env, ranks), "random": random}
        where = f"{ranks.world_size} ranks, each like " * (ranks.world_size > 1) + utils.device_name(device)
        kind = Follower if ranks.rank else Run
        run = stack.enter_context(kind("rnd", config, run_dir, parts, agent.init_kwargs, where, ranks))
        run.announce(envs.describe(config.env, config), footprint)
        warn_if_slow(agent, config.total_steps - run.step)
        warm_up(actor, run)
        run.start_training()
        while ranks.all(run.active):
            with run.iteration():
                games = actor.collect()
                targets = estimate(agent)
                losses = update(agent, targets, run.step)
            run.add_games((run.step + offset, game) for offset, game in games)
            run.step += config.num_envs * config.rollout_steps
            run.log({**losses, **targets.diagnostics, **ranks.pop_metrics()})
            run.save_if_due()
    return run.dir


def warm_up(actor: Actor, run: Run) -> None:
    """Plays what is left of the warm-up, with a progress bar."""
    total = actor.config.warmup_steps * actor.config.num_envs
    num_envs = actor.config.num_envs
    if actor.warmup_left:
        with progress.Progress(
            "warm-up", total, total - actor.warmup_left * num_envs, silent=run.ranks.rank > 0
        ) as bar:
            while actor.warmup_left and run.ranks.all(run.active):
                actor.warm_up()
                bar.update(total - actor.warmup_left * num_envs)
                run.save_if_due()


def expected_memory(config: Config, obs_shape: Sequence[int], num_envs: int, device: torch.device) -> str:
    """An estimate for a process with `num_envs`, in words. A run that cannot fit is refused."""
    rollout = Observations.size(config.rollout_steps + 1, num_envs, obs_shape)
    samples = config.rollout_steps * num_envs
    if config.bonus != "none":
        targets = 3 * 4 * config.bonus_features * samples  # with their working copies
        rollout += rollout // envs.stack_depth(config.env, config) + targets
    activations = 11 * Observations.size(1, min(samples, minibatches.chunk_size(device)), obs_shape)
    return memory.require(rollout, "the rollout", "Lower --num-envs or --rollout-steps.", num_envs, device, activations)


@torch.no_grad()
def warn_if_slow(agent: Agent, steps_left: int) -> None:
    """Times one policy pass, and says so if the run would take this CPU a week or more."""
    if agent.device.type != "cpu" or agent.ranks.rank:
        return
    rollout = agent.rollout
    seconds = []
    obs = torch.randint(255, rollout.obs.all[:1, :32].shape, generator=torch.Generator()).to(rollout.obs.all.dtype)
    for _ in range(3):
        start = time.perf_counter()
        agent.forward(obs, rollout.first_state[:32], rollout.starts[:1, :32])
        seconds.append((time.perf_counter() - start) / obs.shape[1])
    duration = (
        steps_left / agent.ranks.world_size * min(seconds) * (2 + 3.5 * agent.config.epochs)
    )  # passes per step, from profiles
    if duration >= 7 * 86_400:
        print(
            f"Note        this run would take weeks on this CPU (roughly {progress.format_duration(duration)}). "
            "For a first run without a GPU, use --config laptop."
        )


def network_settings(checkpoint: checkpoints.Checkpoint) -> dict[str, Any]:
    """Those that give the policy in a checkpoint of this script or of train_route.py."""
    if checkpoint.algorithm not in ("rnd", "route"):
        return {}
    policy = checkpoint.init_kwargs["policy"]
    config = checkpoint.config
    names = "frame_size", "frame_stack", "policy", "whiten_obs", "whiten_clip"
    return {name: config[name] for name in names if name in config} | {n: policy[n] for n in ("encoder", "heads")}


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status(), signals.exiting_cleanly():
        train(*command_line.parse_trainer(Config, "rnd", PRESETS, argv, __doc__, network_settings))


if __name__ == "__main__":
    main()
