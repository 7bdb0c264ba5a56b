"""Recognising a user's own registration of ale-py's environment, which is an Atari game by another name."""

from typing import Any

import ale_py

from atarilab.environments import adapter, games


def atari_settings(env_id: str) -> dict[str, Any]:
    """The `env`, `mode` and `difficulty` that `module:Id` stands for. This imports the module.

    Empty for any other environment, and for a registration that differs in more than the protocol does: one with
    wrappers, RAM observations, or other actions than the game's minimal set.
    """
    if ":" not in env_id or games.atari_game(env_id):
        return {}
    spec = adapter.find_spec(env_id)
    if spec is None or spec.additional_wrappers:
        return {}
    if spec.entry_point not in ("ale_py.env:AtariEnv", "ale_py:AtariEnv", ale_py.AtariEnv):
        return {}
    options = spec.kwargs
    if options.get("obs_type") == "ram" or any(map(options.get, ["full_action_space", "continuous", "sound_obs"])):
        return {}
    game = games.atari_game(str(options.get("game")))
    if game is None:
        return {}
    return {"env": game} | {name: options[name] for name in ("mode", "difficulty") if options.get(name)}
