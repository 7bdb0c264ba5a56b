"""Running one contestant in its own process tree, and measuring it."""

import contextlib
import dataclasses
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from atarilab.sweeps import job
from atarilab.system import machine

ROOT = Path(__file__).resolve().parent.parent
MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Steady-state speed, and the resident memory of the whole process tree ten times a second."""

    steps_per_s: float
    memory: list[int]
    speeds: list[float]
    """Between each two log points."""

    @property
    def peak_mib(self) -> float:
        return max(self.memory) / MIB


def _tree_memory(root: psutil.Process) -> int:
    """Pages that processes share are counted in each, which can only count against the side with more processes."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def _run(arguments: Sequence[str], speed: Callable[[Path], tuple[float, list[float]]]) -> Measurement:
    with tempfile.TemporaryDirectory() as name, (Path(name) / "output").open("w") as output:
        environment = os.environ | {"PYTHONPATH": job.python_path()}
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=name, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        memory = []
        while process.poll() is None:
            memory.append(_tree_memory(process))
            time.sleep(0.1)
        if process.returncode:
            raise SystemExit(f"{' '.join(arguments)} failed:\n{(Path(name) / 'output').read_text()}")
        overall, speeds = speed(Path(name))
        return Measurement(overall, memory, speeds)


def trainer(script: str, flags: str, after_step: int) -> Measurement:
    """Runs one of our scripts as a user would. Speed is taken from its log, from `after_step` on."""

    def speed(folder: Path) -> tuple[float, list[float]]:
        points = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
        first, *later = [point for point in points if point["step"] >= after_step]
        overall = (later[-1]["step"] - first["step"]) / (later[-1]["seconds"] - first["seconds"])
        return overall, [point["steps_per_s"] for point in later]

    return _run([str(ROOT / script), *flags.split(), "--run-dir", "run"], speed)


def peer(module: str, *arguments: object) -> Measurement:
    """Runs `benchmarks/peers/<module>.py`, whose last line is its steps/s."""
    command = ["-m", f"benchmarks.peers.{module}", *map(str, arguments)]
    return _run(command, lambda folder: (float((folder / "output").read_text().split()[-1]), []))


def print_machine() -> None:
    """Names the hardware, and warns if something else is using it."""
    import torch  # here, as some benchmarks measure their own process's memory

    busy = psutil.cpu_percent(interval=1)
    print(f"{machine.cores()} cores, {platform.platform()}, Python {platform.python_version()}", flush=True)
    gpu = torch.cuda.get_device_name() if torch.cuda.device_count() else "no GPU"
    print(f"Every contestant uses its default device: this machine has {gpu}.", flush=True)
    if busy > 15:
        print(f"warning: this machine is {busy:.0f}% busy, so the ratios will be unreliable.", flush=True)


def print_row(name: str, measurement: Measurement, baseline: Measurement) -> None:
    """One contestant, with its ratios to the baseline."""
    speed = measurement.steps_per_s
    peak = measurement.peak_mib
    print(
        f"{name:<28}{speed:>8,.1f} steps/s ({speed / baseline.steps_per_s:.2f}x)"
        f"{peak:>8,.0f} MiB ({peak / baseline.peak_mib:.2f}x)",
        flush=True,
    )
