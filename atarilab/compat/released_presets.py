"""Presets that have changed since release 0.1.0. Its runs, and copies of its scripts, get the former values."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from atarilab.config import presets

FORMER_VALUES: dict[tuple[str, str], dict[str, Any]] = {
    ("rnd", "laptop"): {"predictor_share": 0.25, "whiten_obs": False, "normalise_advantages": False},
    ("rnd", "ppo"): {"frame_size": 42},
    ("a3c", "fast"): {"frame_size": 42},
    ("route", "quick"): {
        "encoder": "small",
        "practice_steps": 0,
        "imitation_updates": 1000,
        "attempt_steps": 128,
        "recovery": 0.15,
        "epochs": 3,
        "lr": 5e-4,
        "entropy_weight": 0.005,
        "gamma": 0.98,
        "gamma_waiting": 0.0,
    },
    ("dqn", "der"): {
        "encoder": "nature",
        "shared_hidden": True,
        "shared_noise": False,
        "n_step": 10,
        "priority_beta": 0.5,
        "priority_beta_end": 0.5,
        "epsilon_schedule": "linear",
        "epsilon_steps": 2000,
    },
}
"""By folder and preset."""

NEWER_SETTING = {
    ("rnd", "laptop"): "kickstart_weight",
    ("route", "quick"): "gamma_waiting",
    ("dqn", "der"): "shared_noise",
}
"""A script that lacks this setting is a copy from that release, and gets the preset's former values.

`ppo` and `fast` are not listed: their former frame size hid part of the screen, so every script gets today's.
"""


def _as_run_knew(values: dict[str, Any], former: Mapping[str, Any], run_dir: Path | None) -> dict[str, Any]:
    """Only that release's runs are unpadded without being asked. A former value that a flag replaced is left out."""
    if run_dir is None or not (run_dir / "config.toml").is_file():
        return values
    saved = presets.read_toml(run_dir / "config.toml")
    if not saved or saved.get("pad_frames", "off") != "off":
        return values
    replaced = {name for name, value in former.items() if saved.get(name, value) != value}
    return {name: value for name, value in {**values, **former}.items() if name not in replaced}


def adapter(config_class: Any, run_dir: Path | None) -> Callable[[Path, dict[str, Any]], dict[str, Any]]:
    """For `presets.read_preset`: a preset's values as that script, and any run in `run_dir`, knew them."""

    def adapt(preset: Path, values: dict[str, Any]) -> dict[str, Any]:
        key = (preset.parent.name, preset.stem)
        former = FORMER_VALUES.get(key)
        if not former:
            return values
        known = {field.name for field in dataclasses.fields(config_class)}
        if key in NEWER_SETTING and NEWER_SETTING[key] not in known:
            return {name: value for name, value in (values | former).items() if name in known or name not in former}
        return _as_run_knew(values, former, run_dir)

    return adapt
