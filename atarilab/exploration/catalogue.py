"""From the name of a bonus to its class, and to one that is ready to use."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from atarilab.config import extensions
from atarilab.environments import games
from atarilab.environments.layouts import Layout
from atarilab.errors import UsageError, suggest
from atarilab.exploration import counts, dora, e3b, icm, rnd
from atarilab.exploration.bonus import Bonus, Setup
from atarilab.exploration.settings import BonusConfig, prefix
from atarilab.learning import encoders
from atarilab.storage import files

C = TypeVar("C", bound=BonusConfig)

BUILT_IN: dict[str, type[Bonus]] = {
    "rnd": rnd.Rnd,
    "noveld": rnd.NovelD,
    "icm": icm.ICM,
    "e3b": e3b.E3B,
    "simhash": counts.SimHash,
    "cells": counts.Cells,
    "dora": dora.Dora,
}


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"--bonus: there is no file {path}. Give its path from the current folder.")
    module = ModuleType("atarilab_own_bonus")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    if str(path.parent.resolve()) not in sys.path:
        sys.path.append(str(path.parent.resolve()))  # for the files beside it
    try:  # not by an importer, whose cached bytecode misses an edit that keeps the file's size and second
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except (SyntaxError, ImportError) as error:
        raise UsageError(f"--bonus: {path} cannot be loaded: {error}.") from None
    return module


def file_of(name: str) -> Path | None:
    """The file in `--bonus FILE.py:Class`. None for any other name."""
    file = name.rpartition(":")[0]
    return files.expand(file) if file.endswith(".py") else None


def find(name: str) -> type[Bonus]:
    """The class that `--bonus name` means. For FILE.py:Class, this runs the file."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    file, _, class_name = name.rpartition(":")
    if not file.endswith(".py"):
        known = ["none", *BUILT_IN]
        raise UsageError(f"unknown --bonus {name!r}.{suggest(name, known)} Use {', '.join(known)} or FILE.py:Class.")
    module = _import_file(files.expand(file))
    found = getattr(module, class_name, None)
    if found is None:
        raise UsageError(f"--bonus: {file} defines no {class_name}.{suggest(class_name, vars(module))}")
    if not (isinstance(found, type) and issubclass(found, Bonus)):
        raise UsageError(f"--bonus: {class_name} must subclass atarilab.exploration.bonus.Bonus.")
    if not (found.defines("reward") or found.defines("episodic")):
        raise UsageError(f"--bonus: {class_name} pays nothing. It must define reward() or episodic().")
    return found


def _find_in(file: Path, name: str) -> type[Bonus]:
    """The class of `--bonus name` in a copy of its file. The copies beside that win over the originals."""
    folder = str(file.parent.resolve())
    if folder not in sys.path:
        sys.path.append(folder)  # for what it imports later
    sys.path.insert(0, folder)
    try:
        return find(f"{file}:{name.rpartition(':')[2]}")
    finally:
        sys.path.remove(folder)


def config_class(base: type[C], name: str) -> type[C]:
    """`base`, with the own settings of `--bonus name` if it has any. A file is run once for each version of it."""
    file = file_of(name)
    version = (file.resolve(), file.read_bytes()) if file and file.is_file() else None
    hashable: Any = base
    extended: type[C] = _config_class(hashable, name, version)
    return extended


@functools.cache
def _config_class(base: Any, name: str, version: object) -> Any:
    own = find(name).Settings
    return base if own is None else extensions.extend(base, own, prefix(name), name)


def build(
    frame_shape: Sequence[int],
    num_actions: int,
    per_action: bool,
    settings: dict[str, Any],
    pad_frames: str = "off",
    make_encoder: Callable[..., encoders.Encoder] | None = None,
    *,
    obs_shape: Sequence[int] = (),
    num_envs: int = 1,
    run_settings: dict[str, Any] | None = None,
    file: Path | None = None,
    layout: Layout | None = None,
) -> Bonus:
    """The bonus that `init_kwargs` describes. A `file` is run in the place of the one that its name has."""
    name = settings.get("bonus", "none")
    cls = _find_in(file, name) if file and name not in BUILT_IN else find(name)
    settings_class = BonusConfig if cls.Settings is None else extensions.extend(BonusConfig, cls.Settings, prefix(name))
    config = settings_class(**{key: settings_class.read(key, value) for key, value in settings.items()})
    for key, value in (run_settings or {}).items():
        vars(config).setdefault(key, value)
    setup = Setup(
        frame_shape=tuple(frame_shape),
        num_actions=num_actions,
        per_action=per_action,
        config=config,
        make_encoder=make_encoder,
        pad_frames=pad_frames,
        obs_shape=tuple(obs_shape),
        num_envs=num_envs,
        settings=cls.Settings and extensions.instantiate(cls.Settings, prefix(name), vars(config)),
        layout=layout,
    )
    return cls(setup)


def init_kwargs(
    config: BonusConfig,
    frame_shape: Sequence[int],
    num_actions: int,
    prefer_state: bool,
    pad_frames: str = "off",
    *,
    obs_shape: Sequence[int] | None = None,
    layout: Layout | None = None,
) -> dict[str, Any]:
    """The arguments of `build`. `num_actions` is 0 if actions are continuous or MultiDiscrete."""
    values = config.values()
    settings = config_class(BonusConfig, config.bonus).subset_of(values).values()
    allowed = find(config.bonus).per
    per = str(config.bonus_per)
    if per == "auto":
        per = "state" if prefer_state and "state" in allowed else allowed[0]
    if per not in allowed:
        raise UsageError(f"--bonus {config.bonus} can only be paid per {allowed[0]}. Drop --bonus-per.")
    if per == "action" and not num_actions:
        raise UsageError(
            f"--bonus {config.bonus} per action needs discrete actions, not MultiDiscrete or Box. Use one per state."
        )
    if obs_shape is None:
        is_stacked = games.atari_game(values.get("env", "")) or values.get("preprocess_pixels")
        stack = values["frame_stack"] if is_stacked else 1
        obs_shape = [stack * frame_shape[0], *frame_shape[1:]]
    return {
        "frame_shape": list(frame_shape),
        "num_actions": num_actions,
        "per_action": per == "action",
        "settings": settings,
        "pad_frames": pad_frames,
        "obs_shape": list(obs_shape),
        "num_envs": values.get("num_envs", 1),
        "run_settings": values,
        "layout": layout,
    }
