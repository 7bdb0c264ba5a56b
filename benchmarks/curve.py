"""Draws the learning curves that the docs show, from the games in each run's episodes.csv."""

import csv
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from atarilab.runs import config, metrics


def main(runs: list[Path], /, out: Path, goal: float | None = None) -> None:
    """One chart for each run: every training game, and the mean of the last 100.

    Args:
        runs: Run folders.
        out: The image to write.
        goal: Also print the step at which each run's mean first reached this.
    """
    figure = Figure(figsize=(7 if len(runs) == 1 else 3.6 * len(runs), 3.2), layout="constrained")
    for run, axes in zip(runs, figure.subplots(1, len(runs), squeeze=False)[0], strict=True):
        with (run / "episodes.csv").open() as file:
            steps, scores = np.array([(float(row["step"]), float(row["score"])) for row in csv.DictReader(file)]).T
        means = np.array([scores[max(0, end - metrics.SCORE_WINDOW) : end].mean() for end in range(1, len(scores) + 1)])
        settings = config.read_toml(run / "config.toml")
        axes.plot(steps, scores, ".", markersize=3, alpha=0.35, label="one training game")
        axes.plot(steps, means, color="C0", label=f"mean of the last {metrics.SCORE_WINDOW}")
        axes.set(title=f"{settings['env']}, seed {settings['seed']}", xlabel="steps", ylabel="score")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        print(f"{run}: mean {means[-1]:,.1f} at step {steps[-1]:,.0f}")
        if goal is not None and (means >= goal).any():
            print(f"{run}: first reached {goal:g} at step {steps[np.argmax(means >= goal)]:,.0f}")
    figure.axes[0].legend(frameon=False)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
