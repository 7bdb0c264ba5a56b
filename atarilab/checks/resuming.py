"""A short real run of each trainer, stopped by a signal half way and continued."""

import functools
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from atarilab import launcher
from atarilab.checks.outcomes import Outcome, attempt
from atarilab.config import presets
from atarilab.routes import tiles
from atarilab.runs import checkpoints
from atarilab.runs.run import Run

_SHORTER: dict[str, dict[str, Any]] = {
    "rnd": {"total_steps": 512, "warmup_steps": 8},
    "dqn": {"total_steps": 200, "eval_games": 1},
    "a3c": {"total_steps": 400, "eval_steps": 200, "eval_games": 1},
    "route": {"total_steps": 2000, "search_steps": 600, "shorten_steps": 300, "eval_games": 1, "imitation_updates": 5},
}
"""On top of each smoke preset."""
_STOPS = {"rnd": 256, "dqn": 150, "a3c": 200, "route": 1500}  # learning has begun, and A3C's workers wait there


def _train_until(script: Any, config: Any, run_dir: Path, step: int) -> None:
    save_if_due = Run.save_if_due

    def interrupting(run: Run) -> None:
        if run.step >= step and not run.told_to_stop:
            signal.raise_signal(signal.SIGINT)
        save_if_due(run)

    with mock.patch.object(Run, "save_if_due", interrupting):
        script.train(config, run_dir)


def _weights(checkpoint: checkpoints.Checkpoint) -> torch.Tensor:
    states = [checkpoint.parts[name] for name in checkpoint.init_kwargs]
    return torch.cat(
        [value.flatten().double() for state in states for value in state.values() if torch.is_tensor(value)]
    )


def _resume(trainer: str, settings: dict[str, Any], exact: bool, name: str) -> Outcome:
    script = launcher.load(f"train-{trainer}")
    config = script.Config.from_values(presets.read_preset("smoke", script.PRESETS) | _SHORTER[trainer] | settings)
    with tempfile.TemporaryDirectory() as folder:
        broken = Path(folder, "broken")
        _train_until(script, config, broken, _STOPS[trainer])
        stopped, _ = checkpoints.locate(broken)
        resumed, _ = checkpoints.locate(script.train(config, broken))
        if not stopped.step < config.total_steps <= resumed.step:
            return Outcome(name, False, f"it stopped at step {stopped.step:,}, and then ended at {resumed.step:,}")
        story = f"stopped at step {stopped.step:,}, and went on to {resumed.step:,}"
        if not exact:
            return Outcome(name, True, story)
        unbroken, _ = checkpoints.locate(script.train(config, Path(folder, "unbroken")))
    same = _weights(resumed).equal(_weights(unbroken))
    verdict = "the weights of an unbroken run" if same else "other weights than an unbroken run"
    return Outcome(name, same, f"{story}, with {verdict}")


def check(trainer: str, device: torch.device) -> Iterator[Outcome]:
    """A resumed run must equal an unbroken one wherever that is promised: on a CPU, and under --deterministic."""
    settings: dict[str, Any] = {"device": str(device)}
    repeating = settings | {"deterministic": True} if device.type == "cuda" else settings
    repeats = trainer != "a3c"
    yield attempt(f"{trainer}, resume", functools.partial(_resume, trainer, settings, repeats and device.type == "cpu"))
    if repeats and device.type == "cuda":
        yield attempt(f"{trainer}, resume --deterministic", functools.partial(_resume, trainer, repeating, True))
    if trainer == "route":
        on_tiles = functools.partial(_resume, trainer, repeating | {"encoder": tiles.NAME}, device.type != "mps")
        yield attempt("route on tiles, resume", on_tiles)
