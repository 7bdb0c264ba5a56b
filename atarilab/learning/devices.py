"""Whether this machine's GPU can be used and, if not, why. And making its results repeat."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from atarilab.errors import UsageError

DRIVER = Path("/proc/driver/nvidia/version")
"""It exists wherever NVIDIA's Linux driver is loaded, whatever torch can do with it."""


def check_name(name: str) -> None:
    """Refuses a `--device` that no machine has."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UsageError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")


def has_gpu() -> bool:
    """Whether there is an NVIDIA GPU that this process is meant to see. It may not be usable."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return DRIVER.exists() or torch.cuda.device_count() > 0


def none_seen(count: int) -> str:
    """The fault of asking for a GPU that is simply not there."""
    return f"torch {torch.__version__} sees {count} GPUs here. Use --device auto."


def cuda_fault(index: int) -> str:
    """Why torch cannot compute on that GPU, and what to do. Empty if it can."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
        count = torch.cuda.device_count() if available else 0
    torch_name = f"torch {torch.__version__}"
    if available and index < count:
        try:
            torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
            return ""
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            return (
                f"{torch_name} cannot compute on GPU {index} ({cause}). For an older GPU, install torch's cu126 wheel."
            )
    if available or not (complaints or has_gpu()):
        return none_seen(count)
    if torch.version.cuda is None:
        return f"there is a GPU, but {torch_name} is built for CPUs only. Install a CUDA wheel of torch, such as cu126."
    said = f' ("{str(complaints[0].message).partition(". ")[0][:160]}")' if complaints else ""
    return (
        f"{torch_name} is built for CUDA {torch.version.cuda}, and cannot use this machine's driver{said}. "
        "Update the driver or, if nvidia-smi says CUDA 12, install torch's cu126 wheel."
    )


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Inside this block, a GPU uses only kernels that give the same bits every time."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first use
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_tuned = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False  # a timing would choose the kernel
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
        torch.backends.cudnn.benchmark = was_tuned
