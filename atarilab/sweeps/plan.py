"""From a sweep file to its jobs."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from atarilab.compat import released_presets
from atarilab.config import presets
from atarilab.environments import game_sets, games
from atarilab.errors import UsageError, suggest
from atarilab.sweeps import bonuses, trainers
from atarilab.sweeps.job import Job

_KEYS = ("trainer", "config", "settings", "grid", "slurm", "ranges", "search")
_LONGEST_NAME = 120
_MOST_RUNS = 100_000


def _table(file: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    table = file.get(name, {})
    if not isinstance(table, dict):
        raise UsageError(f"{path}: {name} must be a table. Put [{name}] on a line above its keys.")
    return presets.normalise_keys(table, path)


def read_table(path: Path, name: str) -> dict[str, Any]:
    """The table [name] of a sweep file. It is empty if the file has none."""
    return _table(presets.read_toml(path), name, path)


def _grid(file: dict[str, Any], common: dict[str, Any], path: Path) -> dict[str, list[Any]]:
    """The [grid] table, with each set of games spelled out and each game under one name."""
    grid = _table(file, "grid", path)
    if game_sets.members(str(common.get("env"))):
        raise UsageError(f'{path}: {common["env"]} is a set of games. Put env = ["{common["env"]}"] under [grid].')
    if game_sets.members(str(grid.get("env"))):
        grid["env"] = [grid["env"]]
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UsageError(f"{path}: {key} in [grid] must be a list with something in it, such as [1, 2, 3].")
        if key in common:
            raise UsageError(f"{path}: {key} is both in [grid] and outside it. Keep one.")
    if "env" in grid:
        names = [name for entry in grid["env"] for name in game_sets.members(str(entry)) or [entry]]
        grid["env"] = [games.atari_game(str(name)) or name for name in names]
    size = math.prod(len(values) for values in grid.values())
    if size > _MOST_RUNS:
        raise UsageError(f"{path}: the grid has {size:,} points, and at most {_MOST_RUNS:,} are allowed. Split it up.")
    return grid


def _name(point: dict[str, Any]) -> str:
    """A folder name that says what varies. A digest keeps apart the values that cleaning would merge."""
    exact = ",".join(f"{key}={value}" for key, value in sorted(point.items())) or "run"
    clean = re.sub(r"[^\w=,.+-]", "-", exact, flags=re.ASCII)[:_LONGEST_NAME]
    return clean if clean == exact else f"{clean}-{hashlib.sha256(exact.encode()).hexdigest()[:6]}"


def _settings(command: str, chosen: dict[str, Any], path: Path, run_dir: Path) -> dict[str, Any]:
    """`chosen` on top of its `config`. A typing mistake is refused here, or it would fail once for every run."""
    config_class = trainers.config_class(command)
    settings = dict(chosen)
    if "config" in settings:
        preset = str(settings.pop("config"))
        beside = path.parent / preset
        if beside.is_file():
            preset = str(beside)
        adapt = released_presets.adapter(config_class, run_dir)
        below = presets.read_preset(preset, trainers.presets_folder(command), adapt=adapt)
        settings = below | settings
        for key in bonuses.of_others(config_class, settings, [below.get("bonus")]) - chosen.keys():
            del settings[key]
    try:
        bonuses.check(config_class, settings)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return settings


def read(path: Path, out: Path) -> list[Job]:
    """One job for each point of the grid, with its folder under `out`. Seeds vary slowest."""
    return jobs_of(presets.read_toml(path), path, out, params={}, labels={})


def jobs_of(
    file: dict[str, Any], path: Path, out: Path, params: Mapping[str, Any], labels: Mapping[str, Any]
) -> list[Job]:
    """As `read`, for the contents of `path`. Each job also has the settings `params`, and `labels` in its name."""
    for key in file.keys() - _KEYS:
        raise UsageError(f"{path}: unknown key {key!r}.{suggest(key, _KEYS)} Settings go under [settings] or [grid].")
    common = {name: file[name] for name in ("trainer", "config") if name in file} | _table(file, "settings", path)
    common |= params
    grid = _grid(file, common, path)
    keys = sorted(grid, key=lambda key: key != "seed")
    jobs = {}
    for values in itertools.product(*(grid[key] for key in keys)):
        point = dict(zip(keys, values, strict=True))
        chosen = common | point
        trainer = chosen.pop("trainer", None)
        command = trainers.command_for(trainer, path)
        for key in bonuses.of_others(trainers.config_class(command), chosen, grid.get("bonus", [])):
            del chosen[key]
            point.pop(key, None)  # so the points that differ in it alone are one run
        name = _name({**point, **labels})
        jobs[name] = Job(name, command, _settings(command, chosen, path, out / name), out=out.resolve(), cwd=Path.cwd())
    return list(jobs.values())
