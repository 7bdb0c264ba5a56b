"""What the report's charts and the comparison's have in common."""

import contextlib
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.ticker import EngFormatter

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
