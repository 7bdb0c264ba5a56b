"""Submitting jobs to SLURM as arrays. Each array has a folder with its script, its tasks and their output."""

import itertools
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from atarilab.errors import RunError, UsageError, note
from atarilab.storage import files
from atarilab.sweeps import array_task
from atarilab.sweeps.job import PACKAGE_PARENT, Job

QUEUED = "queued"

_SCRIPT = "array.sbatch"
_TASKS = "tasks.json"
_USUAL_ARRAY_SIZE = 1000
_DEFAULTS = {"job-name": "atarilab", "time": "24:00:00", "cpus-per-task": 1, "signal": "B:USR1@120"}
_RESERVED = ("array", "output", "error", "open-mode", "requeue", "no-requeue", "wrap", "wait", "test-only", "clusters")


def sbatch_options(table: Mapping[str, Any], path: Path, cores: int, gpus: int) -> dict[str, Any]:
    """The [slurm] table of the sweep file `path` on top of the defaults, and the flags on top of that."""
    options = _DEFAULTS | {key.replace("_", "-"): value for key, value in table.items()}
    for key, value in options.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]+", key):
            raise UsageError(f"{path}: {key!r} in [slurm] is not an option of sbatch. Use a long name, without --.")
        if key in _RESERVED:
            raise UsageError(f"{path}: the sweep decides {key} itself. Take it out of [slurm].")
        if not isinstance(value, str | int) or not str(value).isprintable():
            raise UsageError(f"{path}: {key} in [slurm] must be one line of text, a whole number, true or false.")
    if not re.fullmatch(r"B:USR1@\d+", str(options["signal"])):
        raise UsageError(f'{path}: signal in [slurm] must be like "B:USR1@300", with the seconds that a save needs.')
    if cores:
        options["cpus-per-task"] = cores
    if gpus:
        options["gres"] = f"gpu:{gpus}"
    return options


def script(array_dir: Path, size: int, at_once: int, options: Mapping[str, Any]) -> str:
    """The batch script of an array of `size` tasks. `at_once` of 0 sets no limit."""
    if not str(array_dir).isprintable() or "\\" in str(array_dir):
        raise UsageError(f"SLURM cannot write to a path like {str(array_dir)!r}. Choose a plainer --out.")
    own = {
        "array": f"0-{size - 1}%{at_once}" if at_once else f"0-{size - 1}",
        "output": str(array_dir).replace("%", "%%") + "/%a.log",
        "open-mode": "append",
        "requeue": True,
    }
    command = [sys.executable, "-P", "-m", array_task.__name__, str(array_dir / _TASKS)]
    lines = [
        "#!/bin/sh",
        *(_directive(key, value) for key, value in {**options, **own}.items() if value is not False),
        f'export PYTHONPATH={shlex.quote(PACKAGE_PARENT)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        f"exec {shlex.join(command)}",
    ]
    return "\n".join(lines) + "\n"


def _directive(key: str, value: object) -> str:
    if value is True:
        return f"#SBATCH --{key}"
    text = str(value)
    if re.search(r"""[\s"'\\#]""", text):
        escaped = re.sub(r'(["\\])', r"\\\1", text)
        text = f'"{escaped}"'
    return f"#SBATCH --{key}={text}"


def next_array_dir(out: Path) -> Path:
    """The folder that the next array of the sweep in `out` gets."""
    candidates = (out.resolve() / "slurm" / str(number) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _call(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}. Use --slurm on a login node.") from None
    if result.returncode:
        cause = " ".join(result.stderr.split()) or f"status {result.returncode}"
        raise RunError(f"{command[0]} failed: {cause}\nMend that, and the same command submits what is left.")
    return result.stdout


def in_queue(out: Path) -> dict[str, Job]:
    """By name, the jobs of the sweep in `out` that wait or run. An array is known by its script's path."""
    scripts = {str(path): path for path in out.resolve().glob(f"slurm/*/{_SCRIPT}")}
    if not scripts:
        return {}
    listing = _call("squeue", "--me", "--all", "--array", "--noheader", "--format=%K %o")
    rows = [line.strip().partition(" ") for line in listing.splitlines()]
    active = {(command, index) for index, _, command in rows}
    found: dict[str, Job] = {}
    for command in scripts.keys() & {command for command, _ in active}:
        jobs = array_task.read_jobs(scripts[command].with_name(_TASKS))
        found |= {job.name: job for index, job in enumerate(jobs) if (command, str(index)) in active}
    return found


def _largest_array() -> int:
    try:
        limit = re.search(r"MaxArraySize\s*=\s*([1-9]\d*)", _call("scontrol", "show", "config"))
    except RunError:
        limit = None
    return int(limit[1]) if limit else _USUAL_ARRAY_SIZE


def submit(jobs: Sequence[Job], out: Path, at_once: int, options: Mapping[str, Any]) -> Iterator[tuple[Job, str]]:
    """Submits those of `jobs` that are not in the queue. Yields each job with its task's id, or with QUEUED."""
    if not shutil.which("sbatch"):
        raise UsageError("there is no sbatch here. Use --slurm on a login node, or add --dry-run to see the script.")
    lock = out / "slurm" / ".lock"
    with files.writing_for_user(lock), filelock.FileLock(lock):
        queued = in_queue(out)
        outdated = [job for job in jobs if job.name in queued and job.receipt != queued[job.name].receipt]
        if outdated:
            note(
                f"{len(outdated)} of the runs, such as {outdated[0].name}, are in the queue with their former "
                "settings. Submit again once they have ended, or after scancel."
            )
        yield from ((job, QUEUED) for job in jobs if job.name in queued)
        new = [job for job in jobs if job.name not in queued and not job.is_done()]
        size = _largest_array()
        for start in range(0, len(new), size):
            array = new[start : start + size]
            array_id = _submit_array(array, next_array_dir(out), at_once, options)
            yield from ((job, f"{array_id}_{index}") for index, job in enumerate(array))


def _submit_array(jobs: Sequence[Job], array_dir: Path, at_once: int, options: Mapping[str, Any]) -> str:
    text = script(array_dir, len(jobs), at_once, options)
    array_dir.mkdir()
    array_task.write_jobs(array_dir / _TASKS, jobs)
    (array_dir / _SCRIPT).write_text(text, encoding="utf-8")
    answer = _call("sbatch", "--parsable", str(array_dir / _SCRIPT))
    return answer.strip().rpartition("\n")[2].partition(";")[0]  # a site's notices may come first
