"""Seeding, the device and threads. Trainers import this before torch, so that OpenMP reads the setting below."""

import contextlib
import ctypes
import os
import platform
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from atarilab.system import openmp

# Idle OpenMP threads spin for milliseconds by default, on the very cores that the emulators are about to need.
with openmp.spin_count(10_000):
    import torch

from atarilab.errors import UsageError, note
from atarilab.learning import devices
from atarilab.system import machine

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Randomness:
    """Seeds the global generators of torch, NumPy and Python. It is the part of a checkpoint that holds them."""

    def __init__(self, seed: int, device: torch.device) -> None:
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)  # these two are for a user's bonus
        random.seed(seed)
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        name, keys, *rest = np.random.get_state()
        return {
            "cpu": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None,
            "mps": torch.mps.get_rng_state() if self._device.type == "mps" else None,
            "numpy": (name, np.asarray(keys).tolist(), *rest),
            "python": random.getstate(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        torch.set_rng_state(state["cpu"])
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])
        if self._device.type == "cuda" and state["cuda"] is not None:
            torch.cuda.set_rng_state(state["cuda"], self._device)
        if self._device.type == "mps" and state.get("mps") is not None:
            torch.mps.set_rng_state(state["mps"])


def pick_device(name: str, prefer_cpu: bool = False) -> torch.device:
    """The device that `--device name` means. A GPU is set up for TF32 and tuned convolutions.

    If `auto` finds a GPU that it cannot use, it says why.
    """
    devices.check_name(name)
    if name == "cpu" or (name == "auto" and prefer_cpu):
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise UsageError(f"--device mps: torch {torch.__version__} finds no Apple GPU here. Use --device auto.")
        note("atarilab is unmeasured on Apple's GPUs. `atarilab check --device mps` tries it.")
        return torch.device("mps")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    fault = devices.cuda_fault(index)
    is_one_rank_too_many = index > 0 and torch.cuda.is_available()
    if fault and (name != "auto" or is_one_rank_too_many):
        raise UsageError(f"--device {name}: {fault}")
    if fault:
        if fault != devices.none_seen(0):
            note(f"this runs on the CPU: {fault}")
        return torch.device("cpu")
    torch.cuda.set_device(index)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", index)


def device_name(device: torch.device, threads: int = 0) -> str:
    """For example 'cpu (2 threads)'."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "mps":
        return "mps"
    threads = threads or torch.get_num_threads()
    return f"{device} (1 thread)" if threads == 1 else f"{device} ({threads} threads)"


def set_up_threads(count: int = 0) -> None:
    """Readies this process to compute on `count` threads (0: one per core). Call it before any tensor work."""
    torch.set_flush_denormal(True)  # threads inherit this when they start; denormals in Adam's moments are slow
    torch.set_num_threads(count or machine.physical_cores())
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory, or every activation is mapped and zeroed afresh by the kernel.
        with contextlib.suppress(OSError):
            libc = ctypes.CDLL("libc.so.6")
            libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
