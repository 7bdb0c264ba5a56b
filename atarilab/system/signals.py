"""Turning stop signals into a request that the training loop answers when its state is whole."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from atarilab.system import streams

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Abandoned(BaseException):
    """A stop signal came during work that may be thrown away."""


def leave_to_parent() -> None:
    """For workers: a signal sent to the whole process group must not end them before the trainer has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """A process started inside this block is deaf to stop signals from its first instant, not just once it is up."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _say(words: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(2, words)  # print() may be the very call that the signal interrupted


def _ignored_by_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN


@contextlib.contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS if not _ignored_by_nohup(number)}
    try:
        with streams.forgiving():  # what sends the signal often ends the output's reader too
            yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def exiting_cleanly() -> contextlib.AbstractContextManager[None]:
    """Around a whole trainer: until a `StopRequest` takes over there is nothing to save, so a signal just exits."""

    def leave(*_: object) -> None:
        _say(b"Stopped, with nothing to save.\n")
        raise SystemExit(0)

    return _handling(leave)


class StopRequest:
    """While active, the first stop signal sets `received`, and if `impatient` a second Ctrl-C interrupts."""

    def __init__(self, impatient: bool = True) -> None:
        self._impatient = impatient
        self.received = False
        self._abandonable = False
        self._context = _handling(self._handle)

    def __enter__(self) -> Self:
        self._context.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._context.__exit__(None, None, None)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """Inside this block, a stop signal raises `Abandoned`."""
        try:
            self._abandonable = True
            if self.received:
                raise Abandoned
            yield
        finally:
            self._abandonable = False

    def _handle(self, number: int, _frame: object) -> None:
        by_hand = self._impatient and number == signal.SIGINT
        if self.received:
            if by_hand:
                raise KeyboardInterrupt
            return
        self.received = True
        _say(b"\nStopping. Another Ctrl-C quits at once, without saving.\n" if by_hand else b"\nStopping.\n")
        if self._abandonable:
            raise Abandoned
