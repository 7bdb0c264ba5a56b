"""Many environments, stepped by a few processes through shared memory."""

import contextlib
import math
from collections.abc import Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np

from atarilab.environments import shard
from atarilab.environments.games import Game
from atarilab.environments.layouts import Layout
from atarilab.errors import RunError, UsageError
from atarilab.system import machine, processes

TRAINING, EVALUATION, WARM_UP = range(3)


def env_seeds(seed: int, count: int, purpose: int = TRAINING, first: int = 0) -> list[int]:
    """Seeds for environments `first` to `first + count` of a run: no two runs, purposes or indices share one."""
    sequences = (np.random.SeedSequence(seed, spawn_key=(purpose, index)) for index in range(first, first + count))
    return [int.from_bytes(sequence.generate_state(4).astype("<u4").tobytes(), "little") for sequence in sequences]


class Spaces(NamedTuple):
    """What an environment shows and takes."""

    obs_shape: tuple[int, ...]
    obs_dtype: np.dtype[Any]
    action_names: list[str]
    continuous: bool = False
    """An action is a vector with an entry for each name, not the index of one."""
    action_sizes: tuple[int, ...] = ()
    """Of MultiDiscrete actions: how many choices each entry has. The names are those of all choices, entry by entry."""
    layout: Layout | None = None
    """Of observations that mix images with vectors."""

    @property
    def num_actions(self) -> int:
        return len(self.action_names)

    @property
    def action_shape(self) -> tuple[int, ...]:
        if self.action_sizes:
            return (len(self.action_sizes),)
        return (self.num_actions,) if self.continuous else ()

    @property
    def discrete(self) -> bool:
        """An action is one index."""
        return not self.action_shape

    def random_actions(self, count: int, random: np.random.Generator) -> np.ndarray:
        """[count, ...] Uniform over the actions, or over [-1, 1] if they are continuous."""
        shape = (count, *self.action_shape)
        if self.continuous:
            return random.uniform(-1, 1, shape)
        return random.integers(self.action_sizes or self.num_actions, size=shape)

    def require_discrete(self, env_id: str) -> None:
        """For Q-learning, which needs a value for each action."""
        if not self.discrete:
            kind = "continuous (Box)" if self.continuous else "MultiDiscrete"
            raise UsageError(f"{env_id} has {kind} actions. Use train_rnd.py or train_a3c.py for those.")


def probe(factory: shard.EnvFactory) -> Spaces:
    """Makes one environment, to learn its spaces."""
    with contextlib.closing(factory()) as env:
        multi_discrete = isinstance(env.action_space, gymnasium.spaces.MultiDiscrete)
        return Spaces(
            obs_shape=env.observation_space.shape,
            obs_dtype=env.observation_space.dtype,
            action_names=env.action_names,
            continuous=bool(env.action_space.shape) and not multi_discrete,
            action_sizes=tuple(env.action_space.nvec.tolist()) if multi_discrete else (),
            layout=getattr(env, "layout", None),
        )


class Steps(NamedTuple):
    """One step of B environments. The arrays are views that the next step overwrites."""

    obs: np.ndarray
    """[B, ...] What to act on next. Where an episode ended, the first observation of the next one."""
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    """[B] A time limit ended the episode, and nothing else did."""
    final_obs: np.ndarray
    """[B, ...] The true last observation, where an episode ended. Other rows are stale."""
    games: list[tuple[int, Game]]
    """The games that ended, with their environments' indices in the vector env."""


class VectorEnv:
    """`num_envs` environments that reset within the step that ends an episode.

    `num_processes` (0: one per core) includes the caller, which steps a share itself rather than wait. With
    `overlap` it leaves all of them to that many workers, and `groups` has two halves: one steps while the caller
    computes the actions of the other. Neither choice changes what any environment does.
    """

    def __init__(self, factory: shard.EnvFactory, num_envs: int, num_processes: int = 0, overlap: bool = False) -> None:
        self.spaces = probe(factory)  # a bad id fails before any process starts
        self.num_envs = num_envs
        self.num_actions = self.spaces.num_actions
        self.obs_shape = self.spaces.obs_shape
        obs_dtype = self.spaces.obs_dtype
        self.overlap = overlap and num_envs > 1
        half = num_envs // 2
        self.groups = [slice(0, half), slice(half, num_envs)] if self.overlap else [slice(0, num_envs)]
        action_dtype = np.float32 if self.spaces.continuous else np.int64
        shard.require_shared(2 * num_envs * math.prod(self.obs_shape) * obs_dtype.itemsize, "Use fewer environments.")
        shared = {
            "obs": shard.SharedArray((num_envs, *self.obs_shape), obs_dtype),
            "final_obs": shard.SharedArray((num_envs, *self.obs_shape), obs_dtype),
            "actions": shard.SharedArray((num_envs, *self.spaces.action_shape), action_dtype),
            "idle": shard.SharedArray((num_envs,), np.bool_),
            "rewards": shard.SharedArray((num_envs,), np.float32),
            "terminated": shard.SharedArray((num_envs,), np.bool_),
            "truncated": shard.SharedArray((num_envs,), np.bool_),
        }
        self._arrays = {name: array.view() for name, array in shared.items()}
        self.obs = self._arrays["obs"]

        available = num_processes or machine.cores()
        count = min(available, num_envs - half if self.overlap else num_envs)
        shares = [range(first, num_envs, count) for first in range(count)]
        own_share = range(0) if self.overlap else shares.pop()
        self._pipes: list[Connection] = []
        self._workers: list[BaseProcess] = []
        in_main_script = getattr(factory, "func", factory).__module__ == "__main__"
        for share in shares:
            ours, theirs = processes.SPAWN.Pipe()
            worker = processes.start(shard.serve, theirs, factory, share, shared, import_main=in_main_script)
            self._workers.append(worker)
            self._pipes.append(ours)
            theirs.close()
        try:
            self._own = shard.Shard(factory, own_share, shared)
        except BaseException:
            self._end_workers()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(self, seeds: list[int]) -> np.ndarray:
        """Starts a new game in every environment, each from its own seed."""
        self._call("reset", seeds)
        return self.obs

    def send(self, actions: np.ndarray, group: slice, idle: np.ndarray | bool = False) -> None:
        """Sets the workers stepping `group`. Groups are received in the order they were sent."""
        self._arrays["actions"][group] = actions
        self._arrays["idle"][group] = idle
        self._request("step", group)

    def receive(self, group: slice) -> Steps:
        """Finishes the step that `send` began."""
        ended = [self._own.step(group)]
        ended += self._replies()
        views = {name: array[group] for name, array in self._arrays.items() if name in Steps._fields}
        return Steps(**views, games=sorted(game for games in ended for game in games))

    def step(self, actions: np.ndarray, idle: np.ndarray | bool = False) -> Steps:
        """Steps every environment. Those in the mask `idle`, and their rows of the results, stay as they are."""
        everyone = slice(0, self.num_envs)
        self.send(actions, everyone, idle)
        return self.receive(everyone)

    def call(self, method: str, arguments: list[tuple[Any, ...]] | None = None) -> list[Any]:
        """Calls a method of every environment, in its own process and with its own arguments."""
        shares = self._call("call", method, arguments or [()] * self.num_envs)
        results = {index: result for share in shares for index, result in share.items()}
        return [results[index] for index in range(self.num_envs)]

    def state_dict(self) -> dict[str, Any]:
        return {"envs": self.call("state_dict"), "obs": [row.tobytes() for row in self.obs]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.call("load_state_dict", [(env,) for env in state["envs"]])
        self.obs[:] = np.frombuffer(b"".join(state["obs"]), self.obs.dtype).reshape(self.obs.shape)

    def close(self) -> None:
        """Ends the workers."""
        self._end_workers()
        self._own.close()

    def _end_workers(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        processes.end(self._workers)

    def _call(self, method: str, *args: Any) -> list[Any]:
        self._request(method, *args)
        own_result = getattr(self._own, method)(*args)
        return [own_result, *self._replies()]

    def _request(self, method: str, *args: Any) -> None:
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # a dead worker is reported when its reply is due
                pipe.send((method, args))

    def _replies(self) -> list[Any]:
        replies = []
        for pipe, worker in zip(self._pipes, self._workers, strict=True):
            try:
                reply = pipe.recv()
            except (EOFError, OSError):
                raise RunError(f"an environment worker {processes.cause_of_death(worker)}.") from None
            if isinstance(reply, shard.Failure):
                if reply.refused:
                    raise UsageError(reply.traceback)
                raise RunError(f"an environment worker raised:\n{reply.traceback}")
            replies.append(reply)
        return replies
