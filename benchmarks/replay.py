"""The replay at two sizes: resident bytes for each step, and the time to draw, build and reprioritise one batch."""

import time

import numpy as np
import torch
import tyro

import utils
from atarilab.learning.replay import Replay
from atarilab.system import machine
from benchmarks import measure

NUM_ENVS = 50
BATCH = 32
CPU = torch.device("cpu")


def filled(size: int, random: np.random.Generator) -> Replay:
    """A full replay with Rainbow's settings. What the frames show makes no difference to it."""
    replay = Replay(size, NUM_ENVS, (1, 84, 84), 4, 3, 0.99, 0.5, CPU)
    obs = random.integers(256, size=(NUM_ENVS, 4, 84, 84), dtype=np.uint8)
    never = np.zeros(NUM_ENVS, bool)
    replay.start(obs)
    for _ in range(size // NUM_ENVS):
        actions = random.integers(4, size=NUM_ENVS)
        ended = random.random(NUM_ENVS) < 0.005
        replay.add(actions, random.random(NUM_ENVS), ended, never, obs, obs)
    return replay


def main(small: int = 100_000, large: int = 1_000_000, batches: int = 1000) -> None:
    """The two replays take turns.

    Args:
        small: Steps in the first.
        large: Steps in the second.
        batches: Timed batches from each.
    """
    measure.print_machine()
    utils.set_up_threads(1)
    random = np.random.default_rng(0)
    replays = {}
    grown = {}
    for size in (small, large):
        before = machine.used_memory()
        replays[size] = filled(size, random)
        grown[size] = machine.used_memory() - before
    seconds: dict[int, list[float]] = {size: [] for size in replays}
    for priorities in torch.rand(batches, BATCH):
        for size, replay in replays.items():
            start = time.perf_counter()
            slots = replay.sample(BATCH, random)
            replay.batch(slots, 0.4, CPU)
            replay.prioritise(slots, priorities)
            seconds[size].append(time.perf_counter() - start)
    for size, times in seconds.items():
        mean = np.mean(times)
        ratio = np.mean(times) / np.mean(seconds[small])
        print(f"{size:>10,} steps{grown[size] / size:>8,.0f} bytes a step{1000 * mean:>8.2f} ms a batch ({ratio:.2f}x)")


if __name__ == "__main__":
    tyro.cli(main)
