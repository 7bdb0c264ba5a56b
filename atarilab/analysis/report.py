"""Write one self-contained page that says whether a run is stuck, and why. The run may still be training."""

import base64
import dataclasses
import html
from collections.abc import Iterable, Sequence
from pathlib import Path

import tyro

from atarilab.analysis import findings, matching, plots, references, report_charts
from atarilab.analysis.records import Record
from atarilab.config import flags
from atarilab.config.settings import Count, Settings
from atarilab.errors import UsageError, exit_status
from atarilab.logs import progress, pyramid
from atarilab.logs.route_map import RouteMap
from atarilab.logs.visits import VisitMap
from atarilab.runs import folder
from atarilab.runs.config import privileges
from atarilab.storage import files

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2129; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; margin-bottom: 0; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin-top: 1.6em }
img { max-width: 100% } .dim { color: #646b78; margin-top: .2em } .verdict { font-size: 1.25em; font-weight: 600 }
.finding { border-left: 4px solid #3d7bd9; background: #f2f6fc; padding: .5em 1em; margin: .6em 0 }
.fault { border-color: #d9533d; background: #fdf3f1 } .finding p { margin: .15em 0 }
table { border-collapse: collapse; margin: .5em 0 } summary { cursor: pointer; margin-top: .8em }
td, th { text-align: left; padding: .15em 1.4em .15em 0; border-bottom: 1px solid #e4e6eb }
"""


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    """Which run, and where to write."""

    run: tyro.conf.Positional[str] = ""
    """A run folder. By default, the latest under runs/."""
    out: str = ""
    """The page to write. By default, report.html in the run folder."""
    patience: Count = 0
    """Steps without progress that count as normal. 0 chooses by game and algorithm."""
    reference: str = "auto"
    """Curves to hold the run against: auto (the shipped one that matches), none, a shipped source, or a CSV file."""


def _tag(name: str, text: object, style: str = "") -> str:
    """All text reaches the page through here."""
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{html.escape(str(text))}</{name}>"


def _image(png: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[_tag("th", name) for name in header]]
    lines += [[_tag("td", cell) for cell in row] for row in rows]
    body = "".join(f"<tr>{''.join(line)}</tr>" for line in lines)
    return f"<details>{_tag('summary', title)}<table>{body}</table></details>"


def _summary(run: Record) -> str:
    facts = [f"{run.method} on {run.env}", f"{run.step:,} of {run.config['total_steps']:,} steps"]
    facts += [progress.format_duration(run.seconds), f"games finished: {len(run.games.scores):,}"]
    if len(run.games.scores):
        facts.append(f"mean score {run.games.running_mean(run.window())[-1]:,.1f}, best {run.games.scores.max():,.10g}")
    lines = [" · ".join(facts), f"Protocol: {run.protocol}"]
    used = privileges(run.config)
    if used:
        lines.append(f"Training {used}. The scores are those of whole games, with no such help.")
    return "".join(_tag("p", line, "dim") for line in lines)


def _rooms(visit_map: VisitMap) -> list[str]:
    if not visit_map.first_visits:
        return []
    parts = [_tag("h2", "Where it goes")]
    picture = pyramid.draw(visit_map)
    if picture:
        key = "Finished games only. Visits run from blue (few) to yellow (many). Red crosses are lost lives."
        parts += [_tag("p", key, "dim"), _image(picture, "the rooms seen, with visits and lost lives")]
    firsts = [(room, f"{step:,}") for room, step in sorted(visit_map.first_visits.items(), key=lambda pair: pair[1])]
    return [*parts, _table("The first visit to each room", ("Room", "Step"), firsts)]


def _route(route_map: RouteMap | None) -> list[str]:
    if route_map is None:
        return []
    about = "Bars are about the last 20 practice attempts in each stage."
    if route_map.games:
        about += f" The line is the {route_map.games:,} games of the last evaluation, with all their lives."
    chart = _image(report_charts.stages(route_map), "failures in each stage of the route")
    parts = [_tag("h2", "The route"), _tag("p", about, "dim"), chart]
    picture = pyramid.draw_route(route_map)
    if picture:
        key = (
            "The route runs from blue, where attempts get through, to red, where half or more fail. Numbers are stages."
        )
        parts += [_tag("p", key, "dim"), _image(picture, "the route on the pyramid")]
    header = (
        "Stage",
        "Room",
        "Points",
        "Died",
        "Stalled",
        "Strayed",
        "Games that ended",
        "Looks like",
        "Told apart by",
    )
    rows = []
    for number, stage in enumerate(route_map.stages):
        rates = [f"{rate:.0%}" for rate in (stage.died, stage.stalled, stage.strayed)]
        room = "" if stage.room is None else stage.room
        twin = "" if stage.twin is None else f"stage {stage.twin}"
        points = f"{stage.points:,}" + (f" of level {stage.level}" if stage.level > 1 else "")
        rows.append([number, room, points, *rates, stage.games_ended, twin, route_map.what_tells_apart(stage)])
    return [*parts, _table("Each stage", header, rows)]


def _about_bands(run: Record, match: matching.Match) -> list[str]:
    if match.reason:
        return [f"No reference curve is drawn: {match.reason}."]
    sentences = []
    for reference in match.references:
        sentence = f"Grey: the lowest to the highest run of {reference.name} ({reference.credit})."
        if reference.details:
            sentence += f" Its settings: {reference.details}."
        if run.step < reference.steps[0]:
            sentence += f" Its first score is at step {progress.format_count(int(reference.steps[0]))}."
        sentences.append(sentence)
    return sentences


def page(
    run: Record,
    visit_map: VisitMap,
    verdict: str,
    found: Sequence[findings.Finding],
    match: matching.Match | None = None,
) -> str:
    """The HTML. By default, `match` is with the shipped references."""
    if match is None:
        match = matching.match([run])
    name = run.path.resolve().name
    parts = [_tag("h1", name), _summary(run), _tag("p", verdict, "verdict")]
    for finding in found:
        text = _tag("b", finding.title) + _tag("p", finding.evidence) + _tag("p", f"→ {finding.advice}")
        style = "finding fault" if finding.is_fault else "finding"
        parts.append(f'<div class="{style}">{text}</div>')
    with plots.styled():
        parts += [_tag("h2", "Score"), _image(report_charts.scores(run, match.references), "score against steps")]
        parts += [_tag("p", sentence, "dim") for sentence in _about_bands(run, match)]
        points = references.published(run.env)
        if points:
            rows = [(p.agent, f"{p.steps:,}", f"{p.score:,.10g}", p.protocol, p.source) for p in points]
            title = "The published scores. Those under another protocol are a rough guide only."
            parts.append(_table(title, ("Agent", "Steps", "Score", "Protocol", "Source"), rows))
        parts += _route(run.route_map)
        parts += _rooms(visit_map)
        charts = report_charts.diagnostics(run)
        if charts:
            parts += [_tag("h2", "Diagnostics"), _image(charts, "the logged metrics against steps")]
        charts = report_charts.other_metrics(run)
        if charts:
            parts += [_tag("h2", "Other metrics"), _image(charts, "the script's and the bonus's own metrics")]
    parts.append(_table("Settings", ("Name", "Value"), run.config.items()))
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width">{_tag("title", name)}'
    return f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head><body>\n' + "\n".join(parts)


def report(options: Options) -> Path:
    """Writes the page, prints the findings, and returns the file."""
    path = files.expand(options.run) if options.run else folder.latest()
    if path is None:
        raise UsageError(f"there is no run under {folder.RUNS}/. Name a run folder.")
    run = Record(path)
    if len(run.missing_logs) > 1:
        raise UsageError(f"{path} has no {' and no '.join(run.missing_logs)}. Restore the logs from a copy.")
    out = files.expand(options.out) if options.out else path / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out {out} must end in .html.")
    visit_map = VisitMap.read(path)
    match = matching.match([run], matching.candidates(options.reference))
    run.load_series([*findings.SERIES, *report_charts.SERIES], also=report_charts.is_other_metric)
    verdict, found = findings.diagnose(run, visit_map, options.patience, match.references)
    with files.writing_for_user(out), files.replacing(out) as file:
        file.write(page(run, visit_map, verdict, found, match).encode(errors="replace"))
    print(verdict)
    for finding in found:
        print(f"- {finding.title}. {finding.evidence} {finding.advice}")
    if match.reason:
        print(_about_bands(run, match)[0])
    print(f"Wrote {out}")
    return out


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status():
        report(flags.parse(Options(), argv, __doc__))
