"""The memory and CPU time of `compare` on a 57-game study, and of `report` on one long run. The logs are made up."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomli_w
import tyro

from atarilab.analysis import references
from atarilab.logs import reading
from benchmarks import measure

STUDY_RUNS = 170
STUDY_GAMES = 10_000
LONG_RUN_GAMES = 1_000_000
STEPS_PER_GAME = 1000
SETTINGS = {
    "bonus": "none",
    "sticky_prob": 0.25,
    "noop_max": 0,
    "frame_skip": 4,
    "life_loss_terminal": False,
    "max_episode_steps": 27_000,
}
PPO_METRICS = (
    "steps_per_s",
    "score/mean",
    "score/max",
    "score/length",
    "loss/total",
    "loss/value_ext",
    "loss/policy",
    "policy/entropy",
    "policy/kl",
    "policy/clip_fraction",
    "optimiser/grad_norm",
    "optimiser/lr",
    "advantage/share_ext",
    "value/mean_ext",
    "value/explained_variance_ext",
)


class Cost(NamedTuple):
    """Of one command, from its start to its end."""

    cpu_seconds: float
    peak_mb: float


def write_logs(folder: Path, games: int) -> None:
    """Noisy rising scores, and after each game a log point as wide as PPO's."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    tails = [json.dumps(dict(zip(PPO_METRICS, row, strict=True)))[1:] for row in rng.random((997, len(PPO_METRICS)))]
    with (folder / reading.EPISODES).open("wb") as episodes, (folder / reading.METRICS).open("w") as metrics:
        episodes.write(reading.GAMES_HEADER)
        for game in range(1, games + 1):
            step = game * STEPS_PER_GAME
            score = 100 * game // games + game * 7919 % 41
            episodes.write(f"{step},{game}.0,{score},{STEPS_PER_GAME},,0\n".encode())
            metrics.write(f'{{"step": {step}, "seconds": {game}.0, {tails[game % len(tails)]}\n')


def write_runs(root: Path, runs: int, games: int) -> Path:
    """A folder of run folders, spread over the 57 games. They link to one pair of logs, to spare the disk."""
    write_logs(root / "logs", games)
    names = [row["game"] for row in references.rows("human_scores.csv")]
    for index in range(runs):
        seed, place = divmod(index, len(names))
        folder = root / "runs" / str(index)
        folder.mkdir(parents=True)
        config = SETTINGS | {"env": names[place], "seed": seed, "total_steps": games * STEPS_PER_GAME}
        (folder / "config.toml").write_text(tomli_w.dumps(config))
        (folder / "run.json").write_text(json.dumps({"format_version": 1, "algorithm": "rnd"}))
        for log in (root / "logs").iterdir():
            (folder / log.name).hardlink_to(log)
    return root / "runs"


def cost(arguments: Sequence[str], cwd: Path) -> Cost:
    """Runs `atarilab` with `arguments`."""
    environment = {**os.environ, "PYTHONPATH": str(measure.ROOT)}
    with (cwd / "output").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "atarilab", *arguments], cwd=cwd, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"atarilab {arguments[0]} failed:\n{(cwd / 'output').read_text()}")
    peak_bytes = usage.ru_maxrss if sys.platform == "darwin" else usage.ru_maxrss * 1024
    return Cost(cpu_seconds=usage.ru_utime + usage.ru_stime, peak_mb=peak_bytes / 1e6)


def main(scales: tuple[float, ...] = (0.01, 1, 10), commands: tuple[str, ...] = ("compare", "report")) -> None:
    """Prints a row for each command and size. At scale 10, the long run's logs take 6.5 GB of temporary files.

    Args:
        scales: Multiples of the games in each run: 10,000 in the study's 170 runs, and 1,000,000 in the long run.
        commands: compare, report or both.
    """
    measure.print_machine()
    print("| Command | Runs | Games and log points in each | CPU seconds | Peak MB |\n|---|---|---|---|---|")
    for command in commands:
        for scale in scales:
            runs = STUDY_RUNS if command == "compare" else 1
            games = round(scale * (STUDY_GAMES if command == "compare" else LONG_RUN_GAMES))
            with tempfile.TemporaryDirectory() as name:
                folder = write_runs(Path(name), runs, games)
                target = folder if command == "compare" else folder / "0"
                spent = cost([command, str(target)], Path(name))
            print(f"| `{command}` | {runs} | {games:,} | {spent.cpu_seconds:.1f} | {spent.peak_mb:,.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
