"""Train a grid of games, seeds and settings, or search in ranges. Running it again goes on with what is left."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro

from atarilab.config import flags
from atarilab.config.settings import Count, NonNegative, Range, Settings
from atarilab.errors import RunError, UsageError, exit_status
from atarilab.runs import folder
from atarilab.storage import files
from atarilab.sweeps import array_task, backends, bonuses, plan, rehearsal, slurm, space
from atarilab.sweeps.job import FAILED, FINISHED, STOPPED, Job
from atarilab.system import machine, signals


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    """The sweep, and what it may use."""

    file: tyro.conf.Positional[str] = ""
    """The sweep's TOML file."""
    out: str = ""
    """The folder for its runs. By default, runs/ and the file's name."""
    jobs: Count = 0
    """Runs or trials at a time. 0 means as many as there are cores for, or as the cluster allows."""
    cores: Annotated[int, Range(0, 4096)] = 0
    """Cores for each run. 0 shares this machine's out evenly, and means 1 on Ray or SLURM."""
    ray: str = ""
    """Run on the Ray cluster at this address (auto: the one started here), not on this machine."""
    gpus: NonNegative = 0.0
    """On Ray or SLURM, GPUs to reserve for each run. On Ray, a run without any sees none."""
    dry_run: bool = False
    """List the runs, their state and what would make them fail, and start nothing."""
    slurm: bool = False
    """Submit the runs to SLURM, as an array whose tasks requeue. With --dry-run, show its script."""


def sweep(options: Options) -> None:
    """Runs what is left of the sweep. Raises RunError at the end if any run failed."""
    if not options.file:
        raise UsageError("name the sweep's TOML file. examples/sweep.toml shows its form.")
    if options.ray and options.slurm:
        raise UsageError("--ray and --slurm are two places to run. Choose one.")
    if options.gpus and not (options.ray or options.slurm):
        raise UsageError("--gpus reserves a cluster's GPUs. Add --ray or --slurm, or set device in [settings].")
    if options.slurm and options.gpus % 1:
        raise UsageError("SLURM reserves whole GPUs. Give --gpus a whole number.")
    if options.gpus > 1 and options.gpus % 1:
        raise UsageError("--gpus must be a fraction of one GPU, or a whole number.")
    path = files.expand(options.file)
    out = files.expand(options.out) if options.out else folder.RUNS / path.stem
    if space.is_search(path):
        _search(path, out, options)
        return
    jobs = plan.read(path, out)
    left = [job for job in jobs if not job.is_done()]
    print(f"Runs in {out}: {len(jobs)}. Finished: {len(jobs) - len(left)}.", flush=True)
    bonuses.note_changed_files(jobs)
    if options.dry_run:
        _rehearse(jobs, left)
    if options.slurm and left:
        _submit(left, path, out, options)
    elif left and not options.dry_run:
        _run(jobs, left, options)


def _show(state: str, job: Job, detail: str = "") -> None:
    line = f"{state:<9} {job.name}"
    print(f"{line}: {detail}" if detail else line, flush=True)


def _rehearse(jobs: Sequence[Job], left: Sequence[Job]) -> None:
    faults = {job.name: fault for job, fault in rehearsal.faults(left)}
    for job in jobs:
        if job.name not in faults:
            _show(FINISHED, job)
        else:
            _show("would fail" if faults[job.name] else "to run", job, faults[job.name])
    causes = [fault for fault in faults.values() if fault]
    if causes:
        raise UsageError(f"{len(causes)} of the runs would fail. The first: {causes[0]}")


def _submit(left: Sequence[Job], path: Path, out: Path, options: Options) -> None:
    sbatch_options = slurm.sbatch_options(plan.read_table(path, "slurm"), path, options.cores, int(options.gpus))
    if options.dry_run:
        print()
        print(slurm.script(slurm.next_array_dir(out), len(left), options.jobs, sbatch_options), end="")
        return
    counts: collections.Counter[str] = collections.Counter()
    for job, task_id in slurm.submit(left, out, options.jobs, sbatch_options):
        if task_id == slurm.QUEUED:
            counts[slurm.QUEUED] += 1
            _show(slurm.QUEUED, job)
        else:
            counts["submitted"] += 1
            _show("submitted", job, task_id)
    print(f"{counts['submitted']} submitted, {counts[slurm.QUEUED]} in the queue already. See {out / 'slurm'}.")


def _share_cores(options: Options, most_at_once: int) -> tuple[int, int]:
    """Runs at a time on this machine, and the cores of each."""
    at_once = min(options.jobs or max(1, machine.cores() // (options.cores or 1)), most_at_once)
    return at_once, options.cores or max(1, machine.cores() // at_once)


def _search(path: Path, out: Path, options: Options) -> None:
    if options.ray:
        raise UsageError("a search runs on one machine, or in one SLURM job. Drop --ray.")
    search_space = space.read(path, out)
    from atarilab.sweeps import search, study  # they need Optuna, which is an extra

    with study.reading(search_space) as trials:
        print(search.summary(search_space, trials), flush=True)
        begun = trials.params()
        is_finished = not trials.left() and not trials.count(study.State.RUNNING)
    bonuses.note_changed_files(job for number, params in begun.items() for job in search_space.jobs(number, params))
    if options.dry_run:
        _rehearse_search(search_space, number=max(begun, default=-1) + 1)
    if options.slurm and not is_finished:
        at_once = options.jobs or 1
        in_table = "cpus_per_task" in plan.read_table(path, "slurm") and not options.cores
        one_task = dataclasses.replace(options, jobs=0, cores=0 if in_table else at_once * (options.cores or 1))
        _submit([array_task.search_job(path, out, at_once)], path, out, one_task)
    elif not options.dry_run and not is_finished:
        at_once, cores = _share_cores(options, search_space.config.trials)
        with signals.StopRequest(impatient=False) as stop:
            outcome = search.run(search_space, at_once, cores, lambda: stop.received)
        if outcome.state == FAILED:
            raise RunError(f"{outcome.detail}\nThe same command goes on.")
        if outcome.state == STOPPED:
            print("The same command goes on.")


def _rehearse_search(search_space: space.Space, number: int) -> None:
    extremes = search_space.extremes()
    jobs = [job for params in extremes for job in search_space.jobs(number, params)]
    for job, fault in rehearsal.faults(jobs):
        if fault:
            params = " ".join(f"{name}={job.settings[name]}" for name in search_space.ranges if name in job.settings)
            raise UsageError(f"a trial with {params} would fail: {fault}")
    print(f"Runs in each trial: {len(search_space.jobs(number, extremes[0]))}. Each bound and each choice would start.")


def _run(jobs: Sequence[Job], left: Sequence[Job], options: Options) -> None:
    least_cores = options.cores or 1
    ray = backends.connect(options.ray, least_cores, options.gpus) if options.ray else None
    counts = collections.Counter({FINISHED: len(jobs) - len(left)})
    with files.writing_for_user(left[0].file("")), signals.StopRequest(impatient=False) as stop:
        if ray:
            ended = backends.on_ray(ray, left, options.jobs, least_cores, options.gpus, lambda: stop.received)
        else:
            # By all the jobs, not those left: a run that goes on with other threads would round differently.
            at_once, cores = _share_cores(options, len(jobs))
            ended = backends.local(left, at_once, cores, lambda: stop.received)
        for job, outcome in ended:
            counts[outcome.state] += 1
            _show(outcome.state, job, outcome.detail)
        summary = f"{counts[FINISHED]} finished, {counts[STOPPED]} stopped, {counts[FAILED]} failed."
        if counts[FAILED]:
            raise RunError(f"{summary} The same command tries the others again.")
        print(f"{summary} The same command goes on." if counts[STOPPED] else summary)


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status():
        sweep(flags.parse(Options(), argv, __doc__))
