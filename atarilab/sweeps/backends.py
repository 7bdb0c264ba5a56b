"""Running jobs on this machine, or on a Ray cluster. Each yields them as they end."""

import collections
import concurrent.futures
import logging
import queue
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from atarilab.errors import UsageError, note
from atarilab.sweeps import sharing
from atarilab.sweeps.job import FAILED, STOPPED, Job, Outcome, python_path

Ended = Iterator[tuple[Job, Outcome]]

_POLL_SECONDS = 0.2


def local(jobs: Sequence[Job], at_once: int, cores: int, should_stop: Callable[[], bool]) -> Ended:
    """`at_once` processes at a time, each with its share of the memory."""
    variables = sharing.on_this_machine(jobs, at_once)
    ended: queue.SimpleQueue[concurrent.futures.Future[tuple[Job, Outcome]]] = queue.SimpleQueue()

    def run(job: Job) -> tuple[Job, Outcome]:
        if should_stop():
            return job, Outcome(STOPPED)
        try:
            return job, job.run(cores, should_stop, variables[job.name])
        except (OSError, UsageError) as error:
            return job, Outcome(FAILED, str(error))

    with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
        for job in jobs:
            threads.submit(run, job).add_done_callback(ended.put)
        for _ in jobs:
            while ended.empty():
                time.sleep(_POLL_SECONDS)  # on Windows, Ctrl-C is not heard during a wait for a lock
            yield ended.get().result()


def connect(address: str, cores: int, gpus: float) -> Any:
    """Joins a running cluster, and returns the ray module."""
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray: pip install ray") from None
    try:
        ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": python_path()}}, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"no Ray cluster answers at {address}: {cause} Start one with: ray start --head") from None
    sizes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(size.get("CPU", 0) >= cores and size.get("GPU", 0) >= gpus for size in sizes):
        note(f"no node has {cores} cores and {gpus:g} GPUs, so the runs wait for one. Or lower --cores or --gpus.")
    return ray


def _run_interruptibly(job: Job, cores: int, variables: dict[str, str]) -> Outcome:
    """Ray cancels a task by an interrupt, which a cluster that was started in a shell's background ignores."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return job.run(cores, variables=variables)


def on_ray(
    ray: Any, jobs: Sequence[Job], at_once: int, cores: int, gpus: float, should_stop: Callable[[], bool]
) -> Ended:
    """As many at a time as the cluster has room for, or `at_once` if that is not 0. Ray retries a lost node's jobs."""
    task = ray.remote(_run_interruptibly).options(num_cpus=cores, num_gpus=gpus)
    waiting = collections.deque(jobs)
    running: dict[Any, Job] = {}
    cancelled = False
    try:
        while running or (waiting and not should_stop()):
            while waiting and len(running) < (at_once or len(jobs)) and not should_stop():
                job = waiting.popleft()
                handle = task.remote(job, cores, variables=sharing.on_ray(gpus))
                running[handle] = job
            if should_stop() and not cancelled:
                cancelled = True
                for handle in running:
                    ray.cancel(handle)  # an interrupt, on which the job saves
            ready, _ = ray.wait(list(running), timeout=_POLL_SECONDS)
            for handle in ready:
                try:
                    outcome = ray.get(handle)
                except ray.exceptions.RayError as error:
                    outcome = Outcome(STOPPED) if cancelled else Outcome(FAILED, str(error).strip().splitlines()[-1])
                job = running.pop(handle)
                yield job, outcome
        yield from ((job, Outcome(STOPPED)) for job in waiting)
    finally:
        ray.shutdown()
