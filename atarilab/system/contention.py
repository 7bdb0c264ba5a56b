"""Noticing that other programs are taking this process's cores."""

import contextlib
import time
from pathlib import Path

_THREADS = Path("/proc/self/task")
_LEAST_SECONDS = 0.5


def _seconds_waited() -> float:
    """How long this process's threads have been ready to run with no core free. 0 where the system does not say."""
    nanoseconds = 0
    for file in _THREADS.glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9


class Contention:
    """Measures from the moment that it is made."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._waited = _seconds_waited()

    def share(self) -> float:
        """The seconds waited for each second that has passed. 0 until enough have passed to tell."""
        seconds = time.monotonic() - self._since
        return (_seconds_waited() - self._waited) / seconds if seconds >= _LEAST_SECONDS else 0.0
