"""Gives any Gymnasium environment the interface of the Atari one: arrays, whole-game records, saved state."""

import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from atarilab.errors import UsageError, suggest
from atarilab.worlds import games

_SMALLEST_IMAGE = 44  # below this the convolutional encoders have no output, so the pixels are used as a vector


def _is_image(space: spaces.Space[Any]) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) not in (2, 3):
        return False
    return min(space.shape[:2]) >= _SMALLEST_IMAGE and space.shape[2:] in ((), (1,), (3,), (4,))


def _make(env_id: str, render_mode: str | None) -> gymnasium.Env[Any, Any]:
    if ":" in env_id and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # where a user's own module is
    try:
        return gymnasium.make(env_id, **({"render_mode": render_mode} if render_mode else {}))  # type: ignore[arg-type]
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise UsageError(f"--env {env_id} needs a module that cannot be imported: {error}") from None
    except (gymnasium.error.Error, ValueError) as error:
        if env_id.rpartition(":")[2] in gymnasium.registry:
            raise UsageError(f"--env {env_id} cannot be made: {error}") from None
        known = games.known_ids()
        hint = suggest(env_id, known) or suggest(games.bare_name(env_id), known)
        raise UsageError(f"unknown environment {env_id!r}.{hint} For your own, use --env module:Id.") from None


class AdaptedEnv(gymnasium.Env[np.ndarray, Any]):
    """Images become uint8 [channels, height, width], and every other observation a float32 vector.

    A checkpoint cannot hold a foreign object, so the state is the episode's seed and actions, which are replayed.
    """

    def __init__(self, env_id: str, max_episode_steps: int, render_mode: str | None = None) -> None:
        self._env = _make(env_id, None)
        if render_mode:
            if "rgb_array" not in self._env.metadata.get("render_modes", ()):
                raise UsageError(f"{env_id} cannot be drawn. Give it the render mode rgb_array.")
            self._env.close()
            self._env = _make(env_id, "rgb_array")
        self._id, self._max_steps = env_id, max_episode_steps
        self.metadata, self.render_mode = self._env.metadata, render_mode
        observations, actions = self._env.observation_space, self._env.action_space
        if not isinstance(actions, spaces.Discrete):
            raise UsageError(f"{env_id} has {type(actions).__name__} actions. Only Discrete actions are supported.")
        self._first_action = int(actions.start)
        self.action_space = spaces.Discrete(int(actions.n))
        self.action_names = [str(action) for action in range(actions.n)]
        self._images = _is_image(observations)
        if self._images:
            self.observation_space = spaces.Box(0, 255, self._observe(observations.sample()).shape, np.uint8)
        else:
            try:
                size = spaces.flatdim(observations)
            except (NotImplementedError, ValueError):
                raise UsageError(f"{env_id} has observations {observations}. Wrap it to give an array.") from None
            self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self._seed, self._score = 0, 0.0
        self._actions: list[int] = []
        self._last = np.zeros(0)

    def _observe(self, observation: Any) -> np.ndarray:
        if self._images:
            self._last = np.atleast_3d(observation).transpose(2, 0, 1).copy()
        else:
            self._last = np.array(spaces.flatten(self._env.observation_space, observation), np.float32)
        return self._last

    def _begin(self, seed: int) -> np.ndarray:
        self._seed, self._score, self._actions = seed, 0.0, []
        return self._observe(self._env.reset(seed=seed)[0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._begin(int(self.np_random.integers(2**31))), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._env.step(self._first_action + int(action))
        self._actions.append(int(action))
        self._score += float(reward)
        truncated = not terminated and (truncated or len(self._actions) == self._max_steps)
        info = {key: value for key, value in info.items() if key != "game"}
        if terminated or truncated:
            info["game"] = games.Game(self._score, len(self._actions), bool(truncated))
        return self._observe(observation), float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        try:
            screen: Any = self._env.render()
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self._id} cannot be drawn: {error}") from None
        return [screen] if self.render_mode == "rgb_array_list" else screen

    def close(self) -> None:
        self._env.close()

    def state_dict(self) -> dict[str, Any]:
        random = self.np_random.bit_generator.state
        return {"random": random, "seed": self._seed, "actions": list(self._actions), "last": self._last.tobytes()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.np_random.bit_generator.state = state["random"]
        self._begin(state["seed"])
        for action in state["actions"]:
            if "game" in self.step(action)[4]:  # only if the environment draws randomness that its seed does not fix
                self._begin(state["seed"])
                break
        if self._last.tobytes() != state["last"]:
            warnings.warn(f"{self._id} does not repeat itself from a seed, so this resume is not exact.", stacklevel=1)
