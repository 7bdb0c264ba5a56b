"""Rainbow with a full replay of real frames: the time to stop, to save and to resume, and the size on disk."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from benchmarks import measure


def _wait_for_step(process: subprocess.Popen[bytes], run: Path, step: int) -> None:
    log = run / "metrics.jsonl"
    while process.poll() is None:
        lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
        if lines and json.loads(lines[-1])["step"] >= step:
            return
        time.sleep(0.1)
    raise SystemExit("the trainer ended early.")


def _stop(process: subprocess.Popen[bytes]) -> float:
    start = time.monotonic()
    process.send_signal(signal.SIGTERM)
    if process.wait():
        raise SystemExit("the trainer did not stop cleanly.")
    return time.monotonic() - start


def main(game: str = "breakout", size: int = 1_000_000, more: int = 2000) -> None:
    """Random play fills the replay, with no checkpoint on the way, so the first stop has every frame to save.

    Args:
        game: A ROM name.
        size: Steps in the replay.
        more: Steps of training before the second stop, which saves only what has changed.
    """
    measure.print_machine()
    with tempfile.TemporaryDirectory() as name:
        run = Path(name) / "run"
        flags = (
            f"--env {game} --replay-size {size} --learning-starts {size} --num-envs 8 --log-steps 400 --eval-steps 0"
        )
        flags += " --epsilon-schedule linear --checkpoint-minutes 1000"
        command = [sys.executable, str(measure.ROOT / "train_dqn.py"), *flags.split(), "--run-dir", str(run)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _wait_for_step(process, run, size + 1)
            print(f"Stop, with all {size:,} steps unsaved  {_stop(process):.1f} s", flush=True)
        start = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            next(line for line in process.stdout if line.startswith(b"training"))
            print(f"Resume, from the command to its first step  {time.monotonic() - start:.1f} s", flush=True)
            _wait_for_step(process, run, size + more)
            print(f"Stop, {more:,} steps later  {_stop(process):.1f} s")
        for what, pattern in (
            ("The replay's frames", "replay/*"),
            ("The latest checkpoint", "latest.pt"),
            ("All", "**/*.*"),
        ):
            print(f"{what}  {sum(file.stat().st_size for file in (run / 'checkpoints').glob(pattern)) / 1e6:,.0f} MB")


if __name__ == "__main__":
    tyro.cli(main)
