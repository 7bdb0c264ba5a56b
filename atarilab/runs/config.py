"""The settings that every trainer has, and reading settings from TOML files."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Annotated, Any

from atarilab.errors import UsageError, suggest
from atarilab.runs.settings import ADJUSTABLE, Count, NonNegative, PositiveCount, Range, Settings, Switch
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


def find_preset(name: str, presets: Path) -> Path:
    """The file that `--config name` means: a preset in `presets`, or else the user's own file."""
    known = {path.stem: path for path in sorted(presets.glob("*.toml"))}
    if name in known:
        return known[name]
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    raise UsageError(
        f"--config {name} is neither a file nor a preset.{suggest(name, known)} The presets are {', '.join(known)}."
    )


def read_preset(name: str, presets: Path, _seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The settings that `--config name` means. A file's `extends` names a preset, or a file beside it, to build on."""
    path = find_preset(name, presets)
    if path.resolve() in _seen:
        raise UsageError(f"{path} extends itself. Remove one `extends`.")
    values = read_toml(path)
    if (base := values.pop("extends", None)) is None:
        return values
    beside = path.parent / str(base)
    return read_preset(str(beside if beside.is_file() else base), presets, (*_seen, path.resolve())) | values


def read_toml(path: Path) -> dict[str, Any]:
    """The settings in a file, whose keys may use hyphens or underscores."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{path} is not valid TOML: {error}. Lines look like lr = 1e-4 or env = "pong".') from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in values:
            raise UsageError(f"{path} sets {name} twice. Keep one.")
        values[name] = value
    return values
