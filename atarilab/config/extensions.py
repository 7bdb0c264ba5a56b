"""Adding the fields of a plain dataclass to a class of settings, each under a prefix."""

import ast
import contextlib
import dataclasses
import inspect
import itertools
import textwrap
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import tyro

from atarilab.config import settings
from atarilab.errors import UsageError

S = TypeVar("S", bound=settings.Settings)

_ORIGIN = "_extends"
_NAME = "_extended_for"
_PLAIN_TYPES = (bool, int, float, str)


def origin(cls: type[S]) -> type[S]:
    """The class that `cls` was extended from, or else itself."""
    found: type[S] = vars(cls).get(_ORIGIN, cls)
    return found


def name_of(cls: type) -> str | None:
    """The `name` with which `extend` made `cls`. None if it did not."""
    return vars(cls).get(_NAME)


def instantiate(own: type, prefix: str, values: Mapping[str, Any]) -> Any:
    """The dataclass `own`, with those of `values` that are its fields under `prefix`."""
    names = [field.name for field in dataclasses.fields(own) if field.init and prefix + field.name in values]
    try:
        return own(**{name: values[prefix + name] for name in names})
    except (ValueError, AssertionError) as error:
        raise UsageError(f"{own.__qualname__} refuses these settings: {str(error) or 'an assertion failed'}") from None


def extend(base: type[S], own: type, prefix: str, name: str = "") -> type[S]:
    """`base` with the fields of `own`. It keeps the name and module of `base`, which identify a run's script."""

    def check(self: S) -> None:
        base.__post_init__(self)
        instantiate(own, prefix, vars(self))

    def for_pickle(self: S) -> tuple[Any, ...]:
        return base.from_values, (self.values(),)

    def deep_copy(self: S, _: object) -> S:
        return self  # it is frozen, and `for_pickle` would look for a file

    namespace: dict[str, Any] = {
        _ORIGIN: base,
        _NAME: name,
        "__post_init__": check,
        "__reduce__": for_pickle,
        "__doc__": base.__doc__,
    }
    namespace["__deepcopy__"] = deep_copy
    fields = _fields(base, own, prefix)
    extended = dataclasses.make_dataclass(
        base.__name__, fields, bases=(base,), namespace=namespace, frozen=True, kw_only=True
    )
    extended.__module__ = base.__module__
    extended.__qualname__ = base.__qualname__
    return extended


def _fields(base: type, own: type, prefix: str) -> list[tuple[str, Any, Any]]:
    """The name, type and default of each new setting."""
    hints = _type_hints(own)
    helps = _docstrings(own)
    fields = []
    for field in dataclasses.fields(own):
        if not field.init:
            continue
        label = f"{own.__qualname__}.{field.name}"
        name = prefix + field.name
        hint = hints[field.name]
        kind = hint.__origin__ if typing.get_origin(hint) is Annotated else hint
        if kind not in _PLAIN_TYPES and typing.get_origin(kind) is not Literal:
            raise UsageError(f"{label} cannot be a flag. Make it a bool, an int, a float, a str or a Literal.")
        if field.default is dataclasses.MISSING:
            raise UsageError(f"{label} has no default. Give it one, as in `ridge: float = 0.1`.")
        if name in settings.kinds(base):
            raise UsageError(f"{label} would be {settings.flag(name)}, which the trainer has already. Rename it.")
        described = Annotated[hint, tyro.conf.arg(help=helps.get(field.name, ""))]  # type: ignore[valid-type]
        fields.append((name, described, settings.convert(name, field.default, kind)))
    return fields


def _type_hints(own: type) -> dict[str, Any]:
    if not (isinstance(own, type) and "__dataclass_fields__" in vars(own)):
        raise UsageError(f"{getattr(own, '__qualname__', own)} is not a dataclass. Put @dataclasses.dataclass on it.")
    try:
        hints = typing.get_type_hints(own, include_extras=True)
    except NameError as error:
        raise UsageError(f"the types of {own.__qualname__} cannot be read: {error}. Import it at the top.") from None
    for name, value in vars(own).items():
        if isinstance(value, _PLAIN_TYPES) and name not in hints and not name.startswith("_"):
            raise UsageError(f"{own.__qualname__}.{name} has no type. Write `{name}: {type(value).__name__} = ...`.")
    return hints


def _docstrings(own: type) -> dict[str, str]:
    """The text under each field that has one."""
    statements: list[ast.stmt] = []
    for cls in reversed(own.__mro__):
        with contextlib.suppress(OSError, TypeError, SyntaxError):  # it has no source
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
            statements += [definition, *definition.body]
    docstrings = {}
    for statement, following in itertools.pairwise(statements):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings
