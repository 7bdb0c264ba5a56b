"""Whether torch's threads spin or sleep between operations.

Waking a thread can take as long as a small operation, so spinning is faster on an idle machine. On a shared one, it
uses up a thread's turn on the core, and the others then wait for its next. GNU OpenMP reads GOMP_SPINCOUNT only once.
But it all but stops spinning while it has more threads than it has CPUs, and threads that do nothing count.
"""

import sys
import threading
import time
from typing import Self

import torch

from atarilab.system import machine
from atarilab.system.contention import Contention

_WINDOW_SECONDS = 1.0
_CROWDED = 0.3  # seconds waited for a core, in each second
_FREE = 0.1


class Spinning:
    """Inside its block, the threads spin only while their cores are free. No result depends on it.

    When a GPU computes, spinning stays off: the cores are the emulators'. Threads for under a quarter of the CPUs
    are left alone then, as stopping them would take a parked thread for each of the rest.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        self._parked: tuple[threading.Thread, threading.Event] | None = None

    def __enter__(self) -> Self:
        self._start_window()
        if not self._on_cpu and 4 * torch.get_num_threads() >= machine.cpus():
            self._stop()
        return self

    def __exit__(self, *_: object) -> None:
        self._resume()

    def adjust(self) -> None:
        """Call it often. It looks once a second."""
        if not self._on_cpu or time.monotonic() < self._window_end:
            return
        share = self._contention.share()
        if share > _CROWDED:
            self._stop()
        elif share < _FREE:
            self._resume()
        self._start_window()

    def _start_window(self) -> None:
        self._contention = Contention()
        self._window_end = time.monotonic() + _WINDOW_SECONDS

    def _stop(self) -> None:
        threads = torch.get_num_threads()
        if self._parked or threads == 1 or sys.platform != "linux":
            return
        ready = threading.Event()
        released = threading.Event()

        def park() -> None:
            try:
                torch.get_num_threads()  # a thread's first call resets its count
                torch.set_num_threads(max(machine.cpus() - threads + 2, 2))
                torch.ones(2**17, device="cpu")  # OpenMP keeps this operation's team until the thread ends
            finally:
                torch.set_num_threads(threads)
                ready.set()
            released.wait()

        thread = threading.Thread(target=park, name="parked OpenMP team", daemon=True)
        thread.start()
        self._parked = thread, released
        ready.wait()

    def _resume(self) -> None:
        if self._parked:
            thread, released = self._parked
            released.set()
            thread.join()
            self._parked = None
