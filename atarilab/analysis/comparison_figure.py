"""The figure of a comparison: a panel for each game, and one legend below them, at the size of a paper's page."""

import dataclasses
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from atarilab.analysis import curves, matching, plots
from atarilab.analysis.curves import ALL_GAMES, Line

TEXT_WIDTH = 5.5
"""Inches between the margins of NeurIPS and ICLR."""
MOST_HEIGHT = 8.0
"""Inches. Their text is 9 high, which leaves room for a caption."""
_DASHES = ("-", "--", ":")
_LETTER_WIDTH = 0.6  # of the font's size, for the average letter

Matches = Mapping[tuple[str, str], matching.Match]
"""The reference curves behind each line, by its panel and label."""


@dataclasses.dataclass(frozen=True)
class Look:
    """What the user may choose about the figure."""

    y_label: str = curves.SCORE
    width: float = TEXT_WIDTH
    height: float = 0.0
    """0 chooses by the number of panels."""
    log_y: bool = False
    as_dots: bool = False
    """For one number a run: the methods side by side, in the place of curves."""


class _Style(NamedTuple):
    colour: str
    dashes: Any


def _letters(inches: float, font_size: float) -> int:
    return max(int(inches * 72 / (_LETTER_WIDTH * font_size)), 6)


def _columns(panels: int, width: float) -> int:
    """Three to a page's width, or as many more as keep the figure on the page, and no row left nearly empty."""
    most = max(round(width / 1.8), math.ceil(math.sqrt(panels * 0.55 * width / TEXT_WIDTH)), 1)
    return math.ceil(panels / math.ceil(panels / most))


def _draw_curves(axes: Any, line: Line, style: _Style, thickness: float) -> None:
    for seed in line.seeds:
        x, y = plots.thinned(seed.x, seed.y)
        axes.plot(x, y, color=style.colour, linewidth=0.3 * thickness, alpha=0.5, drawstyle="steps-post")
    band = line.band
    if band:
        marker = "o" if len(band.x) == 1 else None
        axes.plot(
            band.x, band.y.estimate, color=style.colour, linestyle=style.dashes, linewidth=thickness, marker=marker
        )
        axes.fill_between(band.x, band.y.low, band.y.high, color=style.colour, alpha=0.18, linewidth=0)


def _draw_dots(axes: Any, line: Line, place: int, style: _Style, thickness: float) -> None:
    scores = [seed.y[-1] for seed in line.seeds]
    beside = place + np.linspace(0.15, 0.3, len(scores))
    axes.plot(beside, scores, ".", color=style.colour, markersize=3 * thickness, alpha=0.6, markeredgewidth=0)
    if line.band:
        estimate, low, high = (values[-1] for values in line.band.y)
        axes.plot([place, place], [low, high], color=style.colour, linestyle=style.dashes, linewidth=thickness)
        axes.plot(place, estimate, "o", color=style.colour, markersize=3 * thickness)


def _draw_references(axes: Any, in_panel: Sequence[Line], axis: str, matches: Matches, known: dict[str, Any]) -> None:
    """Each once, however many groups it stands behind. `known` gains their handles, by their labels."""
    scales = {
        reference: line.x_per_step(axis)
        for line in in_panel
        for reference in matches.get((line.panel, line.label), matching.Match()).references
    }
    for reference, x_per_step in scales.items():
        end = max(seed.x[-1] for line in in_panel for seed in line.seeds)
        label = plots.reference_label(reference)
        index = list(known).index(label) if label in known else len(known)
        known[label] = plots.reference_band(
            axes, reference, until_step=end / x_per_step, index=index, x_per_step=x_per_step
        )


def _set_ticks(axes: Any, axis: str, look: Look, panel_width: float) -> None:
    bins = int(np.clip(panel_width * 1.8, 2, 6))
    axes.xaxis.set_major_locator(MaxNLocator(bins, steps=[1, 2, 2.5, 5, 10], integer=axis != "hours"))
    axes.yaxis.set_major_locator(MaxNLocator(bins + 1, steps=[1, 2, 2.5, 5, 10]))
    if axis != "hours":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if max(map(abs, axes.get_ylim())) >= 10_000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    if look.log_y:
        plots.log_axis(axes, "y")


def _add_legend(figure: Figure, handles: Mapping[str, Any], font_size: float) -> float:
    """Below the panels, in as many columns as fit. Returns its height in inches."""
    room = _letters(figure.get_figwidth(), font_size)
    handle_room = 6
    texts = [textwrap.fill(label, max(room - handle_room, 6), break_on_hyphens=False) for label in handles]
    most = max(room // (max(map(len, texts)) + handle_room), 1)
    rows = math.ceil(len(texts) / most)
    plots.legend(figure, list(handles.values()), texts, loc="outside lower center", ncols=math.ceil(len(texts) / rows))
    return (rows + sum(text.count("\n") for text in texts)) * 1.5 * font_size / 72


def draw(found: Sequence[Line], axis: str, matches: Matches, look: Look) -> Figure:
    """Thin lines or small dots are seeds, thick ones their mean, and bands or bars its 95% interval."""
    panels = curves.panels(found)
    labels = list(dict.fromkeys(line.label for line in found))
    styles = {label: _Style(f"C{n % 10}", _DASHES[n // 10 % len(_DASHES)]) for n, label in enumerate(labels)}
    columns = _columns(len(panels), look.width)
    rows = math.ceil(len(panels) / columns)
    panel_width = look.width / columns
    font_size = float(np.clip(panel_width * 4 + 1.5, 5, 9))
    thickness = font_size / 6
    handles: dict[str, Any] = {
        label: Line2D([], [], color=style.colour, linestyle=style.dashes, linewidth=1.5)
        for label, style in styles.items()
    }
    references: dict[str, Any] = {}
    legend_size = max(font_size, 7)
    sizes: Any = {"font.size": font_size, "axes.titlesize": font_size, "legend.fontsize": legend_size}
    with matplotlib.rc_context(sizes):
        figure = Figure(figsize=(look.width, MOST_HEIGHT), layout="constrained")
        for place, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, place + 1)
            in_panel = [line for line in found if line.panel == panel]
            for line in in_panel:
                if look.as_dots:
                    _draw_dots(axes, line, labels.index(line.label), styles[line.label], thickness)
                else:
                    _draw_curves(axes, line, styles[line.label], thickness)
            _draw_references(axes, in_panel, axis, matches, references)
            _set_ticks(axes, axis, look, panel_width)
            axes.tick_params(labelsize=font_size, length=font_size / 3, pad=font_size / 4)
            axes.set_title(textwrap.fill(panel, _letters(panel_width, font_size)), pad=font_size / 2)
            if panel == ALL_GAMES:
                axes.set_ylabel("normalised IQM" if panel_width > 1.5 else "IQM")
            elif place % columns == 0:
                axes.set_ylabel(textwrap.fill(look.y_label, _letters(0.8 * panel_width, font_size)))
            if look.as_dots:
                axes.set(xticks=[], xlim=(-0.6, len(labels) - 0.4))
            elif place + columns >= len(panels):
                axes.set_xlabel(axis)
        legend_height = _add_legend(figure, handles | references, legend_size)
    panel_height = min(0.85 * panel_width, 2.8)
    figure.set_figheight(look.height or min(rows * panel_height + legend_height + 0.2, MOST_HEIGHT))
    return figure
