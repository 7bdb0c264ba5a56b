"""train_a3c.py with one and two workers, beside Stable-Baselines3's A2C: training steps/s."""

import tyro

from benchmarks import measure

UNTIMED_STEPS = 800


def main(steps: int = 12_000, peer_envs: int = 16) -> None:
    """All play Breakout with A3C's small network and 5-step rollouts. Each of our workers has one game.

    Args:
        steps: Timed steps.
        peer_envs: Games that A2C plays side by side.
    """
    measure.print_machine()
    peer = measure.peer("sb3", "a2c", peer_envs, steps)
    measure.print_row("Stable-Baselines3 A2C", peer, peer)
    flags = f"--device cpu --total-steps {UNTIMED_STEPS + steps} --log-steps {UNTIMED_STEPS} --eval-steps 0"
    one, two = (measure.trainer("train_a3c.py", f"{flags} --workers {n}", after_step=UNTIMED_STEPS) for n in (1, 2))
    measure.print_row("train_a3c.py, 1 worker", one, peer)
    measure.print_row("train_a3c.py, 2 workers", two, peer)
    print(f"Two workers are {two.steps_per_s / one.steps_per_s:.2f}x one.")


if __name__ == "__main__":
    tyro.cli(main)
