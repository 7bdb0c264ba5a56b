"""Gives a module, its classes and its functions the old names that `names` lists."""

import contextlib
import functools
import inspect
import operator
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from atarilab.compat import names


def keep_released_names(namespace: dict[str, Any]) -> None:
    """Takes a module's globals. A copy of a script has another name, so it is left alone, and may drop this call."""
    module = namespace["__name__"]
    if module in names.ADAPTERS:
        with contextlib.suppress(KeyError):  # a user has edited the script, and removed what was to be adapted
            pkgutil.resolve_name(names.ADAPTERS[module])(namespace)
    for path, renamed in names.ARGUMENTS.get(module, {}).items():
        owner, _, method = path.partition(".")
        if not method and owner in namespace:
            namespace[owner] = _with_keywords(namespace[owner], renamed)
        elif hasattr(namespace.get(owner), method):
            setattr(namespace[owner], method, _with_keywords(getattr(namespace[owner], method), renamed))
    for owner, renamed in names.MEMBERS.get(module, {}).items():
        if owner in namespace:
            _alias_members(namespace[owner], renamed)
    if module in names.GLOBALS:
        namespace["__getattr__"] = functools.partial(_look_up, namespace, names.GLOBALS[module])


def _look_up(namespace: dict[str, Any], renamed: Mapping[str, str], name: str) -> Any:
    if name == "__all__":  # for `from module import *`
        return [*(known for known in namespace if not known.startswith("_")), *renamed]
    if name not in renamed:
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
    target = renamed[name]
    return pkgutil.resolve_name(target) if ":" in target else namespace[target]


def _with_keywords(function: Callable[..., Any], renamed: Mapping[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def accepting_old_keywords(*args: Any, **kwargs: Any) -> Any:
        for old, new in renamed.items():
            if old in kwargs:
                kwargs[new] = kwargs.pop(old)
        return function(*args, **kwargs)

    return accepting_old_keywords


def _attribute(path: str) -> property:
    holder, _, name = path.rpartition(".")

    def assign(self: Any, value: Any) -> None:
        setattr(operator.attrgetter(holder)(self) if holder else self, name, value)

    return property(operator.attrgetter(path), assign)


def _alias_members(cls: Any, renamed: Mapping[str, str]) -> None:
    methods = {old: new for old, new in renamed.items() if inspect.isfunction(getattr(cls, new, None))}
    attributes = {old: new for old, new in renamed.items() if old not in methods}
    for old, new in methods.items():
        setattr(cls, old, getattr(cls, new))
    for old, new in attributes.items():
        setattr(cls, old, _attribute(new))
    if hasattr(cls, "add_module"):  # a torch module stores a submodule without asking its class for a property
        assign = cls.__setattr__
        cls.__setattr__ = lambda self, name, value: assign(self, attributes.get(name, name), value)

    def share_overrides(subclass: Any, **kwargs: Any) -> None:
        """A subclass that overrides a method under either name overrides it under both."""
        super(cls, subclass).__init_subclass__(**kwargs)
        for old, new in methods.items():
            definer = next(base for base in subclass.__mro__ if old in vars(base) or new in vars(base))
            if old not in vars(definer):
                setattr(subclass, old, vars(definer)[new])
            elif new not in vars(definer):
                setattr(subclass, new, vars(definer)[old])

    if methods:
        cls.__init_subclass__ = classmethod(share_overrides)
