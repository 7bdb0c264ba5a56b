"""train_rnd.py beside CleanRL's ppo_rnd_envpool.py: training steps/s and peak memory."""

import tyro

from benchmarks import measure

NUM_ENVS = 32
UPDATES = 3
BATCH = NUM_ENVS * 128
FLAGS = f"--num-envs {NUM_ENVS} --warmup-steps 128"


def main(updates: int = UPDATES, num_envs: int = NUM_ENVS, flags: str = "") -> None:
    """Both run 32 games x 128 steps, 4 epochs x 4 minibatches, predictor share 0.25 and the paper's networks.

    Args:
        updates: Timed iterations, after one that is not.
        num_envs: Games side by side. On a GPU, use the paper's 128.
        flags: More flags for train_rnd.py, such as --flags="--bf16 --compile".
    """
    measure.print_machine()
    batch = num_envs * 128
    peer = measure.peer("cleanrl_rnd", num_envs, updates)
    measure.print_row("CleanRL", peer, peer)
    flags += f" {FLAGS} --num-envs {num_envs} --total-steps {batch * (1 + updates)}"
    ours = measure.trainer("train_rnd.py", flags, after_step=batch)
    measure.print_row("train_rnd.py", ours, peer)


if __name__ == "__main__":
    tyro.cli(main)
