"""Each trainer's speed with its default settings, and where the time goes."""

import collections
import contextlib
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from atarilab import launcher
from atarilab.checks.outcomes import Outcome, attempt
from atarilab.environments.vector import VectorEnv, env_seeds, probe
from atarilab.learning import hogwild
from atarilab.system import machine
from atarilab.system.contention import Contention
from atarilab.system.spinning import Spinning

PHASES = ("emulating", "acting", "updating")


class Clock:
    """Gives every second to the innermost phase that is open."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._device = device
        self._phase = "acting"
        self._since = time.perf_counter()
        self._contention = Contention()

    @contextlib.contextmanager
    def phase(self, name: str, wait: bool = False) -> Iterator[None]:
        """With `wait`, the phase lasts until the device has done its work."""
        outer = self._enter(name)
        yield
        if wait and self._device.type != "cpu":
            torch.accelerator.synchronize()
        self._enter(outer)

    def watch(self, vector_env: Any) -> None:
        """The time that the trainer steps games itself, or waits for its workers, counts as emulating."""
        receive = vector_env.receive

        def timed(group: slice) -> Any:
            with self.phase("emulating"):
                return receive(group)

        vector_env.receive = timed

    def restart(self) -> None:
        """Forgets the warm-up."""
        with self.phase(self._phase, wait=True):
            pass
        self.seconds.clear()
        self._contention = Contention()

    def outcome(self, name: str, steps: int, settings: str, steps_per_s: float = 0.0) -> Outcome:
        """Unless it is given, the speed is that of `steps` since the restart."""
        with self.phase("updating", wait=True):
            pass
        total = sum(self.seconds.values())
        speed = steps_per_s or steps / total
        shares = {phase: self.seconds[phase] / total for phase in PHASES}
        split = ", ".join(f"{share:.0%} {phase}" for phase, share in shares.items())
        measured = {"steps_per_s": round(speed, 1), "shares": shares, "waiting_for_cores": self._contention.share()}
        return Outcome(name, True, f"{speed:,.0f} steps/s: {split} ({settings})", measured)

    def _enter(self, name: str) -> str:
        now = time.perf_counter()
        self.seconds[self._phase] += now - self._since
        self._since = now
        left = self._phase
        self._phase = name
        return left


def _repeat(work: Callable[[], object], seconds: float) -> int:
    """At least once. Returns how often."""
    end = time.monotonic() + seconds
    count = 0
    while not count or time.monotonic() < end:
        work()
        count += 1
    return count


def _rnd(device: torch.device, seconds: float, name: str) -> Outcome:
    script = launcher.load("train-rnd")
    on_cpu = device.type == "cpu"  # which takes the same chunks from any rollout, and half a minute over a whole one
    config = script.Config(warmup_steps=4, rollout_steps=8 if on_cpu else script.Config.rollout_steps)
    factory = script.envs.factory(config.env, config)
    agent = script.Agent(config, probe(factory), device)
    clock = Clock(device)
    with VectorEnv(factory, config.num_envs, overlap=device.type == "cuda") as vector_env:
        actor = script.Actor(agent, vector_env)
        while actor.warmup_left:
            actor.warm_up()
        clock.watch(vector_env)

        def iteration() -> None:
            actor.collect()
            with clock.phase("updating", wait=True):
                script.update(agent, script.estimate(agent), 0)

        iteration()
        clock.restart()
        steps = _repeat(iteration, seconds) * config.num_envs * config.rollout_steps
        return clock.outcome(name, steps, "defaults, with 8-step rollouts" if on_cpu else "defaults")


def _dqn(device: torch.device, seconds: float, name: str) -> Outcome:
    script = launcher.load("train-dqn")
    config = script.Config(learning_starts=100, replay_size=50_000)
    clock = Clock(device)
    with (
        VectorEnv(script.envs.factory(config.env, config), config.num_envs) as vector_env,
        Spinning(device) as spinning,
    ):
        agent = script.Agent(config, vector_env.obs_shape, vector_env.num_actions, device)
        learner = script.Learner(agent, vector_env, script.make_replay(config, vector_env.obs_shape, device)[0])
        clock.watch(vector_env)
        steps = iter(range(config.total_steps))

        def four_steps() -> None:
            for _ in range(4):
                step = next(steps)
                actions = learner.act(step)
                with clock.phase("updating"):  # not waited for, as a GPU updates while the game steps
                    learner.learn(step)
                    learner.store(actions)
                spinning.adjust()

        for _ in range(config.learning_starts // 4 + 10):
            four_steps()
        clock.restart()
        return clock.outcome(name, 4 * _repeat(four_steps, seconds), "Rainbow's defaults, with a small replay")


def _a3c_steps_per_s(script: Any, workers: int, seconds: float) -> float:
    """Of a real run. The clock of --max-minutes would count the workers' start, so its length is set in steps."""
    steps = max(int(250 * seconds), 100) * workers
    config = script.Config(workers=workers, total_steps=steps, log_steps=steps, eval_steps=0)
    with tempfile.TemporaryDirectory() as folder:
        log = script.train(config, Path(folder, "run")) / "metrics.jsonl"
        return json.loads(log.read_text().splitlines()[0])["steps_per_s"]


def _a3c(_device: torch.device, seconds: float, name: str) -> Outcome:
    """On the CPU, which is its default. The shares are those of one worker."""
    script = launcher.load("train-a3c")
    config = script.Config()
    workers = min(config.workers, machine.cores())
    steps_per_s = _a3c_steps_per_s(script, workers, seconds)
    script.utils.set_up_threads(1)
    clock = Clock(script.CPU)
    with VectorEnv(script.envs.factory(config.env, config), 1, num_processes=1) as vector_env:
        vector_env.reset(env_seeds(config.seed, 1))
        shared = hogwild.SharedModel(*script.build(config, vector_env.spaces))
        worker = script.Worker(config, shared, vector_env, script.CPU)
        clock.watch(vector_env)

        def segment() -> None:
            played = worker.play()
            with clock.phase("updating"):
                worker.update(played, 0)

        segment()
        clock.restart()
        _repeat(segment, seconds / 4)
        return clock.outcome(name, 0, f"defaults on the CPU, with {workers} of its 16 workers", steps_per_s)


def check(trainer: str, device: torch.device, seconds: float) -> Iterator[Outcome]:
    """Times the trainer for about `seconds`, after a warm-up."""
    timing = {"rnd": _rnd, "dqn": _dqn, "a3c": _a3c}[trainer]
    yield attempt(f"{trainer}, speed", lambda name: timing(device, seconds, name))
