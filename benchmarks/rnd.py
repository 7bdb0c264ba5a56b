"""train_rnd.py beside CleanRL's ppo_rnd_envpool.py: training steps/s and peak memory."""

import tyro

from benchmarks import measure

NUM_ENVS = 32
UPDATES = 3
BATCH = NUM_ENVS * 128
FLAGS = f"--num-envs {NUM_ENVS} --warmup-steps 128"


def main(updates: int = UPDATES) -> None:
    """Both run 32 games x 128 steps, 4 epochs x 4 minibatches, predictor share 0.25 and the paper's networks.

    Args:
        updates: Timed iterations, after one that is not.
    """
    measure.print_machine()
    peer = measure.peer("cleanrl_rnd", NUM_ENVS, updates)
    measure.print_row("CleanRL", peer, peer)
    ours = measure.trainer("train_rnd.py", f"{FLAGS} --total-steps {BATCH * (1 + updates)}", after_step=BATCH)
    measure.print_row("train_rnd.py", ours, peer)


if __name__ == "__main__":
    tyro.cli(main)
