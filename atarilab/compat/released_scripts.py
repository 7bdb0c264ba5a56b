"""Functions and signatures that the scripts of release 0.1.0 had, on top of today's scripts."""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atarilab.learning import ppo, rollout
from atarilab.learning import ranks as data_parallel
from atarilab.playing import evaluation
from atarilab.runs import announcements
from atarilab.runs.run import Run


def _envs() -> Any:
    """The top-level file, which the script that hands out these functions has imported."""
    return sys.modules["envs"]


def warm_up(actor: Any, run: Run) -> None:
    """Plays what is left of the warm-up, with a progress bar."""
    for _ in run.phase("warm-up", actor.config.warmup_steps, actor.warmup_left):
        actor.warm_up()


def expected_memory(config: Any, obs_shape: Sequence[int], num_envs: int, device: torch.device) -> str:
    """An estimate for a process with `num_envs`, in words. A run that cannot fit is refused."""
    frame_shape = None if config.bonus == "none" else _envs().frame_shape(config.env, config, obs_shape)
    return rollout.require_memory(config.rollout_steps, num_envs, obs_shape, device, frame_shape, config.bonus_features)


def warn_if_slow(agent: Any, steps_left: int) -> None:
    """Says so if the run would take this CPU a week or more."""
    budget = types.SimpleNamespace(steps_left=steps_left)
    announcements.warn_if_slow(budget, agent.forward, agent.rollout, agent.config.epochs)


def _evaluate(agent: Any, run: Run, as_episodes: bool) -> bool:
    factory = _envs().factory(agent.config.env, agent.config)
    return evaluation.evaluate_run(run, agent.player(), factory, agent.config, as_episodes)


def evaluate_dqn(agent: Any, run: Run) -> bool:
    """Scores the agent. False if the run was stopped meanwhile."""
    return _evaluate(agent, run, as_episodes=False)


def evaluate_route(agent: Any, run: Run) -> bool:
    """Scores the agent, and logs the games as episodes too. False if the run was stopped meanwhile."""
    return _evaluate(agent, run, as_episodes=True)


def _also_on_indices(loss: Callable[..., Any], on_indices: Callable[..., dict[str, Tensor]]) -> Callable[..., Any]:
    """`policy_loss` took flat indices in the place of a batch, and gave sums."""

    @functools.wraps(loss)
    def either(*args: Any, **kwargs: Any) -> Any:
        if "chunk" in kwargs or (len(args) > 1 and isinstance(args[1], Tensor)):
            return {name: values.sum() for name, values in on_indices(*args, **kwargs).items()}
        return loss(*args, **kwargs)

    return either


class _ShardingSeeds:
    """A rank's own vector env, which today's actor hands the seeds of all ranks."""

    def __init__(self, vector_env: Any, ranks: data_parallel.Ranks) -> None:
        self._vector_env = vector_env
        self._ranks = ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._vector_env, name)

    def reset(self, seeds: list[int]) -> Any:
        return self._vector_env.reset(self._ranks.shard(seeds))


def adapt_rnd(namespace: dict[str, Any]) -> None:
    loss = namespace["policy_loss"]
    make_agent = namespace["Agent"].__init__
    make_actor = namespace["Actor"].__init__

    def on_indices(agent: Any, chunk: Tensor, advantages: Tensor, value_targets: Tensor) -> dict[str, Tensor]:
        return loss(agent, ppo.take(agent.rollout, chunk, advantages, value_targets))

    @functools.wraps(make_agent)
    def agent_with_ranks(self: Any, *args: Any, ranks: Any = None, **kwargs: Any) -> None:
        if args and isinstance(args[-1], data_parallel.Ranks):
            ranks = args[-1]
            args = args[:-1]
        with data_parallel.as_current(ranks or data_parallel.current()):
            make_agent(self, *args, **kwargs)
        for obs_normaliser in self.obs_normalisers if ranks else ():
            obs_normaliser.ranks = ranks

    @functools.wraps(make_actor)
    def actor_on_any_vector_env(self: Any, agent: Any, vector_env: Any, *args: Any, **kwargs: Any) -> None:
        if agent.rollout.ranks.world_size > 1 and not isinstance(vector_env, data_parallel.ShardedVectorEnv):
            vector_env = _ShardingSeeds(vector_env, agent.rollout.ranks)
        make_actor(self, agent, vector_env, *args, **kwargs)

    namespace["policy_loss"] = _also_on_indices(loss, on_indices)
    namespace["Agent"].__init__ = agent_with_ranks
    namespace["Actor"].__init__ = actor_on_any_vector_env


def adapt_route(namespace: dict[str, Any]) -> None:
    loss = namespace["policy_loss"]

    def on_indices(agent: Any, chunk: Tensor, advantages: Tensor, targets: Tensor, left: float) -> dict[str, Tensor]:
        return loss(agent, ppo.take(agent.rollout, chunk, advantages, targets[..., None]), left)

    namespace["policy_loss"] = _also_on_indices(loss, on_indices)


def adapt_a3c(namespace: dict[str, Any]) -> None:
    def evaluate(self: Any, run: Run) -> bool:
        return _evaluate(self, run, as_episodes=False)

    namespace["Owner"].evaluate = evaluate
