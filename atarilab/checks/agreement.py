"""Each fast path on the chosen device against plain torch on the CPU, with the same weights and real frames."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atarilab import launcher
from atarilab.checks.outcomes import Outcome, attempt
from atarilab.environments.vector import VectorEnv, env_seeds
from atarilab.kernels import switch
from atarilab.learning import graphs, hogwild

_CPU = torch.device("cpu")
_CALLS = 5  # by the last, a CUDA graph is being replayed
_ACTING_CALLS = 10  # and by the last of these, so is a graph on the CPU
_STANDING_STILL = {"lr": 1e-12, "max_grad_norm": 0.0}  # so that every call has the same answer
_TOLERANCES = {"float32": 0.01, "tf32": 0.05, "bf16": 0.2}
"""Of the relative error. Even in float32, rounding flips a few ReLUs."""


class Numbers(NamedTuple):
    """Of one update."""

    loss: float
    gradient: Tensor
    outputs: Tensor
    """What the network gives when acting."""
    graphs: list[graphs.Captured]


Compute = Callable[[torch.device, dict[str, Any]], Numbers]


def _flat_gradient(weights: Iterable[Any]) -> Tensor:
    return torch.cat([weight.grad.flatten() for weight in weights]).cpu()


def _vector_env(script: Any, config: Any, num_envs: int) -> VectorEnv:
    return VectorEnv(script.envs.factory(config.env, config), num_envs, num_processes=1)


def _rnd(policy: str) -> Compute:
    script = launcher.load("train-rnd")
    sizes = {"num_envs": 2, "rollout_steps": 16, "minibatches": 1, "warmup_steps": 0, "predictor_share": 1.0}
    base = {"policy": policy, **sizes, **_STANDING_STILL}
    config = script.Config(**base)
    with _vector_env(script, config, config.num_envs) as vector_env, switch.fast_kernels(False):
        torch.manual_seed(0)
        collector = script.Agent(config, vector_env.spaces, _CPU)
        script.Actor(collector, vector_env).collect()
    collected = collector.rollout

    def compute(device: torch.device, settings: dict[str, Any]) -> Numbers:
        torch.manual_seed(0)
        epochs = _CALLS if graphs.applies(device) else 1
        agent = script.Agent(script.Config(**base, **settings, epochs=epochs), vector_env.spaces, device)
        rollout = agent.rollout
        for name in ("starts", "values", "actions", "log_probs", "rewards", "terminated"):
            getattr(rollout, name).copy_(getattr(collected, name))
        rollout.obs.all.copy_(collected.obs.all)
        rollout.next_frames.all.copy_(collected.next_frames.all)
        with torch.no_grad():
            for t in range(_CALLS):
                choice = agent.act(rollout.obs.all[t], rollout.state, rollout.starts[t], rollout.rewards[t])
        loss = float(script.update(agent, script.estimate(agent), 0)["loss/total"])
        return Numbers(loss, _flat_gradient(agent.parameters), choice.values.cpu(), [agent.act, agent.updater.backward])

    return compute


def _dqn() -> Compute:
    script = launcher.load("train-dqn")
    base = {"noisy": False, "replay_size": 1000, **_STANDING_STILL}  # a GPU would draw other noise
    config = script.Config(**base)
    with _vector_env(script, config, 1) as vector_env:
        shape = vector_env.obs_shape
        replay, _ = script.make_replay(config, shape, _CPU)
        learner = script.Learner(script.Agent(config, shape, vector_env.num_actions, _CPU), vector_env, replay)
        for step in range(100):
            learner.store(learner.act(step))
    slots = replay.sample(config.batch_size, learner.random)

    def compute(device: torch.device, settings: dict[str, Any]) -> Numbers:
        torch.manual_seed(0)
        agent = script.Agent(script.Config(**base, **settings), shape, vector_env.num_actions, device)
        batch = replay.batch(slots, 1.0, device)
        for row in range(_ACTING_CALLS):
            with torch.no_grad():
                q = agent.q_values(batch.obs[row, None])
        for _ in range(_CALLS if graphs.applies(device) else 1):
            loss = float(agent.update(*batch)["loss/total"])
        return Numbers(loss, _flat_gradient(agent.parameters), q.cpu(), [agent.q_values, agent.update])

    return compute


def _a3c() -> Compute:
    script = launcher.load("train-a3c")
    config = script.Config(policy="lstm", envs_per_worker=4, **_STANDING_STILL)
    with _vector_env(script, config, config.envs_per_worker) as vector_env:
        vector_env.reset(env_seeds(0, vector_env.num_envs))
        shared = hogwild.SharedModel(*script.build(config, vector_env.spaces))
        played = script.Worker(config, shared, vector_env, _CPU).play()

    def compute(device: torch.device, _settings: dict[str, Any]) -> Numbers:
        worker = script.Worker(config, shared, vector_env, device)
        tensors = {name: value.to(device) for name, value in played._asdict().items() if name != "games"}
        segment = played._replace(**tensors)
        values = worker.local(segment.obs, segment.first_state, segment.starts).values.detach()
        with torch.no_grad():  # as a worker with one game acts
            for _ in range(_ACTING_CALLS):
                lone = worker.local(segment.obs[:1, :1], segment.first_state[:1], segment.starts[:1, :1]).values
        outputs = torch.cat([values, lone.expand_as(values)])  # the two paths weigh the same in the error
        loss = worker.update(segment, 0)["loss/total"]
        return Numbers(loss, _flat_gradient(worker.shared.parameters()), outputs.cpu(), [])

    return compute


def _error(found: Tensor, expected: Tensor) -> float:
    """Relative. A result that is not finite is as wrong as can be."""
    return float(((found - expected).norm() / expected.norm()).nan_to_num(nan=1e30, posinf=1e30))


def _compare(compute: Compute, plain: Numbers, device: torch.device, settings: dict[str, Any], name: str) -> Outcome:
    found = compute(device, settings)
    errors = {
        "loss": _error(torch.tensor(found.loss), torch.tensor(plain.loss)),
        "gradient": _error(found.gradient, plain.gradient),
        "acting": _error(found.outputs, plain.outputs),
    }
    precision = "bf16" if settings.get("bf16") else "tf32" if device.type == "cuda" else "float32"
    agrees = all(error <= _TOLERANCES[precision] for error in errors.values())
    detail = "relative errors: " + ", ".join(f"{what} {error:.0e}" for what, error in errors.items())
    expects_graphs = graphs.applies(device) and settings.get("cuda_graph", True)
    if expects_graphs and not all(graph.is_replaying for graph in found.graphs):
        return Outcome(name, False, f"no CUDA graph was captured. Use --no-cuda-graph. Without one, {detail}", errors)
    return Outcome(name, agrees, detail, errors)


def _variants(trainer: str, device: torch.device) -> dict[str, dict[str, Any]]:
    if trainer == "a3c" or device.type == "mps":
        return {"fast kernels": {}}
    if device.type == "cpu":
        return {"fast kernels": {}, "--bf16": {"bf16": True}}
    variants: dict[str, dict[str, Any]] = {"--no-cuda-graph": {"cuda_graph": False}, "CUDA graphs": {}}
    variants["--bf16"] = {"bf16": True}
    if trainer != "rnd with a GRU":  # whose loop is unrolled, which takes minutes
        variants["--compile"] = {"compile": True}
    return variants


def check(trainer: str, device: torch.device) -> Iterator[Outcome]:
    """One outcome for each fast path that the trainer has on this device."""
    preparations: dict[str, dict[str, Callable[[], Compute]]] = {
        "rnd": {"rnd": lambda: _rnd("cnn"), "rnd with a GRU": lambda: _rnd("gru")},
        "dqn": {"dqn": _dqn},
        "a3c": {"a3c": _a3c},
    }
    for label, prepare in preparations[trainer].items():
        compute = prepare()
        with switch.fast_kernels(False):
            plain = compute(_CPU, {})
        for variant, settings in _variants(label, device).items():
            yield attempt(f"{label}, {variant}", functools.partial(_compare, compute, plain, device, settings))
