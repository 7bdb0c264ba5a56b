"""What this machine has, and what to change on it."""

import importlib.metadata
import platform
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import atarilab
from atarilab import launcher
from atarilab.checks.outcomes import Outcome
from atarilab.learning import devices
from atarilab.logs.progress import format_duration
from atarilab.system import machine

_LIBRARIES = ("torch", "gymnasium", "ale-py", "numpy")
_REPLAY_BYTES = 8e9  # a million Atari steps, and the rest of the run
_WEEK = 7 * 86_400


def _driver() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=30).stdout.partition("\n")[0] or None
    except subprocess.TimeoutExpired:
        return "nvidia-smi does not answer"


def facts(device: torch.device) -> dict[str, Any]:
    """As plain values."""
    versions = {"atarilab": atarilab.__version__, "python": platform.python_version()}
    return {
        "versions": versions | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "platform": platform.platform(),
        "device": launcher.load("utils").device_name(device, machine.physical_cores()),
        "driver": _driver(),
        "cuda": torch.version.cuda,
        "cores": machine.cores(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "memory": machine.available_memory(),
        "gpu_memory": torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None,
    }


def describe(found: Mapping[str, Any]) -> str:
    """`facts`, for people."""
    memory = f"{machine.format_bytes(found['memory'])} free"
    if found["gpu_memory"] is not None:
        memory += f", and {machine.format_bytes(found['gpu_memory'])} on the GPU"
    build = f"CUDA {found['cuda']}" if found["cuda"] else "CPUs only"
    lines = {
        "Versions": ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        "System": found["platform"],
        "Device": found["device"],
        "Driver": f"{found['driver'] or 'no NVIDIA driver'}; torch is built for {build}",
        "Cores": f"{found['cores']} ({found['cpu_capability']})",
        "Memory": memory,
    }
    return "\n".join(f"{title:<12}{text}" for title, text in lines.items())


def _about_failures(outcomes: Sequence[Outcome]) -> list[str]:
    remedies = {
        "fast kernels": "Train with --no-fast-kernels",
        "CUDA graphs": "Train with --no-cuda-graph",
        "--bf16": "Do not use --bf16",
        "--compile": "Do not use --compile",
    }
    failed = [outcome.name for outcome in outcomes if not outcome.ok]
    advice = [f"{remedy} here." for path, remedy in remedies.items() if any(name.endswith(path) for name in failed)]
    if failed:
        advice.append("Report what failed with the output of --json, which has each traceback.")
    return advice


def _about_speed(speeds: Mapping[str, Mapping[str, Any]], device: torch.device) -> list[str]:
    advice = []
    if any(speed["waiting_for_cores"] > 0.3 for speed in speeds.values()):
        advice.append("Other programs are using these cores. Beside them, train with --threads 1 --env-processes 1.")
    if "rnd" in speeds:
        if device.type != "cpu" and speeds["rnd"]["shares"]["emulating"] > 0.4:
            advice.append("RND mostly waits for the emulators. Ask for more cores with this GPU.")
        duration = launcher.load("train-rnd").Config.total_steps / speeds["rnd"]["steps_per_s"]
        if duration > _WEEK:
            advice.append(f"RND's default run would take {format_duration(duration)}. Start with --config laptop.")
    if "dqn" in speeds:
        duration = launcher.load("train-dqn").Config.total_steps / speeds["dqn"]["steps_per_s"]
        if duration > _WEEK:
            advice.append(f"Rainbow's default run would take {format_duration(duration)}. Start with --config der.")
    return advice


def advice(
    found: Mapping[str, Any],
    outcomes: Sequence[Outcome],
    speeds: Mapping[str, Mapping[str, Any]],
    device: torch.device,
) -> list[str]:
    """What to change, most pressing first."""
    lines = _about_failures(outcomes)
    if device.type == "cpu" and devices.has_gpu():
        fault = devices.cuda_fault(0)
        lines.append(f"The GPU is unused: {fault}" if fault else "There is a GPU. Check it with --device cuda.")
    lines += _about_speed(speeds, device)
    if max(found["memory"], found["gpu_memory"] or 0) < _REPLAY_BYTES:
        lines.append("DQN's default replay of 7.1 GB does not fit. Lower --replay-size.")
    if found["cores"] < launcher.load("train-a3c").Config.workers:
        lines.append(
            f"A3C's default of 16 workers is more than the cores. Use --config fast --workers {found['cores']}."
        )
    return lines
