"""One process's share of a vector env: its environments, the memory it writes to, and the worker's loop."""

import math
import os
import shutil
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from atarilab.environments.games import Game
from atarilab.errors import UsageError
from atarilab.system import machine, processes, signals

EnvFactory = Callable[[], Any]
"""Makes a Gymnasium environment that also has `action_names`, `state_dict` and `load_state_dict`. It must pickle."""

_SHARED_MEMORY = Path("/dev/shm")


def require_shared(size: int, advice: str) -> None:
    """Refuses shared memory that cannot fit, which would otherwise kill the process when first written to."""
    places = [place for place in (_SHARED_MEMORY, Path(tempfile.gettempdir())) if place.is_dir()]  # as Python chooses
    free = max(shutil.disk_usage(place).free for place in places)
    if os.name == "posix" and size > free:
        raise UsageError(
            f"{machine.format_bytes(size)} of shared memory is needed, and {machine.format_bytes(free)} is free. "
            f"{advice} Or enlarge /dev/shm (Docker: --shm-size)."
        )


class SharedArray:
    """An array that spawned processes share. Its file is unlinked at once, so that no crash can leave it behind."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._shape = shape
        self._dtype = np.dtype(dtype)
        self._memory = processes.SPAWN.RawArray("B", math.prod(shape) * self._dtype.itemsize)

    def view(self) -> np.ndarray:
        """The array, as this process sees it."""
        return np.frombuffer(memoryview(self._memory), self._dtype).reshape(self._shape)


class Failure(NamedTuple):
    """A worker's reply when it has raised."""

    traceback: str
    """Or the message alone, if the cause is known."""
    diverged: bool = False
    refused: bool = False
    """The cause is bad input, such as an environment that breaks Gymnasium's interface."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """For the exception that is being handled."""
        refused = isinstance(error, UsageError)
        return cls(str(error) if refused else traceback.format_exc(), refused=refused)


class Shard:
    """Steps the environments `indices` of a vector env, each into its row of the shared arrays."""

    def __init__(self, factory: EnvFactory, indices: range, shared: Mapping[str, SharedArray]) -> None:
        self._envs = {index: factory() for index in indices}
        self._arrays = {name: array.view() for name, array in shared.items()}

    def reset(self, seeds: list[int]) -> None:
        """Starts a new game everywhere."""
        for index, env in self._envs.items():
            self._arrays["obs"][index] = env.reset(seed=seeds[index])[0]

    def step(self, group: slice) -> list[tuple[int, Game]]:
        """Steps this shard's members of `group`, resetting within the step, and returns the games that ended."""
        arrays = self._arrays
        ended = []
        for index, env in self._envs.items():
            if not group.start <= index < group.stop or arrays["idle"][index]:
                continue
            obs, reward, terminated, truncated, info = env.step(arrays["actions"][index])
            arrays["rewards"][index] = reward
            arrays["terminated"][index] = terminated
            arrays["truncated"][index] = truncated
            if terminated or truncated:
                arrays["final_obs"][index] = obs
                obs = env.reset()[0]
                if "game" in info:
                    ended.append((index, info["game"]))
            arrays["obs"][index] = obs
        return ended

    def call(self, method: str, arguments: list[tuple[Any, ...]]) -> dict[int, Any]:
        """Calls a method of each environment. Arguments and results go by the index in the vector env."""
        return {index: getattr(env, method)(*arguments[index]) for index, env in self._envs.items()}

    def close(self) -> None:
        """Closes every environment."""
        for env in self._envs.values():
            env.close()


def serve(pipe: Connection, factory: EnvFactory, indices: range, shared: Mapping[str, SharedArray]) -> None:
    """A worker's life: call the shard's methods as told, until the vector env closes the pipe or dies."""
    signals.leave_to_parent()
    processes.die_with_parent()
    shard = None
    reply: Any = None
    try:
        shard = Shard(factory, indices, shared)
    except Exception as error:
        reply = Failure.of(error)
    try:
        while True:
            method, args = pipe.recv()
            if not isinstance(reply, Failure):
                try:
                    reply = getattr(shard, method)(*args)
                except Exception as error:
                    reply = Failure.of(error)
            pipe.send(reply)
    except (EOFError, OSError):
        if shard is not None:
            shard.close()
