"""What the report's charts and the comparison's have in common."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.ticker import EngFormatter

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


def thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long line's ends, and the lowest and highest point of each short stretch: it looks the same, spikes and all."""
    if len(x) <= 2 * _STRETCHES:
        return x, y
    kept = [0, len(x) - 1]
    for start, stop in itertools.pairwise(np.linspace(0, len(x), _STRETCHES + 1, dtype=int)):
        kept += [start + y[start:stop].argmin(), start + y[start:stop].argmax()]
    places = np.unique(kept)
    return x[places], y[places]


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
        label=f"{reference.name}, {len(scores)} runs" if len(scores) > 1 else reference.name,
        zorder=1,
    )
    return mean
