"""train_dqn.py beside Stable-Baselines3's DQN: training steps/s."""

import tyro

from benchmarks import measure

UNTIMED_STEPS = 800


def main(steps: int = 2400) -> None:
    """All play one game of Breakout, nearly greedily, with an update of batch 32 every 4 steps.

    Args:
        steps: Timed steps.
    """
    measure.print_machine()
    peer = measure.peer("sb3", "dqn", 1, steps)
    measure.print_row("Stable-Baselines3 DQN", peer, peer)
    flags = f"--total-steps {UNTIMED_STEPS + steps} --log-steps {UNTIMED_STEPS} --eval-steps 0"
    flags += " --replay-size 100k --learning-starts 600 --epsilon-start 0.01 --epsilon-end 0.01"
    for preset in ("dqn", "rainbow"):
        ours = measure.trainer("train_dqn.py", f"--config {preset} {flags}", after_step=UNTIMED_STEPS)
        measure.print_row(f"train_dqn.py {preset}", ours, peer)


if __name__ == "__main__":
    tyro.cli(main)
