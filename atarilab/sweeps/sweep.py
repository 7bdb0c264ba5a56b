"""Train a grid of games, seeds and settings. Running it again skips what finished and continues what did not."""

import collections
import dataclasses
from collections.abc import Sequence

import tyro

from atarilab.config import flags
from atarilab.config.settings import Count, NonNegative, Settings
from atarilab.errors import RunError, UsageError, exit_status
from atarilab.runs import folder
from atarilab.storage import files
from atarilab.sweeps import backends, plan
from atarilab.sweeps.job import FAILED, FINISHED, STOPPED
from atarilab.system import machine, signals


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    """The sweep, and what it may use."""

    file: tyro.conf.Positional[str] = ""
    """The sweep's TOML file."""
    out: str = ""
    """The folder for its runs. By default, runs/ and the file's name."""
    jobs: Count = 0
    """Runs at a time. 0 means as many as there are cores for."""
    cores: Count = 0
    """Cores for each run. 0 shares this machine's out evenly, and means 1 on Ray."""
    ray: str = ""
    """Run on the Ray cluster at this address (auto: the one started here), not on this machine."""
    gpus: NonNegative = 0.0
    """On Ray, GPUs to reserve for each run. Without any, a run sees none."""
    dry_run: bool = False
    """List the runs and their state, and start nothing."""


def sweep(options: Options) -> None:
    """Runs what is left of the sweep. Raises RunError at the end if any run failed."""
    if not options.file:
        raise UsageError("name the sweep's TOML file. examples/sweep.toml shows its form.")
    if options.gpus and not options.ray:
        raise UsageError("--gpus reserves GPUs of a Ray cluster. Add --ray, or set device in the sweep's [settings].")
    if options.gpus > 1 and options.gpus % 1:
        raise UsageError("--gpus must be a fraction of one GPU, or a whole number.")
    path = files.expand(options.file)
    out = files.expand(options.out) if options.out else folder.RUNS / path.stem
    jobs = plan.read(path, out)
    left = [job for job in jobs if not job.is_done()]
    print(f"Runs in {out}: {len(jobs)}. Finished: {len(jobs) - len(left)}.", flush=True)
    if options.dry_run or not left:
        for job in jobs if options.dry_run else ():
            print(f"{'to run' if job in left else FINISHED:<10}{job.name}")
        return
    ray = options.ray and backends.connect(options.ray, options.cores or 1, options.gpus)
    counts = collections.Counter({FINISHED: len(jobs) - len(left)})
    with files.writing_for_user(left[0].file("")), signals.StopRequest(impatient=False) as stop:
        if ray:
            ended = backends.on_ray(ray, left, options.jobs, options.cores or 1, options.gpus, lambda: stop.received)
        else:
            at_once = min(options.jobs or max(1, machine.cores() // (options.cores or 1)), len(jobs))
            ended = backends.local(
                left, at_once, options.cores or max(1, machine.cores() // at_once), lambda: stop.received
            )
        for job, (state, detail) in ended:
            counts[state] += 1
            print(f"{state:<10}{job.name}{': ' * bool(detail)}{detail}", flush=True)
    summary = f"{counts[FINISHED]} finished, {counts[STOPPED]} stopped, {counts[FAILED]} failed."
    if counts[FAILED]:
        raise RunError(f"{summary} The same command tries the others again.")
    print(summary + " The same command goes on." * bool(counts[STOPPED]))


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status():
        sweep(flags.parse(Options(), argv, __doc__))
