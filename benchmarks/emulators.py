"""The vector env beside ale-py's C++ AtariVectorEnv: environment steps/s under random actions, on the same cores."""

import contextlib
import time
from collections.abc import Callable

import numpy as np
import tyro
from ale_py.vector_env import AtariVectorEnv

import envs
from atarilab.environments.vector import VectorEnv, env_seeds
from atarilab.system import machine
from benchmarks import measure


def main(game: str = "montezuma_revenge", num_envs: int = 32, rounds: int = 20, steps: int = 25) -> None:
    """The two take turns, so that a change in the machine's speed hits both.

    Args:
        game: A ROM name.
        num_envs: Games side by side.
        rounds: Timed turns of each, after one that is not.
        steps: Steps of every game in a turn.
    """
    measure.print_machine()
    peer = AtariVectorEnv(
        game, num_envs, num_threads=machine.cores(), repeat_action_probability=0.25, noop_max=0, use_fire_reset=False
    )
    with contextlib.closing(peer), VectorEnv(envs.factory(game, envs.EnvConfig()), num_envs) as vector_env:
        peer.reset(seed=0)
        vector_env.reset(env_seeds(0, num_envs))
        contestants: dict[str, Callable[[np.ndarray], object]] = {
            "AtariVectorEnv": peer.step,
            "VectorEnv": vector_env.step,
        }
        seconds: dict[str, list[float]] = {name: [] for name in contestants}
        for turn in np.random.default_rng(0).integers(vector_env.num_actions, size=(1 + rounds, steps, num_envs)):
            for name, step in contestants.items():
                start = time.perf_counter()
                for actions in turn:
                    step(actions)
                seconds[name].append(time.perf_counter() - start)
    speeds = {name: rounds * steps * num_envs / sum(turns[1:]) for name, turns in seconds.items()}
    for name, speed in speeds.items():
        print(f"{name:<28}{speed:>8,.0f} steps/s ({speed / speeds['AtariVectorEnv']:.2f}x)")


if __name__ == "__main__":
    tyro.cli(main)
