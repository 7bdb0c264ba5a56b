"""Progress: a bar on a terminal, plain lines anywhere else."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Self

import rich.console
import rich.progress

from atarilab.errors import say

_SECONDS_BETWEEN_LINES = 20.0
_SPEED_WINDOW_SECONDS = 120.0


def format_duration(seconds: float) -> str:
    """For example 45s, 12m, 3.5h or 16 days."""
    if seconds < 90:
        return f"{seconds:.0f}s"
    if seconds < 5400:
        return f"{seconds / 60:.0f}m"
    return f"{seconds / 3600:.1f}h" if seconds < 172_800 else f"{seconds / 86_400:.0f} days"


def format_count(count: int) -> str:
    """For example 512, 8.19k or 492M."""
    for size, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return str(count)


@contextlib.contextmanager
def counting(what: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal's stderr, which vanishes when done. Yields the function that counts one more."""
    console = rich.console.Console(stderr=True)
    if not console.is_interactive:
        yield lambda: None
        return
    columns = rich.progress.SpinnerColumn(), what, rich.progress.BarColumn(), rich.progress.MofNCompleteColumn()
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(what, total=total)
        yield lambda: bar.advance(task)


class Progress:
    """Shows one phase of a run: steps done, steps/s, time left and a note."""

    def __init__(self, label: str, total: int, done: int = 0, deadline: float = math.inf, silent: bool = False) -> None:
        self._label = label
        self._total = total
        self._deadline = deadline
        self._history = collections.deque([(time.monotonic(), done)])
        self._next_line = 0.0
        self._silent = silent
        console = rich.console.Console()
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn(label),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            disable=silent or not console.is_interactive,
        )
        self._task = self._bar.add_task(f"{format_count(done)}/{format_count(total)} steps", total=total)
        self._bar.update(self._task, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: int, note: str = "") -> None:
        """Reports that `done` steps are behind us."""
        now = time.monotonic()
        self._history.append((now, done))
        while len(self._history) > 2 and now - self._history[1][0] > _SPEED_WINDOW_SECONDS:
            self._history.popleft()
        then, done_then = self._history[0]
        speed = (done - done_then) / max(now - then, 1e-9)
        left = max(0.0, min((self._total - done) / max(speed, 1e-9), self._deadline - now))
        counts = f"{format_count(done)}/{format_count(self._total)}"
        text = f"{counts}  {speed:,.0f} steps/s  {format_duration(left) if speed else '?'} left  {note}".rstrip()
        self._bar.update(self._task, completed=done, description=text)
        if self._bar.disable and not self._silent and (now >= self._next_line or done >= self._total):
            say(f"{self._label}  {text}")
            self._next_line = now + _SECONDS_BETWEEN_LINES
