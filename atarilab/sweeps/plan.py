"""From a sweep file to its jobs."""

import hashlib
import itertools
import re
from pathlib import Path
from typing import Any

from atarilab import launcher
from atarilab.config import presets
from atarilab.config.settings import Settings
from atarilab.environments import games
from atarilab.errors import UsageError, suggest
from atarilab.sweeps.job import Job

_KEYS = ("trainer", "config", "settings", "grid")
_LONGEST_NAME = 120


def _table(file: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    table = file.get(name, {})
    if not isinstance(table, dict):
        raise UsageError(f"{path}: {name} must be a table. Put [{name}] on a line above its keys.")
    return presets.normalise_keys(table, path)


def _command(trainer: object, path: Path) -> str:
    known = [command.removeprefix("train-") for command in launcher.COMMANDS if command.startswith("train-")]
    name = re.sub(r"^train[-_]|\.py$", "", str(trainer).lower())
    if name not in known:
        raise UsageError(f'{path} must name its trainer, as in trainer = "rnd". There are {", ".join(known)}.')
    return f"train-{name}"


def _settings_class(command: str) -> type[Settings]:
    return launcher.load(command).Config  # type: ignore[no-any-return]


def _name(point: dict[str, Any]) -> str:
    """A folder name that says what varies. A digest keeps apart the values that cleaning would merge."""
    exact = ",".join(f"{key}={value}" for key, value in sorted(point.items())) or "run"
    clean = re.sub(r"[^\w=,.+-]", "-", exact, flags=re.ASCII)[:_LONGEST_NAME]
    return clean if clean == exact else f"{clean}-{hashlib.sha256(exact.encode()).hexdigest()[:6]}"


def read(path: Path, out: Path) -> list[Job]:
    """One job for each point of the grid, with its folder under `out`. Seeds vary slowest."""
    file = presets.read_toml(path)
    for key in file.keys() - _KEYS:
        raise UsageError(f"{path}: unknown key {key!r}.{suggest(key, _KEYS)} Settings go under [settings] or [grid].")
    settings = _table(file, "settings", path)
    grid = _table(file, "grid", path)
    common = {name: file[name] for name in ("trainer", "config") if name in file} | settings
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UsageError(f"{path}: {key} in [grid] must be a list with something in it, such as [1, 2, 3].")
        if key in common:
            raise UsageError(f"{path}: {key} is both in [grid] and outside it. Keep one.")
    if "env" in grid:
        grid["env"] = [games.atari_game(str(env)) or env for env in grid["env"]]
    keys = sorted(grid, key=lambda key: key != "seed")
    jobs = {}
    for values in itertools.product(*(grid[key] for key in keys)):
        point = dict(zip(keys, values, strict=True))
        chosen = common | point
        command = _command(chosen.pop("trainer", None), path)
        if "config" in chosen:
            base = str(chosen.pop("config"))
            folder = launcher.scripts_folder() / "configs" / command.removeprefix("train-")
            base = str(beside) if (beside := path.parent / base).is_file() else base
            chosen = presets.read_preset(base, folder) | chosen
        for key, value in chosen.items():  # a typing mistake would otherwise fail once for every run
            try:
                _settings_class(command).read(key, value)
            except UsageError as error:
                raise UsageError(f"{path}: {error}") from None
        jobs[_name(point)] = Job(_name(point), command, chosen, out.resolve(), Path.cwd())
    return list(jobs.values())
