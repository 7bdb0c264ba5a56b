"""Super Mario Bros., from the package gym-super-mario-bros, which brings the game."""

import importlib
import importlib.util
from typing import Any

import gymnasium

from atarilab.errors import UsageError


def is_mario(env_id: str) -> bool:
    """Whether the id is one of that package's. As `module:Id` it is any other environment, with 256 actions."""
    if not env_id.startswith("SuperMarioBros") or ":" in env_id:
        return False
    spec = gymnasium.registry.get(env_id)  # a user may have registered a like name
    return spec is None or (str(spec.entry_point).startswith("gym_super_mario_bros:") and not spec.additional_wrappers)


def register(env_id: str) -> None:
    """Makes the package's ids known to Gymnasium."""
    if importlib.util.find_spec("gym_super_mario_bros") is None:
        raise UsageError(f'--env {env_id} needs Python 3.13 or later, and: pip install "gym-super-mario-bros>=9.1"')
    importlib.import_module("gym_super_mario_bros")


def _movements() -> list[list[str]]:
    return importlib.import_module("gym_super_mario_bros.actions").COMPLEX_MOVEMENT


def with_movements(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """`env`, taking 12 useful combinations of buttons in the place of all 256."""
    return importlib.import_module("nes_py.wrappers").JoypadSpace(env, _movements())


def action_names() -> list[str]:
    """Those of `with_movements`."""
    return ["+".join(buttons) for buttons in _movements()]
