"""Draw the learning curves of many runs, grouped by their settings, and write them as PNG, PDF and CSV."""

import csv
import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import rich.console
import rich.table
import rich.text
import tyro
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from atarilab.analysis import curves, matching, plots, records, references
from atarilab.config import flags
from atarilab.config.settings import PositiveCount, Settings
from atarilab.errors import UsageError, exit_status
from atarilab.logs import reading, sheets
from atarilab.runs import folder, sources
from atarilab.storage import files

ALL_GAMES = "all games"
_FORMATS = (".png", ".pdf", ".csv")
_DASHES = ("-", "--", ":")


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    """What to compare, and how."""

    runs: tyro.conf.Positional[tuple[str, ...]] = (str(folder.RUNS),)
    """Run folders, or folders that hold them."""
    x: Literal["steps", "frames", "hours"] = "steps"
    """The horizontal axis. Hours are training time."""
    scores: Literal["training", "evaluation"] = "training"
    """Training games, or the periodic evaluations of the other trainers."""
    window: PositiveCount = 100
    """Training games in each run's running mean."""
    out: str = "comparison"
    """The files to write, without their endings."""
    reference: str = "auto"
    """Curves to draw behind the runs: auto (the shipped ones that match), none, a shipped source, or a CSV file."""


class Line(NamedTuple):
    """One group in one panel."""

    panel: str
    label: str
    band: curves.Band | None
    seeds: list[curves.Curve]


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


Matches = Mapping[tuple[str, str], matching.Match]
"""The reference curves behind each line, by its panel and label."""


def find_references(found: Sequence[Line], options: Options) -> Matches:
    """For each group on each game."""
    available = matching.candidates(options.reference)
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


def lines(runs: Sequence[records.Record], options: Options) -> Iterator[Line]:
    """Each group on each game and, where all groups share two or more of the 57 games, across those."""
    groups: dict[str, dict[str, list[curves.Curve]]] = {}
    for label, members in curves.group(runs).items():
        changed = sources.changed_between(run.path for run in members)
        if changed:
            _warn(f"the runs of {label} were trained by several versions of {' and '.join(changed)}: see their code/.")
        for run in members:
            curve = curves.curve(run, axis=options.x, evaluation=options.scores == "evaluation", window=options.window)
            if curve:
                groups.setdefault(label, {}).setdefault(run.env, []).append(curve)
            else:
                _warn(f"{run.path} has no {options.scores} score yet, and is left out.")
    for label, games in groups.items():
        for game, seeds in games.items():
            if len({seed.run.config["seed"] for seed in seeds}) < len(seeds):
                _warn(f"{label} has several runs of one seed on {game}, so its interval is too narrow.")
            yield Line(game, label, curves.over_seeds(seeds), seeds)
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


def _x_per_step(line: Line, axis: str) -> int:
    return line.seeds[0].run.frames_per_step if axis == "frames" else 1


def _draw_line(axes: Any, line: Line, colour: str, dashes: str) -> None:
    for seed in line.seeds:
        x, y = plots.thinned(seed.x, seed.y)
        axes.plot(x, y, color=colour, linewidth=0.6, alpha=0.5, drawstyle="steps-post")
    band = line.band
    if band:
        marker = "o" if len(band.x) == 1 else None
        axes.plot(band.x, band.y.estimate, color=colour, linestyle=dashes, linewidth=2, marker=marker)
        axes.fill_between(band.x, band.y.low, band.y.high, color=colour, alpha=0.18, linewidth=0)


def _draw_references(axes: Any, in_panel: Sequence[Line], axis: str, matches: Matches) -> None:
    """Each once, however many groups it stands behind."""
    scales = {
        reference: _x_per_step(line, axis) for line in in_panel for reference in _match_of(line, matches).references
    }
    if not scales:
        return
    end = max(seed.x[-1] for line in in_panel for seed in line.seeds)
    means = [
        plots.reference_band(axes, reference, until_step=end / x_per_step, index=index, x_per_step=x_per_step)
        for index, (reference, x_per_step) in enumerate(scales.items())
    ]
    axes.legend(handles=means, fontsize=8)


def draw(found: Sequence[Line], axis: str, matches: Matches | None = None) -> Figure:
    """A panel for each game: thin lines are seeds, thick ones their mean, and bands its 95% interval."""
    panels = sorted({line.panel for line in found}, key=lambda panel: (panel == ALL_GAMES, panel))
    labels = list(dict.fromkeys(line.label for line in found))
    colours = {label: f"C{index % 10}" for index, label in enumerate(labels)}
    dashes: dict[str, Any] = {label: _DASHES[index // 10 % len(_DASHES)] for index, label in enumerate(labels)}
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(6.5, 4 * columns), 3.2 * rows + 0.25 * len(labels)), layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set(title=panel, ylabel="human-normalised score (IQM)" if panel == ALL_GAMES else "score")
        plots.count_axis(axes, axis)
        in_panel = [line for line in found if line.panel == panel]
        for line in in_panel:
            _draw_line(axes, line, colour=colours[line.label], dashes=dashes[line.label])
        _draw_references(axes, in_panel, axis, matches or {})
    handles = [Line2D([], [], color=colours[label], linestyle=dashes[label], linewidth=2) for label in labels]
    figure.legend(handles, labels, loc="outside lower center")
    return figure


def write_csv(found: Sequence[Line], axis: str, path: Path) -> None:
    """The thick lines and their bands."""
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(["group", "game", "runs", axis, "score", "low", "high"])
        for line in found:
            band = line.band
            if band is None:
                continue
            for numbers in zip(band.x, band.y.estimate, band.y.low, band.y.high, strict=True):
                cells = ["" if math.isnan(number) else f"{number:.10g}" for number in numbers]
                writer.writerow([sheets.as_text(line.label), sheets.as_text(line.panel), band.runs, *cells])


def print_ends(found: Sequence[Line], axis: str) -> None:
    """Each line's last point."""
    table = rich.table.Table("game", "group", "runs", axis, "score", "95% interval", box=None)
    for line in sorted(found, key=lambda line: (line.panel == ALL_GAMES, line.panel)):
        band = line.band
        if band is None:
            _warn(f"the runs of {line.label} on {line.panel} have no stretch of {axis} in common, and so no mean.")
            continue
        end = f"{band.x[-1]:,.2f}" if axis == "hours" else f"{band.x[-1]:,.0f}"
        score = f"{band.y.estimate[-1]:,.3f}"
        interval = "" if math.isnan(band.y.low[-1]) else f"{band.y.low[-1]:,.3f} to {band.y.high[-1]:,.3f}"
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
            steps = line.band.x / _x_per_step(line, axis)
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
    return runs


def compare(options: Options) -> list[Line]:
    """Writes the three files, and returns what they show."""
    runs = _read_runs(options.runs)
    protocols = {run.protocol: run.path for run in reversed(runs) if run.is_atari}
    if len(protocols) > 1:
        examples = "".join(f"\n  {path}: {protocol}" for protocol, path in protocols.items())
        _warn(f"the protocols differ, so these scores cannot be compared:{examples}")
    found = list(lines(runs, options))
    if not found:
        raise UsageError(f"no run here has a {options.scores} score yet. Wait, or change --scores.")
    matches = find_references(found, options)
    stem = files.expand(options.out)
    if stem.suffix.lower() in _FORMATS:
        stem = stem.with_suffix("")
    png = Path(f"{stem}.png")
    pdf = Path(f"{stem}.pdf")
    table = Path(f"{stem}.csv")
    if table.resolve() == files.expand(options.reference).resolve():
        raise UsageError(f"--out {options.out} would overwrite the reference curves. Choose another name.")
    if folder.holds_run(table.parent) and table.name in (reading.EPISODES, reading.EVALUATIONS):
        raise UsageError(f"--out {options.out} would overwrite a run's log. Choose another name.")
    with files.writing_for_user(png), plots.styled():
        figure = draw(found, options.x, matches)
        figure.savefig(png, dpi=150)
        figure.savefig(pdf)
        write_csv(found, options.x, table)
    print_ends(found, options.x)
    print_standings(found, options.x, matches)
    print(f"Wrote {png}, {pdf} and {table}")
    return found


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status():
        compare(flags.parse(Options(), argv, __doc__))
