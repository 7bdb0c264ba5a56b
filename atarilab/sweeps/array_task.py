"""One task of a SLURM array: it trains its job, and when time runs out has it save and goes back in the queue."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from atarilab.errors import RunError, exit_status
from atarilab.storage import files
from atarilab.sweeps.job import FAILED, FINISHED, STOPPED, Job, Outcome
from atarilab.system import signals

_SEARCH = "sweep"


def search_job(path: Path, out: Path, at_once: int) -> Job:
    """The one job that runs the whole search of the sweep file `path`."""
    return Job("search", _SEARCH, {"file": str(path.resolve()), "jobs": at_once}, out=out.resolve(), cwd=Path.cwd())


def write_jobs(path: Path, jobs: Sequence[Job]) -> None:
    """Keeps an array's jobs, so that an edit of the sweep file does not reach the tasks in the queue."""
    with files.replacing(path) as file:
        file.write(json.dumps([job._asdict() for job in jobs], indent=1, default=str).encode())


def read_jobs(path: Path) -> list[Job]:
    """What `write_jobs` kept."""
    return [
        Job(entry["name"], entry["command"], entry["settings"], out=Path(entry["out"]), cwd=Path(entry["cwd"]))
        for entry in json.loads(path.read_bytes())
    ]


def _last_save(job: Job) -> int:
    saves = job.out.glob("*/checkpoints/*.pt") if job.command == _SEARCH else job.file("").glob("checkpoints/*.pt")
    return max((path.stat().st_mtime_ns for path in saves), default=0)


def _train(job: Job, cores: int, should_stop: Callable[[], bool]) -> Outcome:
    if job.command != _SEARCH:
        return job.run(cores, should_stop)
    from atarilab.sweeps import search, space  # they load Optuna and torch

    os.chdir(job.cwd)
    at_once = job.settings["jobs"]
    return search.run(space.read(Path(job.settings["file"]), job.out), at_once, max(1, cores // at_once), should_stop)


def run(job: Job, task_id: str, cores: int) -> None:
    """SIGUSR1 means that time is running out. SIGTERM is scancel, or pre-emption, after which SLURM requeues."""
    if job.is_done():
        print(f"{FINISHED} {job.name}")
        return
    out_of_time = threading.Event()
    save_before = _last_save(job)
    with signals.StopRequest(impatient=False) as stop:
        signal.signal(signal.SIGUSR1, lambda *_: out_of_time.set())
        outcome = _train(job, cores, lambda: stop.received or out_of_time.is_set())
        if outcome.state == FAILED:
            raise RunError(f"{job.name}: {outcome.detail}")
        print(f"{outcome.state} {job.name}", flush=True)
        if outcome.state != STOPPED or stop.received or not out_of_time.is_set():
            return
        if _last_save(job) == save_before:
            raise RunError(f"{job.name} saved nothing in its time, so it is not requeued. Raise time in [slurm].")
        requeue = subprocess.run(["scontrol", "requeue", task_id], check=False)
        if requeue.returncode and not stop.received:  # a requeue itself signals all that is left of the task
            raise RunError(f"{job.name} is saved, but SLURM did not requeue it. Submit the sweep again.")


def main() -> None:
    """What an array's script runs, with the path of its jobs."""
    index = os.environ["SLURM_ARRAY_TASK_ID"]
    task_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
    with exit_status():
        job = read_jobs(Path(sys.argv[1]))[int(index)]
        run(job, task_id, cores=int(os.environ.get("SLURM_CPUS_PER_TASK", "1")))


if __name__ == "__main__":
    main()
