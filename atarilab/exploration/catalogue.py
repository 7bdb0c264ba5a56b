"""From the name of a bonus to its class, and to one that is ready to use."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from atarilab.errors import UsageError, suggest
from atarilab.exploration import counts, dora, rnd
from atarilab.exploration.bonus import Bonus, Setup
from atarilab.exploration.settings import BonusConfig
from atarilab.learning import encoders
from atarilab.storage import files

BUILT_IN: dict[str, type[Bonus]] = {
    "rnd": rnd.Rnd,
    "noveld": rnd.NovelD,
    "simhash": counts.SimHash,
    "cells": counts.Cells,
    "dora": dora.Dora,
}


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"--bonus: there is no file {path}. Give its path from the current folder.")
    spec = importlib.util.spec_from_file_location("atarilab_own_bonus", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    if str(path.parent.resolve()) not in sys.path:
        sys.path.append(str(path.parent.resolve()))  # for the files beside it
    try:
        spec.loader.exec_module(module)
    except (SyntaxError, ImportError) as error:
        raise UsageError(f"--bonus: {path} cannot be loaded: {error}.") from None
    return module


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
    if not (isinstance(found, type) and issubclass(found, Bonus) and found.defines("reward")):
        raise UsageError(f"--bonus: {class_name} must subclass atarilab.exploration.bonus.Bonus and define reward().")
    return found


def build(
    frame_shape: Sequence[int],
    num_actions: int,
    per_action: bool,
    settings: dict[str, Any],
    pad_frames: str = "off",
    make_encoder: Callable[..., encoders.Encoder] | None = None,
) -> Bonus:
    """The bonus that `init_kwargs` describes."""
    config = BonusConfig.from_values(settings)
    return find(config.bonus)(Setup(tuple(frame_shape), num_actions, per_action, config, make_encoder, pad_frames))


def init_kwargs(
    config: BonusConfig, frame_shape: Sequence[int], num_actions: int, prefer_state: bool, pad_frames: str = "off"
) -> dict[str, Any]:
    """The arguments of `build`. `num_actions` is 0 if actions are continuous."""
    allowed = find(config.bonus).per
    per = str(config.bonus_per)
    if per == "auto":
        per = "state" if prefer_state and "state" in allowed else allowed[0]
    if per not in allowed:
        raise UsageError(f"--bonus {config.bonus} can only be paid per {allowed[0]}. Drop --bonus-per.")
    if per == "action" and not num_actions:
        raise UsageError(f"--bonus {config.bonus} per action needs discrete actions. Use a bonus per state.")
    settings = BonusConfig.subset_of(config.values()).values()
    return {
        "frame_shape": list(frame_shape),
        "num_actions": num_actions,
        "per_action": per == "action",
        "settings": settings,
        "pad_frames": pad_frames,
    }
