"""The cores and memory that this process may use, container and scheduler limits included."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from atarilab.errors import UsageError

MEMORY_SHARE = "ATARILAB_MEMORY_BYTES"
"""An environment variable: the most that a run may plan to use of the host's memory."""
GPU_SHARE = "ATARILAB_GPU_SHARE"
"""An environment variable: the fraction of its GPU's memory that a run may plan to use."""

_CUDA_CONTEXT = 500_000_000  # an allowance for the bytes that each process takes of a GPU before its first tensor
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's control groups (version 2, or version 1 of `controller`) and their ancestors."""
    for entry in _words(_MEMBERSHIP):
        controllers, _, group = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (_CGROUPS / controllers / level for level in (inner, *inner.parents))


def cpus() -> int:
    """How many hardware threads this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores() -> int:
    """How many cores this process can keep busy. Under torchrun, the ranks on a machine share them out."""
    count = cpus()
    for group in _control_groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def physical_cores() -> int:
    """`cores()` without the second hardware threads, which slow matrix arithmetic down."""
    return min(cores(), psutil.cpu_count(logical=False) or cores())


def available_memory() -> int:
    """Bytes that this process can still allocate without being killed or swapped."""
    available = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stats = dict(zip(words[::2], words[1::2], strict=False))
            held = int(stats.get("anon", stats.get("total_rss", 0)))  # the file cache gives way, so it is not counted
            available = min(available, int(limit[0]) - held)
    return max(0, int(min(available, _share(MEMORY_SHARE))))


def available_gpu_memory(free: int, total: int) -> int:
    """Of a GPU's `free` and `total` bytes, those that this process may take."""
    return max(0, int(min(free, total * _share(GPU_SHARE) - _CUDA_CONTEXT)))


def _share(variable: str) -> float:
    text = os.environ.get(variable) or "inf"
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise UsageError(f"the environment variable {variable} must be a number above 0, not {text!r}.")


def used_memory() -> int:
    """Resident bytes of this process."""
    return psutil.Process().memory_info().rss


def format_bytes(count: float) -> str:
    """For example 7.1 GB."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
