"""From a command line to a dataclass of settings."""

import dataclasses
import itertools
import sys
import typing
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


def _check_values(cls: type, arguments: Sequence[str]) -> None:
    """Refuses a missing or bad value in one line, before tyro can answer it with a page."""
    kinds = {settings.flag(name): (name, kind) for name, kind in settings.kinds(cls).items()}
    switches = {spelling for spelling, (_, kind) in kinds.items() if kind is bool}
    switches |= {f"--no-{spelling[2:]}" for spelling in switches}
    for word, following in itertools.pairwise([*itertools.takewhile("--".__ne__, arguments), "--"]):
        spelling, equals, attached = word.partition("=")
        spelling = spelling.replace("_", "-")
        if spelling in switches:
            if equals:
                raise UsageError(f"{spelling} takes no value. Switches are --x or --no-x. See --help.")
        elif spelling in kinds:
            name, kind = kinds[spelling]
            if not equals and following.startswith("--"):
                raise UsageError(f"{spelling} needs a value. See --help.")
            if kind in (int, float) or typing.get_origin(kind) is typing.Literal:
                settings.convert(name, attached if equals else following, kind)


def parse(default: T, argv: Sequence[str] | None, description: str | None) -> T:
    """The dataclass `default` with the flags in `argv` on top."""
    fields: Any = default
    arguments = sys.argv[1:] if argv is None else list(argv)
    if not {"-h", "--help"} & set(arguments):
        _check_values(type(default), arguments)
    with _COUNTS:
        parsed, unknown = tyro.cli(
            type(default),
            args=arguments,
            default=default,
            prog=_program_name(),
            description=description,
            return_unknown_args=True,
        )
    if unknown:
        known = [settings.flag(field.name) for field in dataclasses.fields(fields)]
        hint = suggest(unknown[0], known) if unknown[0].startswith("-") else " Switches take no value: --x or --no-x."
        if isinstance(default, settings.Settings):
            hint = default.hint(unknown[0].removeprefix("--").replace("-", "_")) or hint
        raise UsageError(f"unknown argument {unknown[0]}.{hint} See --help.")
    return parsed
