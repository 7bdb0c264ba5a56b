"""A two-node torchrun job on loopback: it trains, loses a rank, and the same commands finish it."""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import tyro

from benchmarks import faults, measure


def _points(run: Path) -> list[dict[str, Any]]:
    log = run / "metrics.jsonl"
    return list(map(json.loads, log.read_bytes().split(b"\n")[:-1])) if log.exists() else []


def _start(flags: str, run: Path) -> list[psutil.Popen]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}".split()
    script = [str(measure.ROOT / "train_rnd.py"), *flags.split(), "--run-dir", str(run)]
    with (run.parent / "output").open("a") as output:
        commands = [[sys.executable, *job, "--node-rank", str(node), *script] for node in range(2)]
        return [psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT) for command in commands]


def main(flags: str = "--config laptop --warmup-steps 16", iteration: int = 4096, iterations: int = 8) -> None:
    """Each node has one rank, with one thread.

    Args:
        flags: For train_rnd.py.
        iteration: Steps in one of its iterations.
        iterations: The run's length. The second rank is killed half way.
    """
    measure.print_machine()
    flags += f" --total-steps {iteration * iterations} --threads 1 --env-processes 1 --checkpoint-minutes 0.1"
    with tempfile.TemporaryDirectory() as name:
        run = Path(name) / "run"
        nodes = _start(flags, run)
        while len(_points(run)) < iterations // 2 and nodes[0].poll() is None:
            time.sleep(0.05)
        family = [process for node in nodes for process in node.children(recursive=True)]
        nodes[1].children()[0].kill()
        print(f"Killed rank 1 at step {_points(run)[-1]['step']:,}. The nodes exit with", [n.wait(120) for n in nodes])
        faults.require_ended(family)
        statuses = [node.wait() for node in _start(flags, run)]
        output = (run.parent / "output").read_text()
        if any(statuses) or [point["step"] for point in _points(run)] != [
            iteration * (k + 1) for k in range(iterations)
        ]:
            raise SystemExit(f"the job did not finish, with each step logged once:\n{output}")
        print(*(line for line in output.splitlines() if "continuing" in line or "lost another" in line), sep="\n")
        share, speed = (
            statistics.median(p[key] for p in _points(run)) for key in ("ranks/communication", "steps_per_s")
        )
        print(f"Finished. Medians: {speed:,.0f} steps/s, and {share:.1%} of the time communicating or waiting.")


if __name__ == "__main__":
    tyro.cli(main)
