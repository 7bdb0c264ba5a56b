"""The Python code that started a run, and its wish to stop that run early."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Stop = Callable[[dict[str, float]], object] | threading.Event
"""A function of each log point that is true to stop there, or an event that another thread sets."""


class Caller:
    """What a run and its caller know of each other. With no `stop`, it never asks for one."""

    def __init__(self, stop: Stop | None = None) -> None:
        self._stop = stop
        self._has_asked = False
        self.run: Any = None
        """The `Run`, once there is one."""
        self.error: Exception | None = None
        """What `stop` raised. The run is stopped and saved before the caller hears of it."""

    @property
    def wants_stop(self) -> bool:
        """Whether the run should save and end."""
        return self._stop.is_set() if isinstance(self._stop, threading.Event) else self._has_asked

    def show(self, point: Mapping[str, float]) -> None:
        """Lets `stop` judge a log point."""
        if not callable(self._stop) or self._has_asked:
            return
        try:
            self._has_asked = bool(self._stop(dict(point)))
        except Exception as error:
            self.error = error
            self._has_asked = True


_current: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("caller", default=None)


@contextlib.contextmanager
def calling(caller: Caller) -> Iterator[None]:
    """A run that is made inside this block answers to `caller`."""
    token = _current.set(caller)
    try:
        yield
    finally:
        _current.reset(token)


def attach(run: object) -> Caller:
    """The caller of a new `run`."""
    caller = _current.get()
    if caller is None:
        return Caller()
    caller.run = run
    return caller
