"""Output that outlives its reader: a closed terminal or a dead `tee` must not cost a run its last save."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Forgiving:
    """A text stream that, once a write has failed, discards what it is given."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError:
            self._discard()
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._discard()

    def _discard(self) -> None:
        """At the descriptor, so that what is still buffered cannot fail again when Python exits."""
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, self._stream.fileno())
        os.close(null)


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """Inside this block, writing to stdout or stderr never raises."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in [(sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr)]:
            if stream is not None:
                wrapped: Any = _Forgiving(stream)
                stack.enter_context(redirect(wrapped))
                stack.callback(wrapped.flush)
        yield
