"""The two kinds of expected failure, and the exit status of each."""

import contextlib
import difflib
import errno
import multiprocessing
import os
import re
import sys
from collections.abc import Iterable, Iterator


class UsageError(Exception):
    """Bad input. The message names the cause and the fix."""


class RunError(Exception):
    """A run cannot go on, for a known reason."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known words, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def say(text: str) -> None:
    """Prints a line. Ctrl-C also ends a `tee` that reads it, and that must not cost a run its last save."""
    try:
        print(text, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def note(message: str) -> None:
    """Tells the user something that they may not expect, from the main process only."""
    if multiprocessing.parent_process() is None:
        print(f"Note        {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def exit_status() -> Iterator[None]:
    """Wraps a `main()`: an expected failure becomes a message and a status, not a traceback."""
    try:
        yield
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from None
    except (OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, OSError):
            cause = f"{error}."
            if error.errno == errno.ENOSPC:
                cause += " Free some space; the last checkpoint is intact."
        elif isinstance(error, MemoryError) or re.search("can't allocate memory|out of memory", str(error)):
            cause = f"out of memory. Use smaller networks, batches or fewer environments. ({str(error)[:160]})"
        elif "does not have a deterministic implementation" in str(error):
            cause = f"{str(error).partition(', but')[0]}. Drop --deterministic, or use another layer."
        else:
            raise
        print(f"error: {cause}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(1) from None
