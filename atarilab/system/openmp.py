"""How long OpenMP's idle threads spin before they sleep. The first import of torch fixes it for the process."""

import contextlib
import os
from collections.abc import Iterator

_VARIABLE = "GOMP_SPINCOUNT"


@contextlib.contextmanager
def spin_count(count: int) -> Iterator[None]:
    """Import torch inside this block. A count that is set already wins, and no child process inherits this one."""
    if _VARIABLE in os.environ:
        yield
        return
    os.environ[_VARIABLE] = str(count)
    try:
        yield
    finally:
        del os.environ[_VARIABLE]
