"""train_dqn.py's Rainbow beside CleanRL's rainbow_atari.py: training steps/s and peak memory."""

import tyro

from benchmarks import dqn, measure


def main(steps: int = dqn.STEPS, flags: tuple[str, ...] = ("",)) -> None:
    """Both play one game of Breakout with the paper's network, and make an update of batch 32 every 4 steps.

    Args:
        steps: Timed steps. On a GPU, use 4000 or more.
        flags: More flags for train_dqn.py, with a run for each string: --flags " " " --bf16".
    """
    measure.print_machine()
    peer = measure.peer("cleanrl_rainbow", dqn.UNTIMED_STEPS, steps)
    measure.print_row("CleanRL", peer, peer)
    for more in flags:
        all_flags = f"{dqn.FLAGS} --total-steps {dqn.UNTIMED_STEPS + steps} {more}"
        ours = measure.trainer("train_dqn.py", all_flags, after_step=dqn.UNTIMED_STEPS)
        measure.print_row(f"train_dqn.py {more.strip()}", ours, peer)


if __name__ == "__main__":
    tyro.cli(main)
