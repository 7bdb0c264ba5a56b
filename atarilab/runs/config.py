"""The settings that every trainer has."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from atarilab.config.settings import ADJUSTABLE, Count, NonNegative, PositiveCount, Range, Settings, Switch
from atarilab.environments import games

MOST_GAMES = 100_000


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
    """auto, cpu, cuda, cuda:N or mps. auto is CUDA when there is a GPU."""
    max_minutes: Annotated[NonNegative, ADJUSTABLE] = 0.0
    """Save and stop after this many minutes; --resume goes on. 0 means no limit."""
    checkpoint_minutes: Annotated[NonNegative, ADJUSTABLE] = 5.0
    """Minutes between checkpoints."""
    threads: Annotated[int, Range(0, 4096), ADJUSTABLE] = 0
    """Threads for the networks. 0 means one per core."""
    env_processes: Annotated[Count, ADJUSTABLE] = 0
    """Processes that step games, this one included. 0 means one per core. It never changes results."""
    fast_kernels: Annotated[bool, ADJUSTABLE] = dataclasses.field(default=True, kw_only=True)
    """Use atarilab's faster ways to compute standard layers. They change results by rounding only."""
    deterministic: Annotated[bool, ADJUSTABLE] = dataclasses.field(default=False, kw_only=True)
    """On a GPU, use only kernels that repeat exactly, and no CUDA graphs, so that a resumed run equals an unbroken one.
    On a CPU it does anyway."""
    wandb: Annotated[bool, ADJUSTABLE] = dataclasses.field(default=False, kw_only=True)
    """Also log to Weights & Biases (pip install wandb). Its own variables apply, such as WANDB_PROJECT."""
    wandb_video_minutes: Annotated[NonNegative, ADJUSTABLE] = dataclasses.field(default=60.0, kw_only=True)
    """With --wandb, minutes of training between videos of the agent, with one more at the end. 0 means none."""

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
    eval_games: Annotated[int, Range(1, MOST_GAMES), ADJUSTABLE] = 10
    """Whole games in an evaluation, 100,000 at most."""


def imports_code(values: Mapping[str, Any]) -> list[str]:
    """The settings among `values` that name a module or a file to run."""
    return [name for name in ("env", "bonus") if ":" in str(values.get(name))]


def privileges(values: Mapping[str, Any]) -> str:
    """What a run's training used that other agents' does not, to be said beside its scores. Empty if nothing."""
    used = []
    if "search_steps" in values:
        helps = "emulator restores and RAM" if values.get("cells") == "ram" else "emulator restores"
        used.append(f"used {helps}, and counts its search's steps")
    if values.get("init_note"):
        used.append(values["init_note"])
    return "; ".join(used)
