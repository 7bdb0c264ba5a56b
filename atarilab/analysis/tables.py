"""The final table of a comparison: games by methods in Markdown and LaTeX, and every seed in CSV."""

import csv
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from atarilab.analysis import curves, references
from atarilab.analysis.curves import ALL_GAMES, Band, Line
from atarilab.logs import sheets
from atarilab.runs.config import privileges

_IQM = "IQM, human-normalised"
_LATEX = str.maketrans(
    {
        **{sign: "\\" + sign for sign in "#$%&_{}"},
        **{sign: "{" + sign + "}" for sign in "[]*"},  # after a row's \\, these would be read as its options
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
    }
)


class Cell(NamedTuple):
    """One method on one game. The bounds are empty for a single run."""

    estimate: str
    low: str
    high: str
    runs: int


class Table(NamedTuple):
    """Games by methods."""

    methods: list[str]
    rows: dict[str, list[Cell | None]]
    caption: str
    counts_runs: bool
    """Whether each cell says how many runs it has, as they differ."""


def number_format(values: Sequence[float]) -> str:
    """One format for numbers that are read side by side, which gives the largest three digits or more."""
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0.0)
    if largest == 0:
        return ".0f"
    decimals = max(0, 2 - math.floor(math.log10(largest)))
    return f"z,.{decimals}f" if decimals <= 6 else ".2e"


def _cell(band: Band, spec: str) -> Cell:
    estimate, low, high = ("" if math.isnan(values[-1]) else format(values[-1], spec) for values in band.y)
    return Cell(estimate=estimate, low=low, high=high, runs=band.runs)


def _remarks(found: Sequence[Line]) -> list[str]:
    """What sets a method's numbers apart, whatever the user has named it."""
    runs = {line.label: line.seeds[0].run for line in found if line.seeds}
    remarks = []
    for label, run in runs.items():
        used = privileges(run.config)
        if used and used not in label:
            remarks.append(f"The training of {label} {used}.")
        if run.follows_route:
            remarks.append(f"The scores of {label} are those of its evaluations.")
    return remarks


def build(found: Sequence[Line], measure: str) -> Table:
    """The last point of each line. `measure` says what a run's number is."""
    methods = list(dict.fromkeys(line.label for line in found))
    rows = {}
    for panel in curves.panels(found):
        bands = {line.label: line.band for line in found if line.panel == panel and line.band}
        spec = number_format([band.y.estimate[-1] for band in bands.values()])
        cells = [_cell(bands[method], spec) if method in bands else None for method in methods]
        rows[_IQM if panel == ALL_GAMES else panel] = cells
    counts = {line.band.runs for line in found if line.band and line.panel != ALL_GAMES}
    runs = min(counts) if len(counts) == 1 else "n"
    summary = ", in one run." if runs == 1 else f": the mean of {runs} runs, with its 95% bootstrap interval."
    caption = " ".join([measure + summary, *_remarks(found)])
    return Table(methods, rows, caption=caption, counts_runs=len(counts) > 1)


def markdown_text(text: str) -> str:
    """`text`, so that Markdown shows it as it is."""
    return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    """`text`, so that LaTeX sets it as it is."""
    return re.sub(r"-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX))


def _details(cell: Cell, counts_runs: bool, number: Callable[[str], str]) -> str:
    parts = [f"{number(cell.low)} to {number(cell.high)}"] if cell.low else []
    if counts_runs:
        parts.append(f"n={cell.runs}")
    return f"({'; '.join(parts)})" if parts else ""


def markdown(table: Table) -> str:
    """The table, and its caption below it."""
    rows = [["Game", *map(markdown_text, table.methods)], ["---", *["---:"] * len(table.methods)]]
    for game, cells in table.rows.items():
        texts = [f"{cell.estimate} {_details(cell, table.counts_runs, str)}".strip() if cell else "" for cell in cells]
        rows.append([markdown_text(game), *texts])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{markdown_text(table.caption)}\n"


def _latex_number(text: str) -> str:
    mantissa, _, exponent = text.replace(",", "{,}").partition("e")
    return rf"${mantissa} \cdot 10^{{{int(exponent)}}}$" if exponent else f"${mantissa}$"


def _latex_cell(cell: Cell | None, counts_runs: bool) -> str:
    if cell is None:
        return "--"
    details = _details(cell, counts_runs, _latex_number)
    estimate = _latex_number(cell.estimate)
    return rf"{estimate} {{\scriptsize {details}}}" if details else estimate


def latex(table: Table) -> str:
    """A booktabs `tabular`, for \\input. The caption is a comment above it."""
    lines = [
        f"% {latex_text(table.caption)}",
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{l{'r' * len(table.methods)}}}",
        r"\toprule",
        " & ".join(["Game", *map(latex_text, table.methods)]) + r" \\",
        r"\midrule",
    ]
    for game, cells in table.rows.items():
        if game == _IQM:
            lines.append(r"\midrule")
        lines.append(" & ".join([latex_text(game), *(_latex_cell(cell, table.counts_runs) for cell in cells)]) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def write_seeds(found: Sequence[Line], axis: str, metric: str, path: Path) -> None:
    """The number of each run that the table is made from."""
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(["group", "game", "seed", axis, sheets.as_text(metric), "human_normalised", "run"])
        for line in found:
            for curve in line.seeds:
                x = min(curve.x[-1], line.band.x[-1]) if line.band else curve.x[-1]
                value = curve.at(x)
                normalised = references.human_normalised(line.panel, value) if metric == curves.SCORE else None
                numbers = ["" if number is None else f"{number:.10g}" for number in (x, value, normalised)]
                names = [sheets.as_text(line.label), sheets.as_text(line.panel)]
                writer.writerow([*names, curve.run.config["seed"], *numbers, sheets.as_text(str(curve.run.path))])
