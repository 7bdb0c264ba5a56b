"""Search for a route through a hard game, then teach a policy to follow it from pixels.

Training restores saved emulator states, which RND and DQN do not. Scores come from whole games with no such help.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import utils  # before torch

# isort: split
import numpy as np
import torch
from torch import Tensor

import envs
import models
from atarilab import compat, launcher
from atarilab.config.settings import ADJUSTABLE, Count, Formerly, Fraction, NonNegative, Positive, PositiveCount
from atarilab.environments import games, rooms
from atarilab.environments.vector import Spaces, VectorEnv, env_seeds, probe
from atarilab.errors import UsageError, exit_status, note
from atarilab.learning import minibatches, optimisers, policy_losses, ppo, returns
from atarilab.learning.means import Means
from atarilab.learning.rollout import Observations, Rollout
from atarilab.learning.transfer import upload
from atarilab.logs.route_map import RouteMap
from atarilab.playing import evaluation, players
from atarilab.routes import paths, settings, tiles, twins
from atarilab.routes.avatar import Avatar
from atarilab.routes.curriculum import Curriculum
from atarilab.routes.finding import Finder
from atarilab.routes.landmarks import Landmarks
from atarilab.routes.practice import Practice, TilePractice
from atarilab.routes.schedule import Schedule
from atarilab.routes.tile_encoder import TileEncoder
from atarilab.routes.tracking import TrackedGame
from atarilab.runs import checkpoints, command_line, folder
from atarilab.runs.config import EvaluationConfig
from atarilab.runs.launch import Launch
from atarilab.runs.run import Run
from atarilab.system import signals

PRESETS = launcher.scripts_folder() / "configs" / "route"
_IMITATION_BATCH = 32
_NO_WAY = 0.25  # waypoints in a step
_PAUSE_WEIGHT = 0.2  # of their loss. Much more, and the policy learns to wait for ever
_SMOOTHING = 0.1
_STARTS_EACH = 6  # queued in an environment for a rollout


@dataclasses.dataclass(frozen=True)
class Config(settings.RouteConfig, models.EncoderConfig, envs.EnvConfig, EvaluationConfig):
    """Settings of the search, and of learning its route."""

    env: str = "montezuma_revenge"
    """An Atari game in any spelling (pitfall, ALE/Pitfall-v5, PitfallNoFrameskip-v4)."""
    total_steps: Annotated[PositiveCount, ADJUSTABLE] = 10_000_000
    """Steps of searching, shortening and practising together."""
    num_envs: PositiveCount = 16
    """Environments played side by side, in both phases."""
    log_steps: Annotated[PositiveCount, ADJUSTABLE] = 20_000
    """Steps between log points."""
    eval_steps: Annotated[Count, ADJUSTABLE] = 250_000
    """Steps between evaluations, which give the only scores. There is one at the end, and with 0 no other."""

    encoder: models.PpoEncoderName = "small"
    """tiles, which reads whole screens and learns a route much sooner. Or convolutions, from the table in models.py:
    small, nature, rnd, der, tiny or impala."""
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
    """Adam's learning rate at the start of practice. It is 0 by the next search, or by total_steps."""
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
    gamma_waiting: Annotated[Fraction, Formerly(0.0, binds_weights=False)] = 0.997
    """Discount of a step that makes no way, so that waiting for an obstacle beats a gamble. 0 means gamma."""
    gae_lambda: Fraction = 0.9
    """Lambda of the advantages."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder == tiles.NAME and (flag := self._flag_for_convolutions()):
            note(f"tiles are read from the last {tiles.SCREENS} whole screens, so {flag} gets the small encoder.")
            object.__setattr__(self, "encoder", "small")
        elif self.encoder == tiles.NAME:
            object.__setattr__(self, "frame_size", 0)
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

    def _flag_for_convolutions(self) -> str:
        """One that is set and would do nothing with tiles, if any."""
        if self.frame_size not in (0, envs.EnvConfig.frame_size):
            return f"--frame-size {self.frame_size}"
        if self.frame_stack > tiles.SCREENS:
            return f"--frame-stack {self.frame_stack}"
        return "--pad-frames on" if self.pad_frames == "on" else ""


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
        if config.encoder == tiles.NAME:  # the environments hand over what they have read
            spaces = spaces._replace(obs_shape=(tiles.SIZE,), obs_dtype=np.dtype(np.float32))
        self.rollout = Rollout.allocate(config.rollout_steps, config.num_envs, spaces, device)
        self.forced = torch.zeros_like(self.rollout.terminated)
        """[T, B] The action was a no-op that the policy did not choose."""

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
    """Learns each route that the finder finishes."""

    def __init__(self, agent: Agent, finder: Finder, vector_env: VectorEnv, random: np.random.Generator) -> None:
        self.agent = agent
        self.finder = finder
        self.vector_env = vector_env
        self.random = random
        self.config = agent.config
        self.curriculum: Curriculum | None = None
        self.imitations_left = self.config.imitation_updates
        self.schedule = Schedule(self.config, self.config.total_steps)
        self.actions = b""
        """Those of the route that it is learning."""
        self._by_heading = True
        self._twins: dict[int, int] = {}
        self._learned = 0  # how many of them an earlier route began with
        self.means = Means()
        self.reached: list[int] = []
        """The furthest waypoint of each game in the last evaluation."""

    @property
    def first_step(self) -> int:
        """That of the present spell of practice."""
        return self.schedule.first_step

    @first_step.setter
    def first_step(self, step: int) -> None:
        self.schedule.first_step = step

    @property
    def practising(self) -> bool:
        """Whether the first search, shortening and imitation are behind it."""
        return self.curriculum is not None and not self.imitations_left

    def begin(self, step: int) -> None:
        """Starts a spell of practice, on the finder's latest route."""
        is_new = self.finder.actions != self.actions
        self.schedule.begin(step, is_new)
        if is_new:
            self._learned = paths.shared_steps(self.finder.actions, self.actions)
            self.reached = []
            self._add_landmarks()
            self._take_route()
        assert self.curriculum is not None
        self._deal(self.curriculum)
        self.vector_env.reset(env_seeds(self.config.seed, self.vector_env.num_envs))

    def _add_landmarks(self) -> None:
        encoder = self.agent.policy.encoder
        if isinstance(encoder, TileEncoder):
            avatar = Avatar(self.finder.kit.shades, self.finder.kit.pixels)
            screens = np.stack([step.obs[-1] for step in self.finder.steps])
            points = [step.features.points for step in self.finder.steps]
            encoder.landmarks = Landmarks.of(avatar, screens, points, known=encoder.landmarks)

    def _take_route(self) -> Curriculum:
        """Only the stretch that is new is imitated. On the rest, the policy knows safer ways than the route's."""
        self.actions = self.finder.actions
        steps = self.finder.steps
        earlier = self.curriculum
        self.curriculum = Curriculum(self.actions, steps, self.config.own_starts, self._by_heading)
        if earlier:
            self.curriculum.inherit(earlier)
        self._twins = twins.find(self.curriculum.course, [step.obs[-1] for step in steps])
        first = min(max(self._learned, 1), len(steps) - 1)
        shown = [step.obs for step in steps[first - 1 : -1]]
        encoder = self.agent.policy.encoder
        if isinstance(encoder, TileEncoder):
            shown = [tiles.read(encoder.landmarks, screens) for screens in shown]
            self.vector_env.call("read_by", [(encoder.landmarks,)] * self.vector_env.num_envs)
        self.agent.show(np.stack(shown), self.actions[first:])
        self.vector_env.call("follow", [(self.curriculum.course,)] * self.vector_env.num_envs)
        return self.curriculum

    def _deal(self, curriculum: Curriculum) -> None:
        count = self.vector_env.num_envs
        dangers = curriculum.dangers
        starts = curriculum.deal(_STARTS_EACH * count, self.random)
        self.vector_env.call("queue", [(starts[first::count], dangers) for first in range(count)])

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
        self.means.add(update(self.agent, self.schedule.left(step)))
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
        RouteMap.of(self.finder.trail, self.curriculum, self._twins, self.reached).write(run.dir)

    def pop_metrics(self) -> dict[str, float]:
        """What has happened since the last log point."""
        return self.means.take() | (self.curriculum.metrics() if self.curriculum else {})

    def state_dict(self) -> dict[str, Any]:
        curriculum = self.curriculum and self.curriculum.state_dict()
        counts = [self.imitations_left, self.first_step]
        state = {"curriculum": curriculum, "counts": counts, "means": self.means.state_dict(), "reached": self.reached}
        return state | {
            "schedule": self.schedule.state_dict(),
            "learned": self._learned,
            "by_heading": self._by_heading,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.imitations_left, first_step = state["counts"]
        if "schedule" in state:
            self.schedule.load_state_dict(state["schedule"])
        elif state["curriculum"]:  # older runs had one spell
            self.schedule.begin(first_step, on_new_route=True)
        self._by_heading = state.get("by_heading", not state["curriculum"])  # an older run keeps its stages
        self._learned = state.get("learned", 0)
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
        agent.forced[t] = upload(np.array(vector_env.call("must_wait")), agent.device)
        actions = actions.masked_fill(agent.forced[t], paths.NOOP)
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


class Targets(NamedTuple):
    """What the update aims at. Each is [T, B]."""

    advantages: Tensor
    """Standardised, and 0 where the action was forced."""
    returns: Tensor
    gains: Tensor
    """Where a forced no-op did better than expected, its advantage on the same scale. Elsewhere 0."""


def estimate(agent: Agent) -> Targets:
    """GAE, in which a step that makes no way is discounted by gamma_waiting, and no trace runs into a forced pause."""
    config = agent.config
    rollout = agent.rollout
    forced = agent.forced
    values = rollout.values[..., 0]
    waited = rollout.rewards.abs() < _NO_WAY * config.progress_reward
    gammas = torch.where(waited, config.gamma_waiting or config.gamma, config.gamma)
    discounts = gammas * ~rollout.starts[1:]
    before_pause = torch.cat([forced[1:] & ~forced[:-1], torch.zeros_like(forced[:1])])
    rewards = rollout.rewards + gammas * rollout.final_values + before_pause * discounts * values[1:]
    advantages = returns.advantages(rewards, discounts * ~before_pause, values, config.gae_lambda)
    on_policy = advantages * ~forced
    scale = on_policy.std(correction=0) + 1e-8
    return Targets(
        advantages=(on_policy - on_policy.mean()) / scale * ~forced,
        returns=on_policy + values[:-1],
        gains=advantages.clamp(min=0) * forced / scale,
    )


def update(agent: Agent, left: float) -> dict[str, Tensor | float]:
    """PPO and imitation on the rollout, with the share `left` of the learning rate. Returns means.

    The policy imitates the route's actions, and the forced pauses that did well (after Oh et al., 2018).
    """
    config = agent.config
    rollout = agent.rollout
    values = rollout.values[..., 0]
    targets = estimate(agent)
    gains = targets.gains.flatten()
    did_well = (gains > 0).cpu()

    def imitation_losses(minibatch: Tensor) -> Iterator[ppo.AuxiliaryLoss]:
        if config.imitation_weight:
            yield ppo.AuxiliaryLoss("loss/imitation", agent.imitation_loss(), weight=left * config.imitation_weight)
        rows = upload(minibatch[did_well[minibatch]], agent.device)
        if len(rows):
            distribution: Any = agent.forward(rollout.obs.take(rows)).distribution
            loss = -(gains[rows] * distribution.log_probs[0, :, paths.NOOP]).sum() / minibatch.numel()
            yield ppo.AuxiliaryLoss("loss/pauses", loss, weight=_PAUSE_WEIGHT)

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
    metrics = updater.update(targets.advantages, targets.returns[..., None])
    return metrics | {
        "practice/reward": rollout.rewards.mean(),
        "value/mean_ext": values.mean(),
        "value/explained_variance_ext": returns.explained_variance(values[:-1], targets.returns),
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
    practice = TilePractice if config.encoder == tiles.NAME else Practice
    make_practice = functools.partial(practice, make_game, settings.RouteConfig.subset_of(config.values()), clip)
    with Launch("route", config, run_dir, device) as launch:
        agent = Agent(config, spaces, device)
        game = launch.enter_context(contextlib.closing(make_game()))
        vector_env = launch.start_envs(make_practice)
        seeds = env_seeds(config.seed, config.num_envs)
        vector_env.reset(seeds)
        game.reset(seed=seeds[0])
        finder = Finder(config, game, vector_env, planning, needs_player=config.encoder == tiles.NAME)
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
                if finder.done:
                    student.begin(run.step)
            elif student.curriculum and student.schedule.search_is_due(run.step):
                finder.search_again(student.curriculum.frontier)
            elif student.schedule.is_over(run.step):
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
