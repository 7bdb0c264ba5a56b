"""Finding, without training, what would make a sweep's runs fail."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from atarilab import launcher
from atarilab.config import presets, settings
from atarilab.environments.vector import Spaces, probe
from atarilab.errors import UsageError
from atarilab.exploration import catalogue, optimism
from atarilab.exploration.settings import BonusConfig, ReplayBonusConfig
from atarilab.learning import devices
from atarilab.runs import checkpoints, command_line, folder
from atarilab.runs.config import RunConfig
from atarilab.storage import files
from atarilab.sweeps import trainers
from atarilab.sweeps.job import Job


def faults(jobs: Sequence[Job]) -> Iterator[tuple[Job, str]]:
    """Each job, with the reason why it would fail, or nothing. What jobs share is tried once, if it works."""
    envs = launcher.load("envs")
    built: set[str] = set()

    @functools.cache
    def try_env(env_id: str, protocol: settings.Settings) -> Spaces:
        with contextlib.closing(envs.make_env(env_id, protocol)) as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            env.step(env.action_space.sample())
        return probe(envs.factory(env_id, protocol))

    @functools.cache
    def try_weights(name: str) -> None:
        checkpoints.locate(files.expand(name))

    for job in jobs:
        try:
            config = trainers.config_class(job.command).from_values(job.settings)
            config = command_line.with_atari_registration(config, job.file(""))
            devices.check_name(config.device)
            spaces = try_env(config.env, envs.EnvConfig.subset_of(config.values()))
            if isinstance(config, ReplayBonusConfig):
                spaces.require_discrete(config.env)
            if isinstance(config, BonusConfig):
                _try_bonus(config, spaces, envs.frame_shape(config.env, config, spaces.obs_shape), built)
            if folder.holds_run(job.file("")):
                _require_same_run(job, config)
            elif config.init_from:
                try_weights(config.init_from)
        except UsageError as error:
            yield job, " ".join(str(error).splitlines())
        else:
            yield job, ""


def _try_bonus(config: Any, spaces: Spaces, frame_shape: Sequence[int], built: set[str]) -> None:
    """Builds it on the CPU, unless `built` has one that differs only in its game and seed."""
    key = repr((spaces, config.values() | {"env": None, "seed": None}))
    if key in built:
        return
    for_q_learning = isinstance(config, ReplayBonusConfig)
    bonus = None
    if config.bonus != "none":
        init_kwargs = catalogue.init_kwargs(
            config,
            frame_shape,
            spaces.num_actions if spaces.discrete else 0,
            prefer_state=not for_q_learning,
            pad_frames=getattr(config, "pad_frames", "off"),
            obs_shape=spaces.obs_shape,
            layout=spaces.layout,
        )
        try:
            bonus = launcher.load("models").make_bonus(**init_kwargs)
        except UsageError:
            raise
        except Exception as error:  # the user's own code
            raise UsageError(f"--bonus {config.bonus} cannot be built: {type(error).__name__}: {error}") from None
    if for_q_learning:
        optimism.check(config, bonus)
    built.add(key)


def _require_same_run(job: Job, config: RunConfig) -> None:
    saved = type(config).from_saved(presets.read_toml(job.file("") / "config.toml"))
    changed = folder.with_former_settings(config, job.file("")).conflicts(saved)
    if config.init_from:  # the checkpoint has set some, which the sweep's file does not show
        changed = [name for name in changed if name in ("seed", "init_from")]
    if changed:
        flags = ", ".join(settings.flag(name) for name in changed)
        raise UsageError(f"its folder holds a run with another {flags}. Change that back, or choose another --out.")
