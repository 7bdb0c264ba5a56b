"""Sharing a machine's memory among runs. Each would otherwise see all of it free, and fill it only later."""

from collections.abc import Sequence
from typing import Any

from atarilab.sweeps import trainers
from atarilab.sweeps.job import Job
from atarilab.system import machine


def on_this_machine(jobs: Sequence[Job], at_once: int) -> dict[str, dict[str, str]]:
    """By each job's name, the environment variables that hold it to its share."""
    at_once = min(at_once, len(jobs))
    if at_once <= 1:
        return {job.name: {} for job in jobs}
    on_gpu = sum(job.settings.get("device") != "cpu" for job in jobs)
    gpu_share = 1 / max(1, min(at_once, on_gpu))
    host_bytes = machine.available_memory() / at_once
    return {
        job.name: {machine.GPU_SHARE: str(gpu_share), machine.MEMORY_SHARE: str(int(host_bytes / _filled(job)))}
        for job in jobs
    }


def on_ray(gpus: float) -> dict[str, str]:
    """The environment variables of a job that has reserved `gpus`. Ray itself hides none from a job without any."""
    if not gpus:
        return {"CUDA_VISIBLE_DEVICES": "-1"}  # Windows drops a variable that is empty
    return {machine.GPU_SHARE: str(min(gpus, 1.0))}


def _filled(job: Job) -> float:
    """How much of its replay a run fills. The rest takes none of the host's memory."""
    sizes: dict[str, Any] = {
        name: job.settings[name] for name in ("total_steps", "replay_size") if name in job.settings
    }
    config = trainers.config_class(job.command).draft(sizes)
    return min(1.0, config.total_steps / max(1, getattr(config, "replay_size", 0)))
