"""Compare many runs, grouped by their settings: a figure (PNG, PDF, CSV) and a table (CSV, Markdown, LaTeX)."""

import csv
import dataclasses
import math
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import rich.console
import rich.table
import rich.text
import tyro
from matplotlib.figure import Figure

from atarilab import launcher
from atarilab.analysis import comparison_figure, curves, labels, matching, plots, records, references, tables
from atarilab.analysis.comparison_figure import Look, Matches
from atarilab.analysis.curves import ALL_GAMES, SCORE, Line
from atarilab.config import flags
from atarilab.config.settings import PositiveCount, Range, Settings
from atarilab.errors import UsageError, exit_status, suggest
from atarilab.logs import reading, sheets
from atarilab.runs import folder, sources
from atarilab.storage import files

_FORMATS = (".png", ".pdf", ".csv")
_ENDINGS = (*_FORMATS, "-table.csv", "-table.md", "-table.tex")
_SAME_LENGTH = 0.95  # lines whose ends are this near count as ending together


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    """What to compare, and how."""

    runs: tyro.conf.Positional[tuple[str, ...]] = (str(folder.RUNS),)
    """Run folders, or folders that hold them."""
    x: Literal["steps", "frames", "hours"] = "steps"
    """The horizontal axis. Hours are training time."""
    scores: Literal["training", "evaluation", "final"] = "training"
    """Training games, the evaluations made during training, or the final scores that evaluate.py has kept."""
    window: PositiveCount = 100
    """Training games in each run's running mean."""
    out: str = "comparison"
    """The files to write, without their endings."""
    reference: str = "auto"
    """Curves to draw behind the runs: auto (the shipped ones that match), none, a shipped source, or a CSV file."""
    metric: str = SCORE
    """What to compare: the score, or any name in metrics.jsonl, such as rooms/total."""
    smooth: PositiveCount = 1
    """Log points in the running mean of a --metric."""
    label: Annotated[tuple[tuple[str, str], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="GROUP NAME")] = ()
    """Rename a group: --label bonus=none PPO. GROUP is its label or a word of that, a setting=value, or a folder."""
    order: tuple[str, ...] = ()
    """Groups to put first, by their new names or as in --label. By default, the order is that of the --label flags."""
    width: Annotated[float, Range(1.5, 50)] = comparison_figure.TEXT_WIDTH
    """Of the figure, in inches."""
    height: Annotated[float, Range(0, 100)] = 0.0
    """Of the figure, in inches. 0 chooses by the number of games, up to 8."""
    y_label: str = ""
    """The vertical axis's name. By default, the metric's."""
    log_y: bool = False
    """Make the vertical axis logarithmic, in panels whose values are positive and span a factor of ten."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric != SCORE and self.scores != "training":
            raise UsageError(f"--scores {self.scores} is for the score, and --metric is {self.metric}. Drop either.")
        if self.metric == SCORE and self.smooth > 1:
            raise UsageError("--smooth is for a --metric. Training scores are smoothed by --window.")
        if 0 < self.height < 1:
            raise UsageError(f"--height {self.height:g} leaves no room for a panel. Give it 1 inch or more.")

    @property
    def measure(self) -> str:
        """What the table holds for each run, in words."""
        if self.metric != SCORE:
            return self.metric if self.smooth == 1 else f"{self.metric} over the last {self.smooth} log points"
        return {
            "training": f"Score of the last {self.window} training games",
            "evaluation": "Score in the last evaluation",
            "final": "Score of the trained agent",
        }[self.scores]


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def find_references(found: Sequence[Line], options: Options) -> Matches:
    """For each group on each game."""
    available = matching.candidates(options.reference)
    if options.metric != SCORE or options.scores == "final":
        if options.reference not in ("auto", "none"):
            _warn("--reference has curves of training scores, so it is not drawn here.")
        return {}
    matches = {}
    for line in found:
        if not line.seeds:
            continue
        match = matching.match([seed.run for seed in line.seeds], available)
        if match.references and options.scores != "training":
            match = matching.Match(reason="the references are training scores, and these are evaluations")
        elif match.references and options.x == "hours":
            match = matching.Match(reason="the references have steps, and no hours")
        matches[line.panel, line.label] = match
    return matches


def _match_of(line: Line, matches: Matches) -> matching.Match:
    return matches.get((line.panel, line.label), matching.Match())


def _curve(run: records.Record, options: Options) -> curves.Curve | None:
    if options.metric != SCORE:
        return curves.metric_curve(run, axis=options.x, name=options.metric, window=options.smooth)
    if options.scores == "final":
        return curves.final_point(run, axis=options.x)
    return curves.curve(run, axis=options.x, evaluation=options.scores == "evaluation", window=options.window)


def _why_no_curve(run: records.Record, options: Options) -> str:
    """The cause and the fix, to follow the run's name."""
    if options.metric != SCORE:
        hint = suggest(options.metric, [SCORE, *run.metric_names]) or f" See the names in its {reading.METRICS}."
        return f"has not logged {options.metric}.{hint}"
    if options.scores == "training":
        return "has no training score yet. Wait until a game has ended."
    place = next((name for name in options.runs if run.path.is_relative_to(files.expand(name))), str(run.path))
    evaluate = f"{launcher.spell('evaluate')} {shlex.quote(place)} --save"
    if options.scores == "final":
        return f"has no final score. Run: {evaluate}"
    period = run.config.get("eval_steps", 0)
    if not period and not run.follows_route:
        return f"was trained without evaluations. Train with --eval-steps N, or use --scores final after: {evaluate}"
    if run.step >= run.config["total_steps"]:
        return f"has finished, and has no {reading.EVALUATIONS}. Restore it, or use --scores final after: {evaluate}"
    first = min(period * (run.step // period + 1), run.config["total_steps"]) if period else run.config["total_steps"]
    return f"has no evaluation yet. Train it to step {first:,}, or use --scores training."


def lines(runs: Sequence[records.Record], options: Options) -> Iterator[Line]:
    """Each group on each game and, where all groups share two or more of the 57 games, across those."""
    groups: dict[str, dict[str, list[curves.Curve]]] = {}
    left_out = []
    for label, members in labels.arrange(curves.group(runs), options.label, options.order).items():
        changed = sources.changed_between(run.path for run in members)
        if changed:
            _warn(f"the runs of {label} were trained by several versions of {' and '.join(changed)}: see their code/.")
        for run in members:
            curve = _curve(run, options)
            if curve:
                groups.setdefault(label, {}).setdefault(run.env, []).append(curve)
            else:
                left_out.append(f"{run.path} {_why_no_curve(run, options)}")
    if left_out and not groups:
        raise UsageError(f"there is nothing to compare: {left_out[0]}")
    for cause in left_out:
        _warn(f"a run is left out: {cause}")
    for label, games in groups.items():
        for game, seeds in games.items():
            if len({seed.run.config["seed"] for seed in seeds}) < len(seeds):
                _warn(f"{label} has several runs of one seed on {game}, so its interval is too narrow.")
            yield Line(game, label, curves.over_seeds(seeds), seeds)
    if options.metric != SCORE:
        return
    played = {game for games in groups.values() for game in games if references.random_and_human(game)}
    shared = sorted(game for game in played if all(game in games for games in groups.values()))
    if len(played) > max(len(shared), 1):
        _warn(f"not every group has {', '.join(sorted(played - set(shared)))}: left out of the mean across games.")
    if len(shared) < 2:
        return
    for label, games in groups.items():
        if len({len(games[game]) for game in shared}) > 1:
            _warn(f"{label} has more seeds on some games, which therefore weigh more in the mean across games.")
        yield Line(ALL_GAMES, label, curves.over_games({game: games[game] for game in shared}), [])


def draw(found: Sequence[Line], axis: str, matches: Matches | None = None, look: Look | None = None) -> Figure:
    """A panel for each game: thin lines are seeds, thick ones their mean, and bands its 95% interval."""
    return comparison_figure.draw(found, axis, matches or {}, look or Look())


def write_csv(found: Sequence[Line], axis: str, path: Path, metric: str = SCORE) -> None:
    """The thick lines and their bands."""
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(["group", "game", "runs", axis, sheets.as_text(metric), "low", "high"])
        for line in found:
            band = line.band
            if band is None:
                continue
            for numbers in zip(band.x, band.y.estimate, band.y.low, band.y.high, strict=True):
                cells = ["" if math.isnan(number) else f"{number:.10g}" for number in numbers]
                writer.writerow([sheets.as_text(line.label), sheets.as_text(line.panel), band.runs, *cells])


def print_ends(found: Sequence[Line], axis: str, metric: str = SCORE) -> None:
    """Each line's last point."""
    table = rich.table.Table(box=None)
    for heading in ("game", "group", "runs", axis, metric, "95% interval"):
        table.add_column(rich.text.Text(heading))
    for line in sorted(found, key=lambda line: (line.panel == ALL_GAMES, line.panel)):
        band = line.band
        if band is None:
            _warn(f"the runs of {line.label} on {line.panel} have no stretch of {axis} in common, and so no mean.")
            continue
        end = f"{band.x[-1]:,.2f}" if axis == "hours" else f"{band.x[-1]:,.0f}"
        spec = ",.3f" if metric == SCORE else tables.number_format([band.y.estimate[-1]])
        score = f"{band.y.estimate[-1]:{spec}}"
        interval = "" if math.isnan(band.y.low[-1]) else f"{band.y.low[-1]:{spec}} to {band.y.high[-1]:{spec}}"
        cells = (line.panel, line.label, str(band.runs), end, score, interval)
        table.add_row(*map(rich.text.Text, cells))
    rich.console.Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_standings(found: Sequence[Line], axis: str, matches: Matches) -> None:
    """Where each group's mean stands beside its reference curves, or why it has none."""
    for line in found:
        match = _match_of(line, matches)
        if match.reason:
            print(f"{line.label} on {line.panel} has no reference curve: {match.reason}.")
        if line.band is None:
            continue
        for reference in match.references:
            steps = line.band.x / line.x_per_step(axis)
            standing = matching.standing(reference, steps, line.band.y.estimate)
            if standing:
                print(f"{line.label} on {line.panel} is {standing.word} {reference.name}. {standing}")


def _read_runs(names: Sequence[str]) -> list[records.Record]:
    """A run that cannot be read is left out with a warning, unless none can."""
    runs = []
    errors = []
    for path in records.find_folders(names):
        try:
            run = records.Record(path)
            if reading.EPISODES in run.missing_logs:
                raise UsageError(f"{path} has no {reading.EPISODES}. Restore it from a copy.")
            runs.append(run)
        except (UsageError, OSError) as error:
            errors.append(error)
    if errors and not runs:
        raise errors[0]
    for cause in errors:
        _warn(f"a run is left out: {cause}")
    for run in runs:
        if run.missing_games:
            _warn(f"{run.path / reading.EPISODES} lacks {run.missing_games:,} of the run's games.")
        if run.surplus_games:
            _warn(f"{run.path / reading.EPISODES} has {run.surplus_games:,} more games than the run played.")
    return runs


def _warn_of_protocols(runs: Sequence[records.Record], scores: str) -> None:
    protocols = {}
    for run in reversed(runs):
        if run.is_atari and scores != "final":
            protocols[run.protocol] = run.path
        elif run.is_atari and run.final_score:
            protocols[records.atari_protocol(run.config | run.final_score["protocol"])] = run.path
    if len(protocols) > 1:
        examples = "".join(f"\n  {path}: {protocol}" for protocol, path in protocols.items())
        _warn(f"the protocols differ, so these scores cannot be compared:{examples}")


def _warn_of_final_scores(runs: Sequence[records.Record]) -> None:
    results = {run: run.final_score for run in runs if run.final_score}
    if len({result["options"].get("best") for result in results.values()}) > 1:
        _warn("some runs were scored with --best and some without. Score them all alike.")
    for run, result in results.items():
        scored_at = result.get("trained_steps", run.step)
        if scored_at < run.last_point["step"]:
            _warn(f"{run.path} was scored at step {scored_at:,}, and has trained on since. Score it again.")


def _warn_of_unequal_lengths(found: Sequence[Line], options: Options) -> None:
    if options.x == "hours":
        return
    uneven = []
    for panel in curves.panels(found):
        in_panel = [line for line in found if line.panel == panel and line.seeds]
        if options.scores == "final":
            ends: list[float] = [seed.run.step for line in in_panel for seed in line.seeds]
        else:
            ends = [line.band.x[-1] for line in in_panel if line.band]
        if ends and min(ends) < _SAME_LENGTH * max(ends):
            uneven.append(panel)
    if uneven:
        _warn(f"on {', '.join(uneven)}, the table compares runs that have trained for different numbers of steps.")


def _outputs(options: Options) -> list[Path]:
    """A file for each of `_ENDINGS`."""
    stem = files.expand(options.out)
    if stem.suffix.lower() in _FORMATS:
        stem = stem.with_suffix("")
    paths = [Path(f"{stem}{ending}") for ending in _ENDINGS]
    for path in paths:
        if path.resolve() == files.expand(options.reference).resolve():
            raise UsageError(f"--out {options.out} would overwrite the reference curves. Choose another name.")
        if folder.holds_run(path.parent) and path.name in (reading.EPISODES, reading.EVALUATIONS):
            raise UsageError(f"--out {options.out} would overwrite a run's log. Choose another name.")
    return paths


def compare(options: Options) -> list[Line]:
    """Writes the figure and the table, and returns what they show."""
    png, pdf, curves_csv, seeds_csv, markdown, latex = _outputs(options)
    runs = _read_runs(options.runs)
    found = list(lines(runs, options))
    if not found:
        raise UsageError("there is no run among those files. Name run folders, or folders that hold them.")
    matches = find_references(found, options)
    _warn_of_protocols(runs, options.scores)
    _warn_of_unequal_lengths(found, options)
    if options.scores == "final":
        _warn_of_final_scores(runs)
    look = Look(
        y_label=options.y_label or options.metric,
        width=options.width,
        height=options.height,
        log_y=options.log_y,
        as_dots=options.scores == "final",
    )
    table = tables.build(found, options.measure)
    with files.writing_for_user(png), plots.styled():
        figure = draw(found, options.x, matches, look)
        figure.savefig(png, dpi=200)
        figure.savefig(pdf)
        write_csv(found, options.x, curves_csv, options.metric)
        tables.write_seeds(found, options.x, options.metric, seeds_csv)
        markdown.write_text(tables.markdown(table), encoding="utf-8", errors="replace")
        latex.write_text(tables.latex(table), encoding="utf-8", errors="replace")
    print_ends(found, options.x, options.metric)
    print_standings(found, options.x, matches)
    print(f"Wrote {png}, {pdf} and {curves_csv}")
    print(f"Wrote {seeds_csv}, {markdown} and {latex}")
    return found


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status():
        compare(flags.parse(Options(), argv, __doc__))
