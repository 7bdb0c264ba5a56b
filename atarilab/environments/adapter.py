"""Gives any Gymnasium environment the interface of the Atari one: arrays, whole-game records, saved state."""

import contextlib
import importlib
import importlib.util
import re
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from atarilab.environments import conversion, games, interface, mario, scores
from atarilab.errors import UsageError, suggest


def _unknown(env_id: str) -> UsageError:
    game = games.atari_game(re.sub(r"[-_]?ram(?=(noframeskip|deterministic)?(-v\d)?$)", "", env_id.lower()))
    if game:
        return UsageError(
            f"--env {env_id} asks for RAM observations, and ale-py has no such ids any more. For the screen, use "
            f'--env {game}.\nFor RAM, register the game with obs_type="ram": see docs/own-environments.md.'
        )
    known = games.known_ids()
    hint = suggest(env_id, known) or suggest(games.bare_name(env_id), known)
    return UsageError(f"unknown environment {env_id!r}.{hint} For your own, use --env module:Id.")


def _allow_own_module(env_id: str) -> None:
    if ":" in env_id and not all(part.isidentifier() for part in env_id.partition(":")[0].split(".")):
        raise UsageError(f"--env {env_id}: before the colon, give a module's name, such as my_game, not a path.")
    if ":" in env_id and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # where a user's own module is


def find_spec(env_id: str) -> gymnasium.envs.registration.EnvSpec | None:
    """The registration that `module:Id` names. None if there is none, of which making it tells the cause."""
    _allow_own_module(env_id)
    module, _, name = env_id.partition(":")
    try:
        importlib.import_module(module)
    except (ImportError, gymnasium.error.Error):
        return None
    return gymnasium.registry.get(name)


def _make(env_id: str, render_mode: str | None) -> gymnasium.Env[Any, Any]:
    _allow_own_module(env_id)
    if env_id.startswith(("MiniGrid-", "BabyAI-")):
        if importlib.util.find_spec("minigrid") is None:
            raise UsageError(f"--env {env_id} needs MiniGrid: pip install minigrid")
        importlib.import_module("minigrid")
    if mario.is_mario(env_id):
        mario.register(env_id)
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    try:
        env = gymnasium.make(env_id, **options)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise UsageError(f"--env {env_id} needs a module that cannot be imported: {error}") from None
    except (TypeError, AttributeError) as error:
        if not re.search("must inherit from|incompatible with Gymnasium|must specify an", str(error)):
            raise  # a fault in the user's own code, which its traceback helps to find
        raise UsageError(
            f"--env {env_id} cannot be made. Its class must inherit from gymnasium.Env, not from old Gym's, "
            "and set observation_space and action_space."
        ) from None
    except (gymnasium.error.Error, ValueError) as error:
        if env_id.rpartition(":")[2] in gymnasium.registry:
            raise UsageError(f"--env {env_id} cannot be made: {error}") from None
        raise _unknown(env_id) from None
    env = interface.checked(scores.mended(env), env_id)
    return mario.with_movements(env) if mario.is_mario(env_id) else env


class Preprocessing(NamedTuple):
    """Atari's treatment of the screen, for another pixel environment. One of its own steps is then a frame."""

    frame_skip: int = 1
    """Frames for which an action is held. Their rewards are added up, and the last one is observed."""
    frame_stack: int = 1
    """Observed frames in one observation: newest last, and zeros before the episode's start."""


class AdaptedEnv(gymnasium.Env[np.ndarray, Any]):
    """Observations and actions are converted as `conversion` says. An `info["state_id"]` goes into the game's trail.

    A checkpoint cannot hold a foreign object, so the state is the episode's seed and actions, which are replayed.
    """

    def __init__(
        self,
        env_id: str,
        max_episode_steps: int,
        frame_size: int,
        render_mode: str | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self._env = _make(env_id, None)
        if render_mode:
            if "rgb_array" not in self._env.metadata.get("render_modes", ()):
                raise UsageError(f"{env_id} cannot be drawn. Give it the render mode rgb_array.")
            self._env.close()
            self._env = _make(env_id, "rgb_array")
        self._id = env_id
        self._max_steps = max_episode_steps
        self.metadata = self._env.metadata
        self.render_mode = render_mode
        self.observe = conversion.Observer(env_id, self._env.observation_space, frame_size, preprocessing is not None)
        self._effect = conversion.Effector(env_id, self._env.action_space)
        self._frame_skip, self._frame_stack = preprocessing or Preprocessing()
        self.observation_space = conversion.stacked(self.observe.space, self._frame_stack)
        self.layout = self.observe.layout
        self.action_space = self._effect.space
        self.action_names = mario.action_names() if mario.is_mario(env_id) else self._effect.names
        self._seed = 0
        self._score = 0.0
        self._actions: list[Any] = []
        self._places: list[int] = []
        self._last = np.zeros(0)
        self._skipped_screens: list[np.ndarray] = []

    def observe_as_first(self, observation: Any) -> np.ndarray:
        """What the agent would see if an episode began with this observation of the environment's own."""
        frame = self.observe(observation)
        return np.concatenate([np.zeros_like(frame)] * (self._frame_stack - 1) + [frame])

    def _see(self, observation: Any, info: Mapping[str, Any]) -> np.ndarray:
        if "state_id" in info:
            with contextlib.suppress(TypeError, ValueError):  # only an integer makes a trail
                self._places.append(int(info["state_id"]))
        frame = self.observe(observation)
        earlier = self._last[len(frame) :]
        self._last = np.concatenate([earlier, frame]) if len(earlier) else frame
        return self._last

    def _begin(self, seed: int) -> np.ndarray:
        self._seed = seed
        self._score = 0.0
        self._actions = []
        self._places = []
        self._last = np.zeros(self.observation_space.shape or (), self.observation_space.dtype)
        self._skipped_screens = []
        observation, info = self._env.reset(seed=seed)
        return self._see(observation, info)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._begin(int(self.np_random.integers(2**31))), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._actions.append(np.asarray(action).tolist())
        observation, reward, terminated, truncated, info = self._hold(self._actions[-1])
        obs = self._see(observation, info)
        self._score += float(reward)
        truncated = not terminated and (truncated or len(self._actions) == self._max_steps)
        info = {key: value for key, value in info.items() if key != "game"}
        if terminated or truncated:
            info["game"] = games.Game(self._score, len(self._actions), bool(truncated), trail=self._trail())
        return obs, float(reward), bool(terminated), bool(truncated), info

    def _hold(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Plays `frame_skip` frames, or fewer if the episode ends."""
        total = 0.0
        for frame in range(self._frame_skip):
            if frame and self.render_mode == "rgb_array_list":
                self._skipped_screens.append(np.array(self._screen()))  # an emulator draws over the same array
            observation, reward, terminated, truncated, info = self._env.step(self._effect(action))
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info

    def _trail(self) -> games.Trail | None:
        if len(self._places) != len(self._actions) + 1:
            return None
        discrete = isinstance(self.action_space, gymnasium.spaces.Discrete)
        return games.Trail(tuple(self._places), tuple(self._actions) if discrete else ())

    def _screen(self) -> Any:
        try:
            return self._env.render()
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self._id} cannot be drawn: {error}") from None

    def render(self) -> Any:
        """The screen or, in `rgb_array_list` mode, a list of it and those skipped since the last call."""
        if self.render_mode != "rgb_array_list":
            return self._screen()
        screens = [*self._skipped_screens, self._screen()]
        self._skipped_screens = []
        return screens

    def close(self) -> None:
        self._env.close()

    def state_dict(self) -> dict[str, Any]:
        random = self.np_random.bit_generator.state
        return {"random": random, "seed": self._seed, "actions": list(self._actions), "last": self._last.tobytes()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.np_random.bit_generator.state = state["random"]
        self._begin(state["seed"])
        for action in state["actions"]:
            *_, info = self.step(action)
            if "game" in info:  # only if the environment draws randomness that its seed does not fix
                self._begin(state["seed"])
                break
        if self._last.tobytes() != state["last"]:
            warnings.warn(f"{self._id} does not repeat itself from a seed, so this resume is not exact.", stacklevel=1)
