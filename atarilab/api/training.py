"""Training from Python: a trainer's own `main()`, run in this process."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

from atarilab import launcher
from atarilab.api import top_level
from atarilab.config.settings import flag
from atarilab.errors import UsageError, suggest
from atarilab.runs import caller
from atarilab.storage import files

_TRAINERS = [command.removeprefix("train-") for command in launcher.COMMANDS if command.startswith("train-")]
_WITHOUT_A_NO = ("resume", "allow_import")


def _command(trainer: str) -> str:
    """The launcher's first argument."""
    script = files.expand(trainer)
    is_file = script.suffix == ".py" and script.is_file()
    if is_file and script.resolve().parent != launcher.scripts_folder():
        return str(script)
    name = (script.name if is_file else trainer).replace("_", "-").removeprefix("train-").removesuffix(".py")
    if name in _TRAINERS:
        return f"train-{name}"
    if is_file:
        return str(script)
    raise UsageError(
        f"there is no trainer {trainer!r}.{suggest(name, _TRAINERS)} "
        f"Name {', '.join(_TRAINERS)}, or the path of your own script."
    )


def _flags(settings: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in settings.items():
        if value is None or (value is False and name in _WITHOUT_A_NO):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [flag(name), *map(str, value)]
        else:
            words.append(f"{flag(name)}={value}")
    return words


@contextlib.contextmanager
def _as_main(module: ModuleType) -> Iterator[None]:
    """A spawned worker runs the file of the main module again."""
    before = sys.modules["__main__"]
    sys.modules["__main__"] = module
    try:
        yield
    finally:
        sys.modules["__main__"] = before


def _launch(arguments: list[str]) -> None:
    """Runs a command, and raises the error that it would have exited with."""
    is_installed = launcher.scripts_folder().is_relative_to(Path(launcher.__file__).resolve().parent)
    argv_before = sys.argv
    try:
        with top_level.visible(), _as_main(ModuleType("__main__")):
            launcher.main(arguments, "atarilab" if is_installed else "python -m atarilab")
    except SystemExit as ending:
        if ending.code and ending.__context__ is not None:
            raise ending.__context__ from None
        raise
    finally:
        sys.argv = argv_before


def train(trainer: str | os.PathLike[str] = "rnd", /, *, stop: caller.Stop | None = None, **settings: object) -> Path:
    """Trains with `trainer` (rnd, dqn, a3c, route, or the path of a script), and returns the run folder.

    Each of `settings` is a flag: `config="laptop", total_steps="10k", run_dir="runs/x"`, or `resume="runs/x"`.
    `stop` is called with each log point, a line of metrics.jsonl as a dict. Once it returns true, the run is saved and
    this returns. It may be a `threading.Event` instead. Ctrl-C also saves, and then raises KeyboardInterrupt.
    """
    if not (stop is None or callable(stop) or isinstance(stop, threading.Event)):
        raise UsageError(f"stop must be a function of a log point or a threading.Event, not {stop!r}.")
    command = _command(os.fspath(trainer))
    if callable(stop):
        stop = _as_main(sys.modules["__main__"])(stop)  # so that it can pickle the user's own classes
    this = caller.Caller(stop)
    with caller.calling(this):
        _launch([command, *_flags(settings)])
    if this.error is not None:
        raise this.error
    if this.run is None:
        raise UsageError(f'{trainer} started no run. A script must end in: if __name__ == "__main__": main()')
    if this.run.told_to_stop and not this.wants_stop:
        raise KeyboardInterrupt  # or a loop over seeds would go on to the next
    return Path(this.run.dir)
