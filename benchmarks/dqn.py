"""train_dqn.py beside Stable-Baselines3's DQN, and OPIQ beside plain DQN: training steps/s."""

import torch
import tyro

from atarilab.learning import precision
from benchmarks import measure

UNTIMED_STEPS = 800
STEPS = 1600
FLAGS = f"--log-steps {UNTIMED_STEPS} --eval-steps 0 --replay-size 100k --learning-starts 600"
FLAGS += " --epsilon-start 0.01 --epsilon-end 0.01"


def main(steps: int = STEPS) -> None:
    """All play one game (Breakout, unless named), nearly greedily, with an update of batch 32 every 4 steps.

    Args:
        steps: Timed steps.
    """
    measure.print_machine()
    peer = measure.peer("sb3", "dqn", 1, steps)
    measure.print_row("Stable-Baselines3 DQN", peer, peer)
    flags = f"{FLAGS} --total-steps {UNTIMED_STEPS + steps}"
    presets = ["dqn", "rainbow"]
    if torch.cuda.is_available() or precision.cpu_has_bfloat16():
        presets.append("rainbow --bf16")
    for preset in presets:
        ours = measure.trainer("train_dqn.py", f"--config {preset} {flags}", after_step=UNTIMED_STEPS)
        measure.print_row(f"train_dqn.py {preset}", ours, peer)
    flags += " --env montezuma_revenge"
    plain, opiq = (
        measure.trainer("train_dqn.py", f"--config {p} {flags}", UNTIMED_STEPS) for p in ("dqn", "opiq-montezuma")
    )
    measure.print_row("dqn on Montezuma", plain, plain)
    measure.print_row("opiq-montezuma", opiq, plain)


if __name__ == "__main__":
    tyro.cli(main)
