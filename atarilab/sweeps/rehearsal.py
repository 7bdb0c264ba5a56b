"""Finding, without training, what would make a sweep's runs fail."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from atarilab import launcher
from atarilab.config import presets, settings
from atarilab.errors import UsageError
from atarilab.exploration import catalogue
from atarilab.exploration.settings import BonusConfig
from atarilab.runs import checkpoints, command_line, folder
from atarilab.runs.config import RunConfig
from atarilab.storage import files
from atarilab.sweeps import trainers
from atarilab.sweeps.job import Job


def faults(jobs: Sequence[Job]) -> Iterator[tuple[Job, str]]:
    """Each job, with the reason why it would fail, or nothing. What jobs share is tried once, if it works."""
    envs = launcher.load("envs")
    find_bonus = functools.cache(catalogue.find)

    @functools.cache
    def try_env(env_id: str, protocol: settings.Settings) -> None:
        with contextlib.closing(envs.make_env(env_id, protocol)) as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            env.step(env.action_space.sample())

    @functools.cache
    def try_weights(name: str) -> None:
        checkpoints.locate(files.expand(name))

    for job in jobs:
        try:
            config = trainers.config_class(job.command).from_values(job.settings)
            config = command_line.with_atari_registration(config, job.file(""))
            try_env(config.env, envs.EnvConfig.subset_of(config.values()))
            if isinstance(config, BonusConfig) and config.bonus != "none":
                find_bonus(config.bonus)
            if folder.holds_run(job.file("")):
                _require_same_run(job, config)
            elif config.init_from:
                try_weights(config.init_from)
        except UsageError as error:
            yield job, " ".join(str(error).splitlines())
        else:
            yield job, ""


def _require_same_run(job: Job, config: RunConfig) -> None:
    saved = type(config).from_saved(presets.read_toml(job.file("") / "config.toml"))
    changed = folder.with_former_settings(config, job.file("")).conflicts(saved)
    if config.init_from:  # the checkpoint has set some, which the sweep's file does not show
        changed = [name for name in changed if name in ("seed", "init_from")]
    if changed:
        flags = ", ".join(settings.flag(name) for name in changed)
        raise UsageError(f"its folder holds a run with another {flags}. Change that back, or choose another --out.")
