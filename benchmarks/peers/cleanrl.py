"""Running one of CleanRL's scripts as published, and timing it by the "SPS:" lines that it prints."""

import builtins
import importlib.util
import runpy
import sys
import time
from unittest import mock

_SOURCE = "git+https://github.com/vwxyzjn/cleanrl@fe8d8a0"  # the release on PyPI has no Rainbow


def report_times(script: str, flags: str) -> list[float]:
    """Runs cleanrl/`script`.py, and returns the times at which it reported its speed."""
    if importlib.util.find_spec("cleanrl") is None or importlib.util.find_spec(f"cleanrl.{script}") is None:
        raise SystemExit(f"Install the peer: pip install --no-deps --ignore-requires-python {_SOURCE}")
    times = []

    def note_report(*words: object, **_: object) -> None:
        if words[:1] == ("SPS:",):
            times.append(time.perf_counter())

    sys.argv[1:] = flags.split()
    with mock.patch.object(builtins, "print", note_report):
        runpy.run_module(f"cleanrl.{script}", run_name="__main__")
    return times
