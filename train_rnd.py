"""Train PPO with the random network distillation bonus (Burda et al., 2018).

With no preset, this runs the paper's settings, which need a GPU. On a CPU, start with --config laptop.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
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
from atarilab.config.settings import ADJUSTABLE, Count, Fraction, NonNegative, Positive, PositiveCount, Range, Switch
from atarilab.environments import games
from atarilab.environments.games import Game
from atarilab.environments.vector import TRAINING, WARM_UP, Spaces, Steps, VectorEnv, env_seeds, probe
from atarilab.errors import UsageError, exit_status
from atarilab.exploration import catalogue
from atarilab.exploration.on_policy import RolloutBonus
from atarilab.exploration.settings import BonusConfig
from atarilab.learning import (
    graphs,
    kickstarting,
    minibatches,
    normalisers,
    optimisers,
    policy_losses,
    ppo,
    precision,
    returns,
    schedules,
)
from atarilab.learning.means import Means
from atarilab.learning.rollout import Rollout
from atarilab.learning.transfer import upload
from atarilab.playing import evaluation, players
from atarilab.routes import tiles
from atarilab.runs import announcements, checkpoints, command_line, folder
from atarilab.runs.config import MOST_GAMES, RunConfig
from atarilab.runs.launch import Launch
from atarilab.storage import files
from atarilab.system import signals

PRESETS = launcher.scripts_folder() / "configs" / "rnd"
STREAMS = ("ext", "int")  # the game's reward, and the bonus


@dataclasses.dataclass(frozen=True)
class Config(BonusConfig, models.EncoderConfig, envs.EnvConfig, RunConfig):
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
    encoder: models.PpoEncoderName = "rnd"
    """The policy's convolutions, from the table in models.py: rnd, nature, small, der, tiny or impala. An agent of
    train_route.py may bring along tiles."""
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
    kickstart_weight: NonNegative = 0.0
    """Weight of the KL divergence from the --init-from policy, until a game has the most points that this scores.
    An agent of train_route.py sets it to 1."""

    bonus: str = "rnd"
    """rnd, noveld, icm, e3b, simhash, cells, dora, or your own class as my_file.py:MyBonus. none is plain PPO.
    Given with --help, it adds that bonus's own settings to this list."""
    bonus_encoder: models.EncoderName = "nature"
    """The encoder of the networks of rnd, noveld, icm, e3b and dora."""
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
    """Run the policy in bfloat16, for recent GPUs. Weights, last layers, losses and the bonus stay in float32."""
    compile: Annotated[bool, ADJUSTABLE] = False
    """Compile the update's loss with torch.compile, for GPUs."""
    cuda_graph: Annotated[bool, ADJUSTABLE] = True
    """On a GPU, replay acting and each minibatch's passes as CUDA graphs."""

    eval_steps: Annotated[Count, ADJUSTABLE] = 0
    """Steps between evaluations, with one more at the end. 0 means none: training scores then pick the best."""
    eval_games: Annotated[int, Range(1, MOST_GAMES), ADJUSTABLE] = 10
    """Whole games in an evaluation, 100,000 at most."""

    def __post_init__(self) -> None:
        super().__post_init__()
        minibatches.check(self.rollout_steps, self.num_envs, self.minibatches, self.policy == "gru")
        if self.kickstart_weight and not (self.init_from and self.policy == "cnn" and games.atari_game(self.env)):
            raise UsageError("--kickstart-weight needs --init-from a feed-forward Atari agent. Give one, or drop it.")
        if self.encoder == tiles.NAME and not (self.init_from and self.frame_size == 0):
            raise UsageError("--encoder tiles needs --init-from an agent that train_route.py trained with it.")


class Choice(NamedTuple):
    """What the policy does in B environments."""

    actions: Tensor
    log_probs: Tensor
    values: Tensor
    """[B, K]"""
    state: Tensor
    """The recurrent state after the step."""


class Agent:
    """The networks, the optimiser and the rollout they learn from."""

    def __init__(self, config: Config, spaces: Spaces, device: torch.device) -> None:
        self.config = config
        self.device = device
        has_bonus = config.bonus != "none"
        self.streams = STREAMS if has_bonus else STREAMS[:1]
        frame_shape = envs.frame_shape(config.env, config, spaces.obs_shape)
        policy = models.PpoPolicy(
            spaces.obs_shape,
            spaces.num_actions,
            encoder=config.encoder,
            recurrent=config.policy == "gru",
            heads=config.heads,
            streams=len(self.streams),
            whitening={"frame_shape": frame_shape, "clip": config.whiten_clip} if config.whiten_obs else None,
            continuous=spaces.continuous,
            pad_frames=config.pad_frames,
            layout=spaces.layout,
            action_sizes=spaces.action_sizes,
        )
        self.policy = models.place(policy, device)
        self.parameters = list(policy.parameters())
        self.parts: dict[str, checkpoints.Stateful] = {"policy": self.policy}
        self.init_kwargs = {"policy": policy.init_kwargs}
        self.rollout = Rollout.allocate(
            config.rollout_steps,
            config.num_envs,
            spaces,
            device,
            streams=len(self.streams),
            state_size=policy.state_size,
            frame_shape=frame_shape if has_bonus else None,
            bonus_features=config.bonus_features,
        )
        self.bonus = None
        self.explorer = None
        if has_bonus:
            num_actions = spaces.num_actions if spaces.discrete else 0
            self.init_kwargs["bonus"] = catalogue.init_kwargs(
                config,
                frame_shape,
                num_actions,
                prefer_state=True,
                pad_frames=config.pad_frames,
                obs_shape=spaces.obs_shape,
                layout=spaces.layout,
            )
            self.bonus = models.place(models.make_bonus(**self.init_kwargs["bonus"]), device)
            self.explorer = RolloutBonus(self.bonus, self.rollout, config.predictor_share)
            self.bonus_scaler = normalisers.ReturnScaler(config.num_envs, config.gamma_int, config.bonus_memory)
            self.bonus_scaler.to(device)
            self.parameters += self.bonus.trained_parameters()
            self.parts |= {"bonus": self.bonus, "explorer": self.explorer, "bonus_scaler": self.bonus_scaler}
        self.teacher = None
        if config.kickstart_weight:
            self.teacher = kickstarting.Teacher(self.policy, self.rollout, config.kickstart_weight)
            self.parts["teacher"] = self.teacher
        self.optimiser = optimisers.Adam(self.parameters, config.lr, config.adam_eps)
        self.parts["optimiser"] = self.optimiser
        self.obs_normalisers = [net.obs_normaliser for net in (self.policy, self.bonus) if net and net.obs_normaliser]
        cuda_graph = config.cuda_graph and config.encoder != tiles.NAME  # tiles are read on the CPU
        self.loss = torch.compile(policy_loss) if config.compile else policy_loss
        self.updater = ppo.Updater(
            self.rollout,
            loss=lambda batch: self.loss(self, batch),
            optimiser=self.optimiser,
            epochs=config.epochs,
            num_minibatches=config.minibatches,
            max_grad_norm=config.max_grad_norm,
            shuffle=config.shuffle,
            normalise_advantages=config.normalise_advantages,
            auxiliary_losses=functools.partial(auxiliary_losses, self),
            cuda_graph=cuda_graph,
            compiled=config.compile,
        )
        self.act = graphs.Captured(self._act, "acting", cuda_graph)

    def forward(self, obs: Tensor, state: Tensor, starts: Tensor) -> models.PolicyOutput:
        """The policy on obs [T, B, ...], in the chosen precision."""
        with precision.bfloat16(self.device, self.config.bf16):
            return self.policy(obs, state, starts)

    def _act(self, obs: Tensor, state: Tensor, starts: Tensor, uniform: Tensor) -> Choice:
        """One step of B environments. The numbers `uniform`, in [0, 1), decide the actions."""
        output = self.forward(obs[None], state, starts[None])
        actions = output.distribution.sample(uniform[None])
        return Choice(actions[0], output.distribution.log_prob(actions)[0], output.values[0], output.state)

    def player(self) -> players.Player:
        """Plays a copy of the policy, so that training cannot notice an evaluation."""
        return copy.deepcopy(self.policy).eval().player(self.config.values(), self.device)


class Actor:
    """Plays the vector env into the agent's rollout."""

    def __init__(self, agent: Agent, vector_env: VectorEnv) -> None:
        self.agent = agent
        self.vector_env = vector_env
        self.config = agent.config
        self.warmup_left = self.config.warmup_steps if agent.obs_normalisers else 0
        self.unlogged = Means()
        """The metrics of the last iteration, until its log point is written."""
        self._reset()

    def _reset(self) -> None:
        purpose = WARM_UP if self.warmup_left else TRAINING
        self.vector_env.reset(env_seeds(self.config.seed, self.config.num_envs, purpose))

    def warm_up(self) -> None:
        """One random step whose frames start the whitening statistics. After the last, all games begin afresh."""
        steps = self.vector_env.step(self.agent.rollout.random_actions(self.vector_env.spaces))
        for obs_normaliser in self.agent.obs_normalisers:
            obs_normaliser.observe(upload(steps.obs, self.agent.device))
        self.warmup_left -= 1
        if not self.warmup_left:
            self._reset()

    @torch.no_grad()
    def collect(self) -> list[tuple[int, Game]]:
        """Fills the rollout. Returns the finished games, each with the steps of this rollout taken by then."""
        rollout = self.agent.rollout
        length = self.config.rollout_steps
        rollout.begin(self.vector_env.obs)
        uniform = rollout.uniform()
        for t in range(length + 1):
            for group in self.vector_env.groups:  # with two groups, one is stepped while the other is handled here
                if t > 0:
                    steps = self.vector_env.receive(group)
                    rollout.add(t - 1, group, steps)
                    if self.config.time_limit == "bootstrap":
                        self._value_last_observations(t - 1, group, steps)
                draws = uniform[min(t, length - 1), group]
                choice = self.agent.act(
                    rollout.obs.all[t, group], rollout.state[group], rollout.starts[t, group], draws
                )
                rollout.values[t, group] = choice.values
                if t < length:  # the last pass is for the bootstrap value alone, and leaves the state as it is
                    self.vector_env.send(choice.actions.cpu().numpy(), group)
                    rollout.state[group] = choice.state
                    rollout.actions[t, group] = choice.actions
                    rollout.log_probs[t, group] = choice.log_probs
        return rollout.finish()

    def _value_last_observations(self, t: int, group: slice, steps: Steps) -> None:
        """Where a time limit cut an episode off, the game would have gone on."""
        rollout = self.agent.rollout
        for row in np.flatnonzero(steps.truncated).tolist():
            env = group.start + row
            obs = upload(steps.final_obs[None, None, row], self.agent.device)
            starts = torch.zeros(1, 1, dtype=torch.bool, device=self.agent.device)
            rollout.final_values[t, env] = self.agent.forward(obs, rollout.state[env, None], starts).values[0, 0, 0]

    def state_dict(self) -> dict[str, Any]:
        return self.agent.rollout.state_dict() | {
            "warmup_left": self.warmup_left,
            "unlogged": self.unlogged.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.agent.rollout.load_state_dict(state)
        self.warmup_left = state["warmup_left"]
        self.unlogged.load_state_dict(state.get("unlogged", Means().state_dict()))


class Targets(NamedTuple):
    """What the update aims at."""

    advantages: Tensor
    """[T, B], both streams weighted and added."""
    returns: Tensor
    """[T, B, K]"""
    diagnostics: dict[str, Tensor | float]


@torch.no_grad()
def estimate(agent: Agent) -> Targets:
    """Computes the bonus, then each stream's advantages and returns.

    A = ext_weight * GAE(game reward, gamma_ext) + int_weight * GAE(normalised bonus, gamma_int)
    """
    config = agent.config
    rollout = agent.rollout
    metrics: dict[str, Tensor | float] = {}
    game_rewards = rollout.rewards.clamp(-1, 1) if envs.clips(config.env, config.clip_rewards) else rollout.rewards
    rewards = [config.reward_scale * game_rewards + config.gamma_ext * rollout.final_values]
    discounts = [config.gamma_ext * ~rollout.starts[1:]]
    weights = [config.ext_weight]
    if agent.bonus and agent.explorer:
        raw = agent.explorer.rewards()
        bonus = agent.bonus_scaler(raw)
        rewards.append(bonus)
        discounts.append(torch.full_like(raw, config.gamma_int))  # non-episodic: game over ends nothing
        weights.append(config.int_weight)
        if agent.bonus.obs_normaliser:  # only now, as the bonus is read with the earlier statistics
            agent.bonus.obs_normaliser.observe(rollout.obs.all[:-1].flatten(0, 1))
        metrics |= agent.explorer.metrics(raw, bonus)
    advantages = returns.advantages(
        torch.stack(rewards, -1), torch.stack(discounts, -1), rollout.values, config.gae_lambda
    )  # [T, B, K]
    value_targets = advantages + rollout.values[:-1]
    weighted = advantages * upload(torch.tensor(weights), agent.device)
    metrics |= ppo.value_metrics(rollout, agent.streams, weighted, value_targets)
    return Targets(weighted.sum(-1), value_targets, metrics)


def policy_loss(agent: Agent, batch: ppo.Batch) -> dict[str, Tensor]:
    """The mean of "loss/total" is minimised, and the mean of every entry is logged.

    loss = clipped surrogate + value_weight * sum_k (V_k - return_k)^2 - entropy_weight * entropy

    A term or an entry may be a value for each sample [L, M], or a mean over them.
    """
    config = agent.config
    output = agent.forward(batch.obs, batch.state, batch.starts)
    log_probs = output.distribution.log_prob(batch.actions)
    surrogate = policy_losses.ppo(log_probs, batch.log_probs, batch.advantages, config.clip_range)
    entropy = output.distribution.entropy()
    value_errors = (output.values - batch.returns).square()  # [L, M, K]
    loss = surrogate.loss + config.value_weight * value_errors.sum(-1) - config.entropy_weight * entropy
    return {
        "loss/total": loss,
        **{f"loss/value_{name}": value_errors[..., k] for k, name in enumerate(agent.streams)},
        "policy/entropy": entropy,
        **surrogate.metrics(),
    }


def predictor_losses(agent: Agent, minibatch: Tensor) -> Iterator[ppo.AuxiliaryLoss]:
    """The bonus's mean loss on a random `predictor_share` of the minibatch, in pieces that add up."""
    if agent.explorer:
        for piece in agent.explorer.losses(minibatch):
            yield ppo.AuxiliaryLoss("loss/predictor", piece)


def auxiliary_losses(agent: Agent, minibatch: Tensor) -> Iterator[ppo.AuxiliaryLoss]:
    """The predictor's, and any teacher's."""
    yield from predictor_losses(agent, minibatch)
    if agent.teacher:
        yield from agent.teacher.losses(minibatch)


def update(agent: Agent, targets: Targets, step: int) -> dict[str, Tensor | float]:
    """Trains the policy and the predictor on the rollout, and returns means. Only tiles wait for the device."""
    config = agent.config
    lr = schedules.linear(config.lr, 0.0, step, config.total_steps) if config.lr_decay else config.lr
    optimisers.set_lr(agent.optimiser, lr)
    if agent.explorer:
        agent.explorer.prepare()
    taught = agent.teacher.prepare() if agent.teacher else {}
    metrics = agent.updater.update(targets.advantages, targets.returns) | taught
    if agent.policy.obs_normaliser:  # only now, so that the update saw the observations as the actor did
        agent.policy.obs_normaliser.observe(agent.rollout.obs.all[:-1].flatten(0, 1))
    return metrics


def require_landmarks(source: checkpoints.Checkpoint, env_id: str) -> None:
    """Refuses an agent whose tiles would see nothing of this game."""
    if not len(source.parts.get("policy", {}).get("encoder._extra_state", ())):
        raise UsageError("--encoder tiles needs --init-from an agent that has begun to learn a route with it.")
    game = games.atari_game(source.config["env"])
    if game != games.atari_game(env_id):
        raise UsageError(f"--init-from: this agent knows the screens of {game} only. Drop --env.")


def train(config: Config, run_dir: Path | None = None) -> Path:
    """Trains, or continues the run in `run_dir`, and returns the run folder."""
    config = folder.with_former_settings(config, run_dir)
    if config.encoder == tiles.NAME and not (run_dir and checkpoints.present(Path(run_dir))):
        require_landmarks(checkpoints.locate(files.expand(config.init_from))[0], config.env)
    utils.set_up_threads(config.threads)
    device = utils.pick_device(config.device)
    random = utils.Randomness(config.seed, device)
    factory = envs.factory(config.env, config)
    overlap = device.type == "cuda" if config.overlap == "auto" else config.overlap == "on"
    with Launch("rnd", config, run_dir, device, data_parallel=True) as launch:
        agent = Agent(config, probe(factory), device)
        vector_env = launch.start_envs(factory, overlap)
        actor = Actor(agent, vector_env)
        parts = {**agent.parts, "actor": actor, "pool": vector_env, "random": random}
        run = launch.open_run(parts, agent.init_kwargs, utils.device_name(device))
        run.announce(envs.describe(config.env, config), agent.rollout.footprint)
        announcements.warn_if_slow(run, agent.forward, agent.rollout, config.epochs)
        if agent.teacher and agent.teacher.best_score is None:
            evaluation.score_teacher(agent.teacher, run, agent.player(), factory)
        for _ in run.phase("warm-up", config.warmup_steps, actor.warmup_left):
            actor.warm_up()
        run.start_training()
        while run.active:
            if not run.owes_log_point:  # it does if it was stopped during an evaluation
                with run.iteration():
                    finished = actor.collect()
                    targets = estimate(agent)
                    metrics = update(agent, targets, run.step)
                run.add_games((run.step + offset, game) for offset, game in finished)
                run.step += config.num_envs * config.rollout_steps
                actor.unlogged.add(metrics | targets.diagnostics)
            evaluation.evaluate_if_due(run, agent.player, factory)
            run.log(actor.unlogged.take())
            run.save_if_due()
    return run.dir


def network_settings(checkpoint: checkpoints.Checkpoint) -> dict[str, Any]:
    """For --init-from: the settings that give the policy in a checkpoint of this script or of train_route.py."""
    policy = checkpoint.init_kwargs.get("policy", {})
    if "heads" not in policy:
        return {}
    names = "frame_size", "frame_stack", "preprocess_pixels", "policy", "whiten_clip", "kickstart_weight"
    settings = {name: checkpoint.config[name] for name in names if name in checkpoint.config}
    settings["whiten_obs"] = bool(policy.get("whitening"))
    if checkpoint.algorithm == "route":  # RND's rewards alone would wear its route away
        settings["kickstart_weight"] = 1.0
    return settings | {"encoder": policy["encoder"], "heads": policy["heads"]}


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status(), signals.exiting_cleanly():
        config, run_dir = command_line.parse_trainer(Config, "rnd", PRESETS, argv, __doc__, network_settings)
        train(config, run_dir)


compat.keep_released_names(globals())

if __name__ == "__main__":
    main()
