"""Whether the memory of train_rnd.py stays flat, with the settings of benchmarks.rnd."""

import numpy as np
import tyro

from benchmarks import measure, rnd


def main(updates: int = 30, threads: int = 0) -> None:
    """Prints the process tree's peak memory in each fifth of the run.

    Args:
        updates: Iterations of 4,096 steps.
        threads: Threads for the networks. 0 means one per core.
    """
    flags = f"{rnd.FLAGS} --total-steps {rnd.BATCH * updates} --threads {threads}"
    memory = measure.trainer("train_rnd.py", flags, after_step=0).memory
    peaks = [part.max() / measure.MIB for part in np.array_split(memory, 5)]
    print(f"Peak MiB in each fifth of {rnd.BATCH * updates:,} steps:", *(f"{peak:,.0f}" for peak in peaks))


if __name__ == "__main__":
    tyro.cli(main)
