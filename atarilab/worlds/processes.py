"""Starting and ending worker processes."""

import multiprocessing
import signal
import sys
import types
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

SPAWN = multiprocessing.get_context("spawn")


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
        process.start()
    finally:
        sys.modules["__main__"] = main
    return process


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
    return f"was killed by {name}" + (" (out of memory?)" if name == "SIGKILL" else "")
