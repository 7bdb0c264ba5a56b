"""Presets that have changed since release 0.1.0. A run that one of them began goes on under its first command."""

from collections.abc import Mapping
from typing import Any

FORMER_VALUES: dict[tuple[str, str], dict[str, Any]] = {
    ("rnd", "ppo"): {"frame_size": 42},
    ("a3c", "fast"): {"frame_size": 42},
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
"""By algorithm and preset."""


def kept_by_run(algorithm: str, preset: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The preset's former values that a run's `saved` settings have, or are too old to name."""
    former = FORMER_VALUES.get((algorithm, preset), {})
    return {name: value for name, value in former.items() if saved and saved.get(name, value) == value}
