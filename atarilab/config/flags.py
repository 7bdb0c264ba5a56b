"""From a command line to a dataclass of settings."""

import contextlib
import dataclasses
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from atarilab.config import settings
from atarilab.errors import UsageError, suggest

T = TypeVar("T")
_COUNTS = ConstructorRegistry()


@_COUNTS.primitive_rule
def _count_rule(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[int] | None:
    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="N",
        instance_from_str=lambda words: settings.parse_count(words[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )


def _program_name() -> str:
    return Path(sys.argv[0]).name


def parse(default: T, argv: Sequence[str] | None, description: str | None) -> T:
    """The dataclass `default` with the flags in `argv` on top."""
    fields: Any = default
    boxed = io.StringIO()
    try:
        with _COUNTS, contextlib.redirect_stderr(boxed):
            parsed, unknown = tyro.cli(
                type(default),
                args=argv,
                default=default,
                prog=_program_name(),
                description=description,
                return_unknown_args=True,
            )
    except SystemExit as stop:
        if not stop.code:
            raise
        # tyro prints a title, then sections between rules, of which the first is the cause.
        plain = re.sub(r"\x1b\[[0-9;]*m|[│|]", "", boxed.getvalue()).partition("\n")[2]
        cause = next((" ".join(part.split()) for part in re.split("─+|-{5,}", plain) if part.strip()), "bad arguments")
        raise UsageError(f"{cause.rstrip('.')}. See --help.") from None
    if unknown:
        known = [settings.flag(field.name) for field in dataclasses.fields(fields)]
        hint = suggest(unknown[0], known) if unknown[0].startswith("-") else " Switches take no value: --x or --no-x."
        raise UsageError(f"unknown argument {unknown[0]}.{hint} See --help.")
    return parsed
