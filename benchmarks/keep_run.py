"""Thin finished runs into results/: NAME.csv has a run's curve, and NAME.toml its command, commit and settings."""

import csv
import dataclasses
import io
import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import tyro

from atarilab.analysis.records import Record
from atarilab.config import flags, presets, settings
from atarilab.errors import UsageError, exit_status
from atarilab.storage import files
from benchmarks import measure

COLUMNS = ("step", "score", "games", "scoring_games", "positions", "evaluation")
_POINTS = 50


@dataclasses.dataclass(frozen=True)
class Options(settings.Settings):
    """Which runs to keep, and as what."""

    runs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Finished run folders. Each is kept under its folder's name."""
    title: str = ""
    """The name of their row in the table. By default, the command without its game, seed, budget and speed flags."""
    results: str = str(measure.ROOT / "results")
    """The folder to write to."""


def _without_folders(value: Any) -> Any:
    """An absolute path means nothing on another machine."""
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _command(run: Record, without: Sequence[str]) -> str:
    """The script and its flags, less those of the settings `without`."""
    dropped = {settings.flag(name) for name in without}
    script, *arguments = run.description.get("command") or [f"train_{run.algorithm}.py"]
    words = [Path(re.sub(r".*\btrain-(\w+)$", r"train_\1.py", script)).name]  # it may be "atarilab train-rnd"
    is_dropped = False
    for argument in arguments:
        if not argument.startswith("--"):
            word = _without_folders(argument)
        else:
            flag, equals, value = argument.partition("=")
            is_dropped = flag.replace("_", "-").replace("--no-", "--") in dropped
            word = flag + equals + _without_folders(value)
        if not is_dropped:
            words.append(word)
    return shlex.join(words)


def _latest(steps: np.ndarray, values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """At each point of `grid`, the last of `values` so far, or NaN."""
    return np.concatenate([[np.nan], values])[np.searchsorted(steps, grid, "right")]


def thin(run: Record) -> dict[str, np.ndarray]:
    """`COLUMNS` at even steps, and at each evaluation. The score is the mean of the last 100 training games."""
    games = run.games
    evaluations = run.evaluations.by_evaluation()
    grid = np.union1d(np.linspace(0, run.step, _POINTS + 1)[1:].round(), evaluations.steps)
    position_steps, positions = run.series("visits/states")
    evaluated = _latest(evaluations.steps, evaluations.scores, grid)
    return {
        "step": grid,
        "score": _latest(games.steps, games.running_mean(run.window()), grid),
        "games": np.searchsorted(games.steps, grid, "right"),
        "scoring_games": np.searchsorted(games.steps[games.scores > 0], grid, "right"),
        "positions": _latest(position_steps, positions, grid),
        "evaluation": np.where(np.isin(grid, evaluations.steps), evaluated, np.nan),
    }


def describe(run: Record, title: str) -> dict[str, Any]:
    """What NAME.toml holds."""
    incidental = ["run_dir", "env", "seed", *run.description.get("adjustable", ())]
    return {
        "title": title or _command(run, without=incidental),
        "trainer": run.algorithm,
        "command": "python " + _command(run, without=["run_dir"]),
        "commit": run.description.get("git_commit") or "unknown",
        "started": run.description.get("started", "unknown"),
        "device": run.description.get("hardware", {}).get("device", "unknown"),
        "hours": round(run.seconds / 3600, 2),
        "share_cut_off": round(run.games.timed_out / len(run.games.scores), 3),
        "settings": {name: _without_folders(value) for name, value in run.config.items()},
    }


def _curve_text(columns: dict[str, np.ndarray]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in np.column_stack([columns[name] for name in COLUMNS]):
        writer.writerow(["" if math.isnan(number) else f"{round(number, 3):.12g}" for number in row])
    return text.getvalue()


def keep(run: Record, results: Path, title: str = "") -> Path:
    """Writes the two files, and returns the CSV. Keeping the same run again replaces them."""
    budget = run.config["total_steps"]
    if run.missing_logs or run.missing_games:
        raise UsageError(f"the logs of {run.path} are incomplete. Restore them from a copy.")
    if run.last_point["step"] < budget:
        raise UsageError(f"{run.path} is at step {run.last_point['step']:,} of {budget:,}. Let it finish first.")
    if not len(run.games.scores):
        raise UsageError(f"{run.path} has finished no game, so it has no curve. Raise its --total-steps.")
    name = run.path.resolve().name
    curve = results / f"{name}.csv"
    about = results / f"{name}.toml"
    description = describe(run, title)
    if curve.exists():
        kept = presets.read_toml(about) if about.exists() else {}
        if any(kept.get(key) != description[key] for key in ("command", "started")):
            raise UsageError(f"{curve} is not of this run. Remove it, or rename the run's folder.")
    results.mkdir(parents=True, exist_ok=True)
    with files.replacing(about) as file:
        tomli_w.dump(description, file)
    with files.replacing(curve) as file:
        file.write(_curve_text(thin(run)).encode())
    return curve


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status():
        options = flags.parse(Options(), argv, __doc__)
        if not options.runs:
            raise UsageError("name at least one finished run folder.")
        for path in options.runs:
            curve = keep(Record(files.expand(path)), files.expand(options.results), options.title)
            print(f"Wrote {curve}")


if __name__ == "__main__":
    main()
