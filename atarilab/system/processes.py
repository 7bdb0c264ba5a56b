"""Starting and ending worker processes."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Sequence
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from atarilab.system import signals

SPAWN = multiprocessing.get_context("spawn")
_PR_SET_PDEATHSIG = 1


def start(target: Callable[..., None], *args: Any, import_main: bool = True) -> BaseProcess:
    """Spawns `target(*args)`.

    A spawned process normally imports the main script again, and torch with it: two seconds and 200 MB that a
    worker which only steps games has no use for. With `import_main=False` it imports what `args` needs and no more.
    """
    process = SPAWN.Process(target=target, args=args, daemon=True)
    main = sys.modules["__main__"]
    try:
        if not import_main:
            sys.modules["__main__"] = types.ModuleType("__main__")
        with signals.blocked():
            if os.name == "posix":
                resource_tracker.ensure_running()  # now, as starting it unblocks two of the signals
        with signals.blocked():
            process.start()
    finally:
        sys.modules["__main__"] = main
    return process


def when_parent_dies(signal_name: str) -> None:
    """On Linux, has the kernel send this process that signal then."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, getattr(signal, signal_name))


def die_with_parent() -> None:
    """For workers: ends this process when its parent ends, even if it is busy or hung at the time."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    when_parent_dies("SIGKILL")  # the kernel needs no help from a thread, which a hang in C code could starve

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def end(workers: Sequence[BaseProcess], patience: float = 2.0) -> None:
    """Waits briefly for workers that were told to stop, then kills them."""
    for worker in workers:
        worker.join(patience)
        if worker.is_alive():
            patience = 0.0
            worker.kill()
            worker.join()


def cause_of_death(worker: BaseProcess) -> str:
    """For example 'was killed by SIGKILL (out of memory?)'."""
    worker.join(5.0)
    code = worker.exitcode
    if code is None:
        return "stopped answering"
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name
    hint = " (out of memory?)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
