"""What the report's charts and the comparison's have in common."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter
from matplotlib.transforms import offset_copy

from atarilab.analysis.reference_curves import Reference

_STRETCHES = 1000  # more than a chart is pixels wide
_REFERENCE_DASHES = ("--", ":", "-.")
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's name is text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": 11,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,  # many publishers refuse the default, Type 3
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Around making and saving figures."""
    with matplotlib.rc_context(_STYLE):
        yield


def count_axis(axes: Any, label: str) -> None:
    """Labels the x axis, with ticks such as 250k."""
    axes.set_xlabel(label)
    if label != "hours":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def log_axis(axes: Any, name: str) -> None:
    """Makes the axis "x" or "y" logarithmic, with several labelled ticks. Call it after drawing.

    Data that span less than a factor of ten, or that are not all positive, are better read on the linear one.
    """
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_data_interval()
    if not 0 < 10 * low <= high:
        return
    axes.set(**{f"{name}scale": "log"})
    decades = np.log10(high / low)
    if decades < 3:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2 else (1, 3), numticks=10))
    else:
        axis.set_major_locator(LogLocator(numticks=8))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def legend(owner: Any, handles: Sequence[Any], labels: Sequence[str], **placement: Any) -> None:
    """The legend of a figure or of axes. Matplotlib's own would drop a label that begins with an underscore."""
    made = owner.legend(handles, ["."] * len(labels), **placement)
    for text, label in zip(made.get_texts(), labels, strict=True):
        text.set_text(label)


def legend_below(axes: Any, handles: Sequence[Any], columns: int) -> None:
    """Under the x axis and its label, where it covers nothing."""
    drop = 30 if axes.get_xlabel() else 16  # points
    below = offset_copy(axes.transAxes, axes.figure, y=-drop, units="points")
    placement = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below, "borderaxespad": 0}
    labels = [handle.get_label() for handle in handles]
    legend(axes, handles, labels, ncols=columns, fontsize=8, columnspacing=1, **placement)


def thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long line's ends, and the lowest and highest point of each short stretch: it looks the same, spikes and all."""
    if len(x) <= 2 * _STRETCHES:
        return x, y
    kept = [0, len(x) - 1]
    for start, stop in itertools.pairwise(np.linspace(0, len(x), _STRETCHES + 1, dtype=int)):
        kept += [start + y[start:stop].argmin(), start + y[start:stop].argmax()]
    places = np.unique(kept)
    return x[places], y[places]


def reference_label(reference: Reference) -> str:
    """Its entry in a legend."""
    runs = len(reference.scores)
    return f"{reference.name}, {runs} runs" if runs > 1 else reference.name


def reference_band(axes: Any, reference: Reference, until_step: float, index: int = 0, x_per_step: int = 1) -> Any:
    """Draws in grey a reference's lowest to highest run, up to its first point past `until_step`. Returns its mean."""
    shown = slice(max(int(np.searchsorted(reference.steps, until_step)) + 1, 2))
    x = reference.steps[shown] * x_per_step
    scores = reference.scores[:, shown]
    axes.fill_between(x, scores.min(0), scores.max(0), color="0.5", alpha=0.2, linewidth=0, zorder=0)
    (mean,) = axes.plot(
        x,
        scores.mean(0),
        color="0.35",
        linestyle=_REFERENCE_DASHES[index % len(_REFERENCE_DASHES)],
        linewidth=1.2,
        marker="o" if len(x) == 1 else None,
        label=reference_label(reference),
        zorder=1,
    )
    return mean
