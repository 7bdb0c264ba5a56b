"""Runs CleanRL's ppo_rnd_envpool.py as published, and prints its steps/s. Arguments: environments, timed updates.

The script imports gym and envpool as they were in 2022. It gets stand-ins built on ale-py's C++ vector environment.
"""

import sys
import types
from typing import Any

import gymnasium
from ale_py.vector_env import AtariVectorEnv
from gymnasium.wrappers import utils as wrapper_utils

from benchmarks.peers import cleanrl

ROLLOUT_STEPS = 128


class Wrapper:
    """What the script inherits from the old gym.Wrapper. It also translates to the old step format."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.action_space = env.action_space
        self.observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.single_observation_space = env.observation_space
        self.close = env.close

    def reset(self) -> Any:
        return self._env.reset(seed=1)[0]

    def step(self, actions: Any) -> tuple[Any, ...]:
        obs, rewards, terminated, truncated, info = self._env.step(actions)
        ended = terminated | truncated
        return obs, rewards, ended, {"lives": info["lives"], "reward": rewards, "terminated": ended * 1}


def make(*_: object, num_envs: int, **__: object) -> Any:
    """In the place of envpool.make, whose spaces are those of one environment."""
    env = AtariVectorEnv("montezuma_revenge", num_envs, repeat_action_probability=0.25)
    spaces = {"action_space": env.single_action_space, "observation_space": env.single_observation_space}
    return types.SimpleNamespace(reset=env.reset, step=env.step, close=env.close, **spaces)


def main() -> None:
    num_envs, updates = map(int, sys.argv[1:])
    batch = num_envs * ROLLOUT_STEPS
    stand_ins: dict[str, Any] = {
        "envpool": types.SimpleNamespace(make=make),
        "gym": types.SimpleNamespace(Wrapper=Wrapper, spaces=gymnasium.spaces, __version__="0.23.1"),
        "gym.wrappers.normalize": wrapper_utils,
    }
    sys.modules.update(stand_ins)
    flags = f"--num-envs {num_envs} --total-timesteps {batch * (1 + updates)} --num-iterations-obs-norm-init 1"
    finished = cleanrl.report_times("ppo_rnd_envpool", flags)
    print(batch * updates / (finished[-1] - finished[0]))


if __name__ == "__main__":
    main()
