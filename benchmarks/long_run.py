"""Whether memory and speed stay flat over ten times the length of the speed benchmarks, with their settings."""

import numpy as np
import tyro

from benchmarks import a3c, dqn, measure, rnd

TRAINERS = {
    # script, flags, untimed steps, and the timed steps of its speed benchmark
    "rnd": ("train_rnd.py", rnd.FLAGS, rnd.BATCH, rnd.BATCH * rnd.UPDATES),
    "dqn": ("train_dqn.py", f"--config dqn {dqn.FLAGS} --replay-size 2000", dqn.UNTIMED_STEPS, dqn.STEPS),
    "a3c": ("train_a3c.py", f"{a3c.FLAGS} --workers 2", a3c.UNTIMED_STEPS, a3c.STEPS),
}


def main(trainers: tuple[str, ...] = tuple(TRAINERS), threads: int = 0) -> None:
    """Prints the process tree's peak memory, and the steps/s, in each fifth of a run.

    Args:
        trainers: Any of rnd, dqn and a3c. DQN's replay is small, so that it is soon full.
        threads: Threads for the networks. 0 means one per core.
    """
    measure.print_machine()
    for name in trainers:
        script, flags, untimed, timed = TRAINERS[name]
        flags += f" --total-steps {untimed + 10 * timed} --threads {threads} --checkpoint-minutes 0.5"
        result = measure.trainer(script, flags, after_step=untimed)
        print(f"{script}, {10 * timed:,} steps")
        print("  peak MiB", *(f"{part.max() / measure.MIB:>7,.0f}" for part in np.array_split(result.memory, 5)))
        print(
            "  steps/s ", *(f"{1 / (1 / part).mean():>7,.0f}" for part in np.array_split(result.speeds, 5)), flush=True
        )


if __name__ == "__main__":
    tyro.cli(main)
