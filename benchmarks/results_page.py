"""Redraw the tables and the figure of docs/results.md from results/. The text outside its two marks stays as it is."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from atarilab.analysis import matching, plots
from atarilab.analysis.reference_curves import Spread
from atarilab.config import flags, settings
from atarilab.errors import UsageError, exit_status
from atarilab.logs.progress import format_count
from atarilab.storage import files
from benchmarks import kept_runs, measure
from benchmarks.kept_runs import Experiment

BEGIN = "<!-- Drawn by `python -m benchmarks.results_page`. Write outside these marks. -->"
END = "<!-- End of what is drawn. -->"
FIGURE = "images/results.png"


@dataclasses.dataclass(frozen=True)
class Options(settings.Settings):
    """What to read, and what to redraw."""

    results: str = str(measure.ROOT / "results")
    """The folder that keep_run wrote to."""
    page: str = str(measure.ROOT / "docs" / "results.md")
    """The page. Its figure goes into images/ beside it."""


def _text(words: object) -> str:
    """Markdown must not take a name for markup."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(str(words).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def _beside(experiment: Experiment) -> list[object]:
    """The reference's name, its scores, and where our mean stands."""
    reference = experiment.reference
    published = experiment.published
    evaluation = experiment.final("evaluation")
    if reference:
        step = int(min(experiment.steps, reference.steps[-1]))
        is_at_end = step == experiment.steps
        ours = experiment.final("score") if is_at_end else experiment.score_at(step)
        assert ours is not None
        word = matching.position(ours.mean, reference.at(step))
        where = "" if is_at_end else f", at {format_count(step)} steps"
        return [reference.name, f"{reference.at(step)}{where}", f"{word} them{where}"]
    if published and evaluation:
        word = matching.position(evaluation.mean, published.spread)
        return [published.name, published.spread, f"{word} them, in evaluation"]
    return ["", "", ""]


def _scores(experiments: Sequence[Experiment]) -> str:
    header = ("Game", "Run", "Steps", "Seeds", "Training score", "Evaluation", "Reference", "Its score", "Our mean is")
    rows = []
    for one in experiments:
        ours = [one.game, one.title, format_count(one.steps), len(one.runs), one.final("score")]
        rows.append([*ours, one.final("evaluation") or "", *_beside(one)])
    return _table(header, rows)


def _exploration(experiments: Sequence[Experiment]) -> str:
    def counts(spread: Spread | None) -> str:
        return str(spread).replace(".0", "")

    header = ("Game", "Run", "Distinct positions visited", "Games that scored", "Games")
    rows = [
        [one.game, one.title, *(counts(one.final(name)) for name in ("positions", "scoring_games", "games"))]
        for one in experiments
        if one.final("positions")
    ]
    return _table(header, rows) if rows else ""


def _credits(experiments: Sequence[Experiment]) -> str:
    lines = []
    for one in experiments:
        if one.reference:
            lines.append(f"{one.reference.name}: {one.reference.credit}. Its settings: {one.reference.details}.")
        elif one.published:
            lines.append(f"{one.published.name}: {one.published.credit}.")
    return "\n".join(f"- {_text(line)}" for line in dict.fromkeys(lines))


def _commands(experiments: Sequence[Experiment]) -> str:
    rows = [
        [run.path.name, run.about["command"], re.sub(r"^([0-9a-f]{7})[0-9a-f]+", r"\1", run.about["commit"])]
        for one in experiments
        for run in one.runs
    ]
    table = _table(("File in results/", "Command", "Commit"), rows)
    return f"<details><summary>The command and commit of each run</summary>\n\n{table}\n\n</details>"


def drawn_text(experiments: Sequence[Experiment]) -> str:
    """What goes between the marks."""
    if not experiments:
        return "`results/` holds no run."
    parts = [
        _scores(experiments),
        f"![Score against steps, with a panel for each game]({FIGURE})",
        _exploration(experiments),
        _credits(experiments),
        _commands(experiments),
    ]
    return "\n\n".join(filter(None, parts))


def _draw_experiment(axes: Any, experiment: Experiment, colour: str) -> None:
    curves = [run.logged("score") for run in experiment.runs]
    for steps, scores in curves:
        axes.plot(steps, scores, color=colour, linewidth=0.6, alpha=0.6)
    grid = max((steps for steps, _ in curves), key=lambda steps: steps[0])
    means = [experiment.score_at(step).mean for step in grid]
    axes.plot(grid, means, color=colour, linewidth=2, label=experiment.title)
    for run in experiment.runs:
        steps, scores = run.logged("evaluation")
        axes.plot(steps, scores, "o", color=colour, markersize=4, zorder=3)
    if experiment.published:
        mean, low, high = experiment.published.spread
        reach = np.array([[mean - low], [high - mean]])
        axes.errorbar(experiment.steps, mean, reach, fmt="s", color="0.5", capsize=4, label=experiment.published.name)


def draw(experiments: Sequence[Experiment]) -> Figure:
    """A panel for each game: thin lines are seeds, thick ones their mean, dots evaluations, and grey the reference."""
    games = list(dict.fromkeys(one.game for one in experiments))
    columns = min(len(games), 2)
    rows = math.ceil(len(games) / columns)
    figure = Figure(figsize=(5.5 * columns, 3.8 * rows), layout="constrained")
    for place, game in enumerate(games, 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set(title=game, ylabel="score")
        plots.count_axis(axes, "steps")
        of_game = [one for one in experiments if one.game == game]
        for index, one in enumerate(of_game):
            _draw_experiment(axes, one, colour=f"C{index}")
        references = dict.fromkeys(one.reference for one in of_game if one.reference)
        for index, reference in enumerate(references):
            plots.reference_band(axes, reference, until_step=max(one.steps for one in of_game), index=index)
        axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    return figure


def redraw(results: Path, page: Path) -> None:
    """Replaces what lies between the page's marks, and its figure."""
    if not results.is_dir():
        raise UsageError(f"there is no folder {results}. Name the one that keep_run wrote to.")
    old = page.read_text(encoding="utf-8") if page.is_file() else ""
    before, _, rest = old.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end or old.count(BEGIN) > 1:
        raise UsageError(f"{page} must hold each of these marks once, around what is drawn:\n{BEGIN} {END}")
    experiments = kept_runs.experiments(results)
    text = f"{before}{BEGIN}\n\n{drawn_text(experiments)}\n\n{END}{after}"
    if experiments:
        (page.parent / FIGURE).parent.mkdir(exist_ok=True)
        with plots.styled(), files.replacing(page.parent / FIGURE) as file:
            draw(experiments).savefig(file, format="png", dpi=100)
    with files.replacing(page) as file:
        file.write(text.encode())


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status():
        options = flags.parse(Options(), argv, __doc__)
        redraw(files.expand(options.results), files.expand(options.page))
        print(f"Redrew {options.page}")


if __name__ == "__main__":
    main()
