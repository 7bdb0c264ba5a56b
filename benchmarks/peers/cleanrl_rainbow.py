"""Runs CleanRL's rainbow_atari.py as published, and prints its steps/s. Arguments: untimed steps, timed steps.

The script was written for older libraries. It calls two of Gymnasium's wrappers by their names before 1.0, and it
stores arrays of one number as numbers, which NumPy now refuses.
"""

import sys
from typing import Any
from unittest import mock

import ale_py
import gymnasium
import numpy as np

from benchmarks.peers import cleanrl

REPLAY_SIZE = 100_000
LEARNING_STARTS = 600
REPORT_STEPS = 100
_numpy_zeros = np.zeros


class Column(np.ndarray):
    """The replay's actions, rewards or dones."""

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, np.squeeze(value))


def zeros(shape: Any, *args: Any, **kwargs: Any) -> np.ndarray:
    """In the place of np.zeros."""
    array = _numpy_zeros(shape, *args, **kwargs)
    return array.view(Column) if array.shape == (REPLAY_SIZE,) else array


def main() -> None:
    untimed, timed = map(int, sys.argv[1:])
    gymnasium.register_envs(ale_py)
    wrappers = vars(gymnasium.wrappers)
    wrappers["GrayScaleObservation"] = gymnasium.wrappers.GrayscaleObservation
    wrappers["FrameStack"] = gymnasium.wrappers.FrameStackObservation
    flags = f"--buffer-size {REPLAY_SIZE} --learning-starts {LEARNING_STARTS} --total-timesteps {untimed + timed + 1}"
    with mock.patch.object(np, "zeros", zeros):
        times = cleanrl.report_times("rainbow_atari", flags)
    reports = timed // REPORT_STEPS
    print(reports * REPORT_STEPS / (times[-1] - times[-1 - reports]))


if __name__ == "__main__":
    main()
