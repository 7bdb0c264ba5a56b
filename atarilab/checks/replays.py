"""CUDA graphs in real training: against plain calls on the same device, past an audit, and after a failed capture."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from atarilab import launcher
from atarilab.checks.outcomes import Outcome, attempt
from atarilab.config import presets
from atarilab.environments.vector import VectorEnv
from atarilab.learning import graphs

_UPDATES = 36  # the first audit of a captured graph is behind them
_SMALL = {"num_envs": 1, "batch_size": 8, "replay_size": 500, "learning_starts": 40, "steps_per_update": 1.0}


def _played(preset: str, device: torch.device, **settings: Any) -> tuple[Any, torch.Tensor]:
    """A learner that has made its updates, each on a batch of its own, and how they have moved its weights."""
    script = launcher.load("train-dqn")
    config = script.Config.from_values(presets.read_preset(preset, script.PRESETS) | _SMALL | settings)
    torch.manual_seed(0)
    with VectorEnv(script.envs.factory(config.env, config), 1, num_processes=1) as vector_env:
        agent = script.Agent(config, vector_env.obs_shape, vector_env.num_actions, device)
        learner = script.Learner(agent, vector_env, script.make_replay(config, vector_env.obs_shape, device)[0])
        before = torch.cat([weight.detach().flatten() for weight in agent.parameters])
        for step in range(config.learning_starts + _UPDATES):
            actions = learner.act(step)
            learner.learn(step)
            learner.store(actions)
    return learner, torch.cat([weight.detach().flatten() for weight in agent.parameters]) - before


def _same_training(device: torch.device, name: str) -> Outcome:
    """Nature DQN's first actions are random, so both see the same batches."""
    _, expected = _played("dqn", device, cuda_graph=False, optimiser_eps=0.01)
    learner, found = _played("dqn", device, optimiser_eps=0.01)
    error = float((found - expected).norm() / expected.norm())
    is_sound = learner.agent.update.is_replaying and error < 0.05
    return Outcome(name, is_sound, f"{_UPDATES} updates move the weights as plain ones do, to within {error:.0e}")


def _fresh_noise(preset: str, device: torch.device, name: str) -> Outcome:
    learner, moved = _played(preset, device, epsilon_schedule="none")
    agent = learner.agent
    obs = torch.zeros(1, *agent.online.init_kwargs["obs_shape"], dtype=torch.uint8, device=device)
    with torch.no_grad():
        first = agent.q_values(obs).clone()
        second = agent.q_values(obs)
    faults = {
        "no graph was captured": not (agent.update.is_replaying and agent.q_values.is_replaying),
        "every replay draws the same noise": first.equal(second),
        "the weights did not move": not 0 < float(moved.norm()) < float("inf"),
    }
    found = [fault for fault, holds in faults.items() if holds]
    return Outcome(name, not found, "; ".join(found) or "acting and the update are replayed, with fresh noise")


def _failed_capture(device: torch.device, name: str) -> Outcome:
    x = torch.ones(1, device=device)
    try:
        graphs.RECORDERS[device.type]().capture(lambda: (x + torch.randn_like(x)).item())
    except RuntimeError:
        drawn = float(torch.randn_like(x))
        return Outcome(name, True, f"the device still draws random numbers ({drawn:.2f})")
    return Outcome(name, False, "a capture that reads a result back did not fail")


def check(device: torch.device) -> Iterator[Outcome]:
    """Nothing, on a device that has no graphs."""
    if not graphs.applies(device):
        return
    yield attempt("dqn, CUDA graphs", functools.partial(_same_training, device))
    for preset in ("rainbow", "btr"):
        yield attempt(f"{preset}, CUDA graphs", functools.partial(_fresh_noise, preset, device))
    yield attempt("after a failed capture", functools.partial(_failed_capture, device))
