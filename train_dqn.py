"""Train Rainbow (Hessel et al., 2018), or any agent of the DQN family that its switches and presets make.

With no preset, this runs the paper's settings, which need a GPU. On a CPU, start with --config der.
"""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from atarilab.system import openmp

with openmp.spin_count(300_000):  # OpenMP's default: these operations are too small to repay waking a thread
    import utils  # before torch

import numpy as np
import torch
from torch import Tensor

import envs
import models
from atarilab import compat, launcher
from atarilab.config.settings import ADJUSTABLE, Count, Fraction, NonNegative, Positive, PositiveCount, Range
from atarilab.environments.games import Game
from atarilab.environments.layouts import Layout
from atarilab.environments.vector import VectorEnv, env_seeds, probe
from atarilab.errors import UsageError, exit_status, note
from atarilab.exploration import catalogue, optimism, selection
from atarilab.exploration.off_policy import ReplayBonus
from atarilab.exploration.settings import ReplayBonusConfig
from atarilab.kernels import dense, patches
from atarilab.learning import footprints, graphs, layers, optimisers, precision, q_heads, q_losses, schedules
from atarilab.learning.means import Means
from atarilab.learning.replay import Batch, Replay
from atarilab.learning.transfer import upload
from atarilab.playing import evaluation, players
from atarilab.runs import command_line, folder
from atarilab.runs.config import EvaluationConfig
from atarilab.runs.launch import Launch
from atarilab.system import signals
from atarilab.system.spinning import Spinning

PRESETS = launcher.scripts_folder() / "configs" / "dqn"
PROBED_STATES = 128  # in which a hidden unit must fire to count as alive


@dataclasses.dataclass(frozen=True)
class Config(ReplayBonusConfig, models.EncoderConfig, envs.ClassicEnvConfig, EvaluationConfig):
    """Settings of the DQN family."""

    total_steps: Annotated[PositiveCount, ADJUSTABLE] = 50_000_000
    """Agent actions to train for, over all environments."""
    num_envs: PositiveCount = 1
    """Environments played side by side. Every period below is in steps, and means the same for any number."""
    gamma: Fraction = 0.99
    """Discount."""

    head: Literal["q", "c51", "qr", "iqn"] = "c51"
    """What the network predicts: plain Q-values, a categorical distribution, fixed or implicit quantiles."""
    double: bool = True
    """The online network chooses the next action, and the target network values it."""
    dueling: bool = True
    """Separate streams for the state's value and the actions' advantages."""
    noisy: bool = True
    """Explore through learned noise on the dense layers."""
    n_step: PositiveCount = 3
    """Rewards summed before bootstrapping. 1 turns multi-step returns off."""
    prioritised: bool = True
    """Replay surprising transitions more often."""
    munchausen: bool = False
    """Soft targets, with the taken action's log-probability added to the reward."""

    encoder: models.EncoderName = "nature"
    """The convolutions, from the table in models.py: nature, der, impala, tiny, small or rnd."""
    bonus_encoder: models.EncoderName = "nature"
    """The encoder of the networks of rnd, noveld, icm, e3b and dora."""
    hidden: Annotated[int, Range(1, 2**16)] = 512
    """Hidden units of each stream."""
    shared_hidden: bool = False
    """One hidden layer feeds every stream, as in Dopamine's full Rainbow."""
    sigma0: Positive = 0.5
    """Initial noise of a noisy layer, times the root of its number of inputs."""
    shared_noise: bool = dataclasses.field(default=False, kw_only=True)
    """With double, the online network chooses the next action under the noise that it is being fitted with."""
    atoms: Annotated[int, Range(2, 10_000)] = 51
    """Returns that c51 gives probabilities to."""
    v_min: float = -10.0
    """The lowest of them."""
    v_max: float = 10.0
    """The highest of them."""
    quantiles: Annotated[int, Range(1, 10_000)] = 64
    """Quantiles of qr, or samples in each pass of iqn."""
    huber: NonNegative = 1.0
    """Error at which the loss of q, qr and iqn turns from square to linear. For q, 0 gives the squared error."""
    munchausen_temperature: Positive = 0.03
    """Temperature of the soft policy."""
    munchausen_scale: Fraction = 0.9
    """Weight of the log-probability in the reward."""
    munchausen_clip: Positive = 1.0
    """Temperature times log-probability is kept above minus this."""
    munchausen_network: Literal["target", "online"] = "target"
    """The network that gives the taken action's log-probability."""

    bootstrap_heads: Annotated[int, Range(1, 1000)] = 1
    """Sets of streams on one encoder. Each episode follows one of them, and in evaluation they vote."""
    prior_scale: NonNegative = 0.0
    """Weight of the frozen random network that is added to each."""
    monte_carlo: Fraction = 0.0
    """The share of the target that is the game's discounted reward to the episode's end."""
    start_bias: float = 0.0
    """Where the Q-values start. 0 leaves the last layer as it is drawn."""
    subtract_reward: float = 0.0
    """Taken from every reward that is learned from, which makes Q-values near 0 optimistic."""

    replay_size: PositiveCount = 1_000_000
    """Steps kept, over all environments. An Atari step takes 7.1 KB."""
    learning_starts: Count = 20_000
    """Steps before the first update."""
    steps_per_update: Annotated[float, Range(1e-4)] = 4.0
    """The replay ratio. 0.5 means two updates for every step."""
    target_steps: PositiveCount = 8000
    """Steps between copies of the online network into the target network."""
    batch_size: PositiveCount = 32
    """Transitions in an update."""
    priority_alpha: Annotated[float, Range(0, 1, exclude_low=True)] = 0.5
    """Transitions are drawn in proportion to their priority to this power."""
    priority_beta: Fraction = 0.4
    """Power of the importance weights at the start."""
    priority_beta_end: Fraction = 1.0
    """Their power at total_steps."""

    optimiser: Literal["adam", "rmsprop", "torch-rmsprop"] = "adam"
    """rmsprop is DeepMind's: centred, with epsilon inside the root. torch-rmsprop is neither."""
    lr: Positive = 6.25e-5
    """Learning rate."""
    optimiser_eps: Positive = 1.5e-4
    """The optimiser's epsilon."""
    rmsprop_decay: Annotated[float, Range(0, 0.99999)] = 0.95
    """Decay of RMSprop's averages."""
    max_grad_norm: NonNegative = 10.0
    """Clip the norm of the whole gradient to this. 0 means no clipping."""

    epsilon_schedule: Literal["auto", "linear", "exponential", "none"] = "auto"
    """How the chance of a random action falls once learning starts. auto: none if noisy, otherwise linear."""
    epsilon_start: Fraction = 1.0
    """That chance until learning starts."""
    epsilon_end: Fraction = 0.01
    """The chance that it falls to."""
    epsilon_steps: PositiveCount = 250_000
    """Steps that the linear fall takes, or the time constant of the exponential one."""
    epsilon_until: Count = 0
    """From this step on, no action is random. 0 means never."""
    eval_epsilon: Fraction = 0.001
    """Chance of a random action in evaluation and in enjoy.py, where the network's noise is off."""

    replay_device: Annotated[Literal["auto", "host", "gpu"], ADJUSTABLE] = "auto"
    """Where a run on a GPU keeps the replay's frames. auto: on the GPU if they fit."""
    compile: Annotated[bool, ADJUSTABLE] = False
    """Compile the loss with torch.compile, for GPUs."""
    cuda_graph: Annotated[bool, ADJUSTABLE] = True
    """On a GPU, replay acting and the whole update as CUDA graphs."""
    bf16: Annotated[bool, ADJUSTABLE] = False
    """Compute updates in bfloat16, on recent GPUs and CPUs. Weights, last layers and losses stay in float32. On
    AMD's CPUs with AVX-512, acting also reads the large hidden layers in bfloat16."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.v_min >= self.v_max:
            raise UsageError(f"--v-min {self.v_min:g} must be below --v-max {self.v_max:g}.")
        least = self.num_envs * self.n_step
        if self.learning_starts < least:
            raise UsageError(f"--learning-starts must be at least --num-envs x --n-step, which is {least}.")
        if self.replay_size < self.smallest_replay:
            raise UsageError(f"--replay-size must be at least {self.smallest_replay} with these settings.")
        if self.head == "c51" and (self.prior_scale or self.start_bias):
            raise UsageError("--prior-scale and --start-bias add to values, and c51 outputs none. Use another --head.")
        if self.head in ("qr", "iqn") and not self.huber:
            raise UsageError("--huber 0 is the squared error, which cannot fit quantiles. Raise it, or use --head q.")

    @property
    def smallest_replay(self) -> int:
        """A bonus also needs its batch of new steps to stay in the replay."""
        fresh = 0 if self.bonus == "none" else 2 * (self.bonus_batch + self.num_envs)
        return Replay.smallest(self.num_envs, self.frame_stack, self.n_step) + fresh


def epsilon_at(config: Config, step: int) -> float:
    """The chance of a random action."""
    name = config.epsilon_schedule
    if name == "none" or (name == "auto" and config.noisy) or 0 < config.epsilon_until <= step:
        return 0.0
    schedule = schedules.exponential if name == "exponential" else schedules.linear
    return schedule(config.epsilon_start, config.epsilon_end, step - config.learning_starts, config.epsilon_steps)


def make_optimiser(config: Config, parameters: list[torch.nn.Parameter], capturable: bool) -> torch.optim.Optimizer:
    """The optimiser that the config names."""
    if config.optimiser == "adam":
        return optimisers.Adam(parameters, config.lr, config.optimiser_eps, capturable)
    if config.optimiser == "rmsprop":
        return optimisers.RMSprop(parameters, config.lr, config.optimiser_eps, config.rmsprop_decay, centred=True)
    return optimisers.TorchRMSprop(parameters, config.lr, config.optimiser_eps, config.rmsprop_decay, capturable)


class Agent:
    """The two networks, and how the online one learns from a batch."""

    def __init__(
        self,
        config: Config,
        obs_shape: Sequence[int],
        num_actions: int,
        device: torch.device,
        layout: Layout | None = None,
    ) -> None:
        self.config = config
        self.device = device
        head: dict[str, Any] = {"kind": config.head}
        if config.head == "c51":
            head |= {"atoms": config.atoms, "low": config.v_min, "high": config.v_max}
        elif config.head != "q":
            head |= {"count": config.quantiles}
        network = models.QNetwork(
            obs_shape,
            num_actions,
            encoder=config.encoder,
            hidden=config.hidden,
            dueling=config.dueling,
            sigma0=config.sigma0 if config.noisy else 0.0,
            head=head,
            members=config.bootstrap_heads,
            prior_scale=config.prior_scale,
            shared_hidden=config.shared_hidden,
            pad_frames=config.pad_frames,
            layout=layout,
        )
        if config.start_bias:
            network.start_at(config.start_bias)
        self.online = models.place(network, device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.parameters = [weight for weight in self.online.parameters() if weight.requires_grad]
        self.rounded = dense.rounded_weights([self.online, self.target] if config.bf16 else [])
        captured = config.cuda_graph and device.type == "cuda"
        self.optimiser = make_optimiser(config, self.parameters, captured)
        self.init_kwargs = {"online": network.init_kwargs}
        self.bonus = None
        if config.bonus != "none":
            frame_shape = envs.frame_shape(config.env, config, obs_shape)
            self.init_kwargs["bonus"] = catalogue.init_kwargs(
                config,
                frame_shape,
                num_actions,
                prefer_state=False,
                pad_frames=config.pad_frames,
                obs_shape=obs_shape,
                layout=layout,
            )
            self.bonus = models.place(models.make_bonus(**self.init_kwargs["bonus"]), device)
        optimism.check(config, self.bonus)
        self._loss = torch.compile(q_loss) if config.compile else q_loss
        self.update = graphs.Captured(self._update, "the update", config.cuda_graph, config.compile)
        self.q_values = graphs.Captured(self._q_values, "acting", config.cuda_graph)

    def _q_values(self, obs: Tensor) -> Tensor:
        """obs [B, ...] -> [K, B, A]"""
        with self.rounded.using():
            return self.online.by_member(self.online(obs).q)

    def player(self) -> players.Player:
        """A copy of the online network with its noise off, so that training cannot notice an evaluation."""
        return copy.deepcopy(self.online).eval().player(self.config.values(), self.device, self.bonus)

    def _update(self, *tensors: Any) -> dict[str, Tensor]:
        """One optimiser step on the fields of a `Batch`. The mean of every entry is logged.

        It never waits for the device.
        """
        batch = Batch(*tensors)
        self.optimiser.zero_grad()
        with self.rounded.using():
            with precision.bfloat16(self.device, self.config.bf16), patches.reusing_plans():
                fit, detached_q = self._loss(self, batch)  # a further term of the loss belongs in q_loss
            loss = (batch.weights * fit.loss).mean()
            loss.backward()
        norm = optimisers.clip_gradients(self.parameters, self.config.max_grad_norm)
        self.optimiser.step()
        self.rounded.refresh()
        return {
            "loss/total": loss.detach(),
            "q/mean": detached_q.amax(1).mean(),
            "q/spread": (detached_q.amax(1) - detached_q.amin(1)).mean(),
            "optimiser/grad_norm": norm,
            "replay/priority": fit.priority,
        }


def q_loss(agent: Agent, batch: Batch) -> tuple[q_heads.Fit, Tensor]:
    """Each transition's loss and priority, and the online Q-values [K * B, A], detached for the logs.

    target = n-step return + discount * Z_target(s', argmax_a Q(s', a)), and the head says how Z(s, a) is fitted to it.
    A term that is added to `loss` may be a value for each transition, or a mean.
    """
    config = agent.config
    online = agent.online
    target = agent.target
    estimate = online(batch.obs)
    batch = batch.for_members(online.members)
    with torch.no_grad():
        features, prior = target.encode(batch.next_obs)
        next_estimate = target.estimate(features, prior)
        if config.double and config.shared_noise:
            next_q = layers.with_last_noise(online, batch.next_obs).q
        elif config.double:
            next_q = online(batch.next_obs).q
        elif target.head.is_sampled:  # or the samples that flatter an action would also be its target
            next_q = target.estimate(features, prior).q
        else:
            next_q = next_estimate.q
        if batch.optimism is not None:
            next_q = next_q + batch.optimism
        backup = q_losses.greedy_backup(batch.returns, batch.discounts, next_q)
        if config.munchausen:
            backup = q_losses.munchausen_backup(
                backup,
                q=estimate.q if config.munchausen_network == "online" else target(batch.obs).q,
                actions=batch.actions,
                next_q=next_q,
                temperature=config.munchausen_temperature,
                scale=config.munchausen_scale,
                floor=-config.munchausen_clip,
            )
        if batch.optimism is not None:
            backup = q_losses.optimistic(backup, batch.optimism)
        if batch.outcomes is not None:
            backup = q_losses.mixed(backup, batch.outcomes, config.monte_carlo)
    loss, priority = online.head.fit(estimate, batch.actions, next_estimate, backup, config.huber)
    return q_heads.Fit(online.by_member(loss).sum(0), online.by_member(priority).mean(0)), estimate.q.detach()


class Learner:
    """Plays the vector env into the replay, and makes the updates that the steps have earned."""

    def __init__(self, agent: Agent, vector_env: VectorEnv, replay: Replay) -> None:
        self.agent = agent
        self.vector_env = vector_env
        self.replay = replay
        self.config = agent.config
        self.random = np.random.default_rng(self.config.seed)
        self.means = Means()
        self.action_counts = np.zeros(vector_env.num_actions, np.int64)
        self.updates = 0
        self.members = self.random.integers(agent.online.members, size=vector_env.num_envs)  # whom each episode follows
        self.clips = envs.clips(self.config.env, self.config.clip_rewards)
        self.explorer = agent.bonus and ReplayBonus(agent.bonus, replay, self.config, self.clips, agent.device)
        obs = vector_env.reset(env_seeds(self.config.seed, vector_env.num_envs))
        replay.start(obs, self.explorer.keys(obs, np.arange(len(obs)), starts=True) if self.explorer else None)

    @torch.no_grad()
    def act(self, step: int) -> np.ndarray:
        """Chooses the actions, and sets the workers stepping."""

        def greedy() -> np.ndarray:
            q = self.agent.q_values(upload(self.vector_env.obs, self.agent.device))
            if self.explorer and optimism.acts(self.config):
                q = q + self.explorer.for_acting()
            return q.argmax(2).cpu().numpy()[self.members, np.arange(len(self.members))]

        shape = self.vector_env.num_envs, self.vector_env.num_actions
        actions = selection.epsilon_greedy(greedy, shape, epsilon_at(self.config, step), self.random)
        self.action_counts += np.bincount(actions, minlength=self.vector_env.num_actions)
        self.vector_env.send(actions, self.vector_env.groups[0])
        return actions

    def learn(self, step: int) -> None:
        """Makes every update that is due by `step`. Each has a step of its own, whatever the number of environments."""
        config = self.config
        agent = self.agent
        while self.updates * config.steps_per_update <= step - config.learning_starts:
            since_start = self.updates * config.steps_per_update
            previous = (self.updates - 1) * config.steps_per_update
            if since_start // config.target_steps != previous // config.target_steps:
                agent.target.load_state_dict(agent.online.state_dict())
            own_step = config.learning_starts + since_start
            beta = schedules.linear(config.priority_beta, config.priority_beta_end, own_step, config.total_steps)
            slots = self.replay.sample(config.batch_size, self.random)
            batch = self.replay.batch(slots, beta, agent.device)
            if self.explorer:
                batch = self.explorer.add_to(batch, slots)
            metrics = agent.update(*batch)
            self.replay.prioritise(slots, metrics["replay/priority"])
            self.means.add(metrics | {"replay/weight": batch.weights})
            self.updates += 1

    def store(self, actions: np.ndarray) -> list[Game]:
        """Finishes the step that `act` began, and returns the games that ended."""
        steps = self.vector_env.receive(self.vector_env.groups[0])
        rewards = (steps.rewards.clip(-1, 1) if self.clips else steps.rewards) - self.config.subtract_reward
        keys, final_keys = self.explorer.step_keys(steps) if self.explorer else (None, None)
        slots = self.replay.add(
            actions, rewards, steps.terminated, steps.truncated, steps.obs, steps.final_obs, keys, final_keys
        )
        if self.explorer:
            self.explorer.visit(slots)
        ended = steps.terminated | steps.truncated
        if ended.any():
            self.members[ended] = self.random.integers(self.agent.online.members, size=ended.sum())
        return [game for _, game in steps.games]

    def dead_units(self) -> float:
        """Probes the online network with replayed states. It draws from no generator that training uses."""
        slots = self.replay.sample(PROBED_STATES, np.random.default_rng(0))
        return self.agent.online.dead_units(self.replay.batch(slots, 0.0, self.agent.device).obs)

    def pop_metrics(self, step: int, action_names: Sequence[str]) -> dict[str, float]:
        """What has happened since the last log point."""
        shares = self.action_counts / self.action_counts.sum()
        self.action_counts[:] = 0
        return {
            **self.means.take(),
            **(self.explorer.pop_metrics() if self.explorer else {}),
            **({"noise/sigma": self.agent.online.mean_sigma()} if self.config.noisy else {}),
            **({"q/dead_units": self.dead_units()} if self.updates else {}),
            "optimiser/updates": self.updates,
            "replay/size": len(self.replay),
            "policy/epsilon": epsilon_at(self.config, step),
            "policy/action_entropy": sum(-share * math.log(share) for share in shares if share),
            **{f"actions/{name.lower()}": share for name, share in zip(action_names, shares, strict=True)},
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "random": self.random.bit_generator.state,
            "means": self.means.state_dict(),
            "updates": self.updates,
            "action_counts": self.action_counts.tolist(),
            "members": self.members.tolist(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.random.bit_generator.state = state["random"]
        self.means.load_state_dict(state["means"])
        self.updates = state["updates"]
        self.action_counts[:] = state["action_counts"]
        self.members[:] = state["members"]


def make_replay(config: Config, obs_shape: Sequence[int], device: torch.device) -> tuple[Replay, str]:
    """The replay, and the run's expected memory in words. One that cannot fit is refused, with a size that would."""
    frame_shape = envs.frame_shape(config.env, config, obs_shape)
    replay_device, footprint = footprints.place_replay(config, obs_shape, frame_shape, device)
    replay = Replay(
        config.replay_size,
        config.num_envs,
        frame_shape,
        stack=envs.stack_depth(config.env, config),
        n_step=config.n_step,
        gamma=config.gamma,
        alpha=config.priority_alpha if config.prioritised else 0.0,
        frames_device=replay_device,
        keep_last=config.bonus != "none",
        outcomes=config.monte_carlo > 0,
    )
    return replay, footprint


def train(config: Config, run_dir: Path | None = None) -> Path:
    """Trains, or continues the run in `run_dir`, and returns the run folder."""
    config = folder.with_former_settings(config, run_dir)
    utils.set_up_threads(config.threads)
    device = utils.pick_device(config.device)
    random = utils.Randomness(config.seed, device)
    factory = envs.factory(config.env, config)
    spaces = probe(factory)
    spaces.require_discrete(config.env)
    with Launch("dqn", config, run_dir, device) as launch:
        agent = Agent(config, spaces.obs_shape, spaces.num_actions, device, spaces.layout)
        replay, footprint = make_replay(config, spaces.obs_shape, device)
        vector_env = launch.start_envs(factory)
        learner = Learner(agent, vector_env, replay)
        parts: dict[str, Any] = {"online": agent.online, "target": agent.target, "optimiser": agent.optimiser}
        parts |= {"learner": learner, "replay": replay, "pool": vector_env, "random": random}
        if agent.bonus:
            parts |= {"bonus": agent.bonus, "explorer": learner.explorer}
        run = launch.open_run(parts, agent.init_kwargs, utils.device_name(device))
        run.announce(envs.describe(config.env, config), footprint)
        warn_of_idle_settings(config)
        spinning = launch.enter_context(Spinning(device))
        run.start_training()
        while run.active:
            if run.due(config.log_steps, config.eval_steps):
                evaluation.evaluate_if_due(run, agent.player, factory)
                run.log(learner.pop_metrics(run.step, spaces.action_names))
            else:
                actions = learner.act(run.step)
                learner.learn(run.step)  # meanwhile, the workers step their games
                games = learner.store(actions)
                run.advance(config.num_envs, games)
            run.save_if_due()
            spinning.adjust()
    return run.dir


def warn_of_idle_settings(config: Config) -> None:
    """Names settings that will have no effect."""
    if config.total_steps <= config.learning_starts:
        note(f"nothing will be learned: --total-steps is not above --learning-starts {config.learning_starts}.")
    schedule = config.epsilon_start, config.epsilon_end, config.epsilon_steps
    usual = Config.epsilon_start, Config.epsilon_end, Config.epsilon_steps
    if config.noisy and config.epsilon_schedule == "auto" and schedule != usual:
        note("with noisy layers no action is random. For the --epsilon flags to count, add --epsilon-schedule linear.")


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status(), signals.exiting_cleanly():
        config, run_dir = command_line.parse_trainer(Config, "dqn", PRESETS, argv, __doc__)
        train(config, run_dir)


compat.keep_released_names(globals())

if __name__ == "__main__":
    main()
