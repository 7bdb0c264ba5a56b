"""Holding a user's environment to Gymnasium's interface, so that a departure is refused by name."""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from atarilab.errors import UsageError

_RESET = "reset(self, *, seed=None, options=None) -> (observation, info)"
_STEP = "step(self, action) -> (observation, reward, terminated, truncated, info)"
_ADDED_BY_MAKE = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)


def describe(value: Any) -> str:
    """A short account of what an environment gave."""
    if hasattr(value, "shape") and value.shape:
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, tuple):
        return f"{len(value)} values"
    return reprlib.repr(value)


class _Checked(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives rewards as floats and flags as bools."""

    def __init__(self, env: gymnasium.Env[Any, Any], env_id: str) -> None:
        super().__init__(env)
        self._id = env_id
        try:
            inspect.signature(env.reset).bind(seed=None, options=None)
        except TypeError:
            raise self._outdated("reset does not take seed and options") from None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        result: Any = self.env.reset(seed=seed, options=options)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self._outdated(f"reset returned {describe(result)}")
        observation, info = result
        return observation, self._info("reset", info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        result: Any = self.env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise self._outdated(f"step returned {describe(result)}")
        observation, reward, terminated, truncated, info = result
        return (
            observation,
            self._number("reward", reward),
            terminated is not None and bool(self._number("terminated", terminated)),
            truncated is not None and bool(self._number("truncated", truncated)),
            self._info("step", info),
        )

    def _number(self, name: str, value: Any) -> float:
        try:
            single = np.asarray(value).item() if isinstance(value, np.ndarray | list | tuple) else value
            if not isinstance(single, str | bytes | complex | np.complexfloating):
                return float(single)
        except (TypeError, ValueError, RuntimeError):
            pass
        wanted = "a single number" if name == "reward" else "True or False"
        raise UsageError(f"{self._id}: step returned {describe(value)} as its {name}. Return {wanted}.")

    def _info(self, method: str, info: Any) -> Any:
        if not isinstance(info, Mapping):
            raise self._outdated(f"{method} returned {describe(info)} as its info, not a dict")
        return info

    def _outdated(self, fault: str) -> UsageError:
        return UsageError(f"{self._id}: {fault}. Give it Gymnasium's methods, not old Gym's:\n{_RESET}, and {_STEP}")


def checked(env: gymnasium.Env[Any, Any], env_id: str) -> gymnasium.Env[Any, Any]:
    """`env`, with the checks placed beneath the wrappers of `gymnasium.make`, which would fail first and obscurely."""
    if isinstance(env, _ADDED_BY_MAKE):
        env.env = checked(env.env, env_id)
        return env
    return _Checked(env, env_id)
