"""Running jobs on this machine, or on a Ray cluster. Each yields them as they end."""

import concurrent.futures
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from atarilab.errors import UsageError, note
from atarilab.sweeps.job import FAILED, PACKAGE_PARENT, STOPPED, Job, Outcome

Ended = Iterator[tuple[Job, Outcome]]


def local(jobs: Sequence[Job], at_once: int, cores: int, should_stop: Callable[[], bool]) -> Ended:
    """`at_once` processes at a time."""

    def run(job: Job) -> tuple[Job, Outcome]:
        try:
            return job, Outcome(STOPPED) if should_stop() else job.run(cores, should_stop)
        except (OSError, UsageError) as error:
            return job, Outcome(FAILED, str(error))

    with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
        for future in concurrent.futures.as_completed([threads.submit(run, job) for job in jobs]):
            yield future.result()


def connect(address: str, cores: int, gpus: float) -> Any:
    """Joins a running cluster, and returns the ray module."""
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray: pip install ray") from None
    path = os.pathsep.join(filter(None, [PACKAGE_PARENT, os.environ.get("PYTHONPATH")]))
    try:
        ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": path}}, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"no Ray cluster answers at {address}: {cause} Start one with: ray start --head") from None
    sizes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(size.get("CPU", 0) >= cores and size.get("GPU", 0) >= gpus for size in sizes):
        note(f"no node has {cores} cores and {gpus:g} GPUs, so the runs wait for one. Or lower --cores or --gpus.")
    return ray


def on_ray(
    ray: Any, jobs: Sequence[Job], at_once: int, cores: int, gpus: float, should_stop: Callable[[], bool]
) -> Ended:
    """As many at a time as the cluster has room for, or `at_once` if that is not 0. Ray retries a lost node's jobs."""
    task = ray.remote(Job.run).options(num_cpus=cores, num_gpus=gpus)
    waiting = list(jobs)
    running: dict[Any, Job] = {}
    cancelled = False
    try:
        while running or (waiting and not should_stop()):
            while waiting and len(running) < (at_once or len(jobs)) and not should_stop():
                running[task.remote(waiting[0], cores)] = waiting[0]
                del waiting[0]
            if should_stop() and not cancelled:
                cancelled = True
                for handle in running:
                    ray.cancel(handle)  # an interrupt, on which the job saves
            for handle in ray.wait(list(running), timeout=0.2)[0]:
                try:
                    outcome = ray.get(handle)
                except ray.exceptions.RayError as error:
                    outcome = Outcome(STOPPED) if cancelled else Outcome(FAILED, str(error).strip().splitlines()[-1])
                yield running.pop(handle), outcome
        yield from ((job, Outcome(STOPPED)) for job in waiting)
    finally:
        ray.shutdown()
