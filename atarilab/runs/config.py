"""The settings that every trainer has, and reading settings from TOML files."""

import dataclasses
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from atarilab.errors import UsageError, suggest
from atarilab.runs import files
from atarilab.runs.settings import ADJUSTABLE, THOUSANDS, Count, NonNegative, PositiveCount, Range, Settings, Switch
from atarilab.worlds import games


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    """What to train on, for how long, and where."""

    env: str = "montezuma_revenge"
    """An Atari game in any spelling (pong, ALE/Pong-v5, PongNoFrameskip-v4), a Gymnasium id, or module:Id."""
    seed: Count = 1
    """Seeds the networks, the sampling and every environment."""
    total_steps: Annotated[PositiveCount, ADJUSTABLE] = 10_000_000
    """Agent actions to train for, counted over all environments."""
    clip_rewards: Switch = "auto"
    """Learn from rewards clipped to [-1, 1]. auto: in Atari games only. Scores are always raw."""
    init_from: str = ""
    """A checkpoint or run folder whose weights this new run starts from."""
    init_note: Annotated[str, ADJUSTABLE] = ""
    """Said beside the scores. --init-from sets it if those weights come from train_route.py."""
    device: Annotated[str, ADJUSTABLE] = "auto"
    """auto, cpu, cuda or cuda:N. auto is CUDA when there is a GPU."""
    max_minutes: Annotated[NonNegative, ADJUSTABLE] = 0.0
    """Save and stop after this many minutes; --resume goes on. 0 means no limit."""
    checkpoint_minutes: Annotated[NonNegative, ADJUSTABLE] = 5.0
    """Minutes between checkpoints."""
    threads: Annotated[int, Range(0, 4096), ADJUSTABLE] = 0
    """Threads for the networks. 0 means one per core."""
    env_processes: Annotated[Count, ADJUSTABLE] = 0
    """Processes that step games, this one included. 0 means one per core. It never changes results."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "env", games.atari_game(self.env) or self.env)

    @property
    def side_by_side(self) -> int:
        """How many games are played at once."""
        return getattr(self, "num_envs", 1)


@dataclasses.dataclass(frozen=True)
class EvaluationConfig(RunConfig):
    """For trainers that log at intervals and score their agent in separate games."""

    env: str = "breakout"
    """An Atari game in any spelling (pong, ALE/Pong-v5, PongNoFrameskip-v4), a Gymnasium id, or module:Id."""
    log_steps: Annotated[PositiveCount, ADJUSTABLE] = 5000
    """Steps between log points."""
    eval_steps: Annotated[Count, ADJUSTABLE] = 250_000
    """Steps between evaluations, with one more at the end. 0 means none: training scores then pick the best."""
    eval_games: Annotated[PositiveCount, ADJUSTABLE] = 10
    """Whole games in an evaluation."""


def imports_code(values: Mapping[str, Any]) -> list[str]:
    """The settings among `values` that name a module or a file to run."""
    return [name for name in ("env", "bonus") if ":" in str(values.get(name))]


def privileges(values: Mapping[str, Any]) -> str:
    """What a run's training used that other agents' does not, to be said beside its scores. Empty if nothing."""
    own = f"used emulator restores{' and RAM' * (values.get('cells') == 'ram')}, and counts its search's steps"
    return "; ".join(filter(None, [own * ("search_steps" in values), values.get("init_note")]))


def find_preset(name: str, presets: Path) -> Path:
    """The file that `--config name` means: a preset in `presets`, or else the user's own file."""
    known = {path.stem: path for path in sorted(presets.glob("*.toml"))}
    if name in known:
        return known[name]
    if files.expand(name).is_file():
        return files.expand(name)
    raise UsageError(
        f"--config {name} is neither a file nor a preset.{suggest(name, known)} The presets are {', '.join(known)}."
    )


def read_preset(
    name: str, presets: Path, cls: type[Settings] | None = None, _seen: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """The settings that `--config name` means. A file's `extends` names a preset, or a file beside it, to build on."""
    path = find_preset(name, presets)
    if path.resolve() in _seen:
        raise UsageError(f"{path} extends itself. Remove one `extends`.")
    values = read_toml(path)
    base = values.pop("extends", None)
    for key, value in values.items():
        try:
            if cls:
                cls.read(key, value)
        except UsageError as error:
            raise UsageError(f"{_place(path, key)}: {error}") from None
    if base is None:
        return values
    beside = path.parent / str(base)
    return read_preset(str(beside if beside.is_file() else base), presets, cls, (*_seen, path.resolve())) | values


def read_toml(path: Path) -> dict[str, Any]:
    """The settings in a file, whose keys may use hyphens or underscores."""
    try:
        table = tomllib.loads(_text(path), parse_float=lambda text: text if THOUSANDS.fullmatch(text) else float(text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{path} is not valid TOML: {error}. Lines look like lr = 1e-4 or env = "pong".') from None
    return normalise_keys(table, path)


def normalise_keys(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A table of the file `path`, with underscores in its keys."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in values:
            raise UsageError(f"{_place(path, name)}: {name} is set twice. Keep one.")
        values[name] = value
    return values


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))  # UTF-8, -16 or -32, marked or not
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None


def _place(path: Path, name: str) -> str:
    """For example 'my.toml, line 3': the last line that sets `name`."""
    pattern = r"""\s*["'\[]?""" + re.escape(name).replace("_", "[-_]") + r"""["']?\s*[=\].]"""
    lines = [number for number, line in enumerate(_text(path).split("\n"), 1) if re.match(pattern, line)]
    return f"{path}, line {lines[-1]}" if lines else str(path)
