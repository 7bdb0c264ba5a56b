"""Runs Stable-Baselines3 on Breakout, and prints its steps/s. Arguments: dqn or a2c, environments, timed steps."""

import sys
import time
from typing import Any

import ale_py
import gymnasium
from torch import Tensor, nn

try:
    import stable_baselines3 as sb3
    from stable_baselines3.common import env_util, torch_layers, vec_env
except ImportError:
    raise SystemExit("Install the peer: pip install stable-baselines3") from None

UNTIMED_STEPS = 800


class A3cEncoder(torch_layers.BaseFeaturesExtractor):
    """The network of Mnih et al. (2016), up to its two output layers."""

    def __init__(self, observation_space: Any) -> None:
        super().__init__(observation_space, 256)
        self.first = nn.Conv2d(4, 16, 8, 4)
        self.second = nn.Conv2d(16, 32, 4, 2)
        self.dense = nn.Linear(32 * 9 * 9, 256)

    def forward(self, obs: Tensor) -> Tensor:
        return self.dense(self.second(self.first(obs).relu()).relu().flatten(1)).relu()


def main() -> None:
    algorithm = sys.argv[1]
    num_envs = int(sys.argv[2])
    steps = int(sys.argv[3])
    gymnasium.register_envs(ale_py)
    games = vec_env.VecFrameStack(env_util.make_atari_env("BreakoutNoFrameskip-v4", num_envs, seed=1), n_stack=4)
    model: Any
    if algorithm == "dqn":
        nearly_greedy: dict[str, Any] = {"exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
        model = sb3.DQN("CnnPolicy", games, buffer_size=100_000, learning_starts=600, train_freq=4, **nearly_greedy)
    else:
        model = sb3.A2C("CnnPolicy", games, n_steps=5, policy_kwargs={"features_extractor_class": A3cEncoder})
    model.learn(UNTIMED_STEPS)
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    print((model.num_timesteps - UNTIMED_STEPS) / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
