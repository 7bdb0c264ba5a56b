"""train_a3c.py with one and two workers, beside Stable-Baselines3's A2C: training steps/s."""

import tyro

from benchmarks import measure

UNTIMED_STEPS = 800
STEPS = 8000
FLAGS = f"--device cpu --log-steps {UNTIMED_STEPS} --eval-steps 0"


def main(steps: int = STEPS, envs_per_worker: tuple[int, ...] = (1, 8)) -> None:
    """All play Breakout with A3C's small network and 5-step rollouts. A2C plays as many games as two workers do.

    Args:
        steps: Timed steps.
        envs_per_worker: The sizes to compare at.
    """
    measure.print_machine()
    for count in envs_per_worker:
        peer = measure.peer("sb3", "a2c", 2 * count, steps)
        measure.print_row(f"SB3 A2C, {2 * count} games", peer, peer)
        flags = f"{FLAGS} --total-steps {UNTIMED_STEPS + steps} --envs-per-worker {count}"
        one, two = (measure.trainer("train_a3c.py", f"{flags} --workers {n}", after_step=UNTIMED_STEPS) for n in (1, 2))
        measure.print_row(f"train_a3c.py, 1 x {count}", one, peer)
        measure.print_row(f"train_a3c.py, 2 x {count}", two, peer)
        print(f"Two workers are {two.steps_per_s / one.steps_per_s:.2f}x one.")


if __name__ == "__main__":
    tyro.cli(main)
