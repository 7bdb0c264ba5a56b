"""Estimating a run's memory before it is allocated."""

import torch

from atarilab.errors import UsageError
from atarilab.system import machine

# Measured on Linux with the paper's networks.
_BASE = 350_000_000  # weights, optimiser moments and small activations
_PER_ENV = 1_000_000
_GPU_BASE = 300_000_000


def room(num_envs: int, device: torch.device, activations: int = 0) -> int:
    """Bytes left on `device` for a run's rollout or replay, once everything else has its share."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return max(0, machine.available_gpu_memory(free, total) - _GPU_BASE - activations)
    return max(0, machine.available_memory() - _BASE - num_envs * _PER_ENV - activations)


def require(size: int, what: str, advice: str, num_envs: int, device: torch.device, activations: int = 0) -> str:
    """Refuses a buffer of `size` bytes that cannot fit on `device`. Returns the run's expected memory, in words."""
    free = room(num_envs, device, activations)
    on_gpu = device.type == "cuda"
    if size > free:
        kind = "GPU memory" if on_gpu else "memory"
        or_cpu = " Or use --device cpu." if on_gpu else ""
        raise UsageError(
            f"{what} needs {machine.format_bytes(size)} of {kind}, "
            f"and {machine.format_bytes(free)} is left for it. {advice}{or_cpu}"
        )
    host = machine.used_memory() + _BASE + num_envs * _PER_ENV
    if on_gpu:
        return f"about {machine.format_bytes(host)}, and {machine.format_bytes(size)} on the GPU for {what}"
    return f"about {machine.format_bytes(host + activations + size)}, of which {what} is {machine.format_bytes(size)}"


def round_down(count: float) -> int:
    """To two significant digits, for advice."""
    unit = 10 ** max(0, len(str(int(count))) - 2)
    return int(count) // unit * unit
