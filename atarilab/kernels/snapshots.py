"""Noticing, in microseconds, that a network's Python attributes have changed."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

Attribute = tuple[dict[str, Any], str]
"""A module's table of attributes, children, parameters or buffers, and a name in it."""

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_TABLES = "_modules", "_parameters", "_buffers"
_UNREAD = vars(nn.Module()).keys() - {"training", *_HOOKS, *_TABLES}  # torch's own, which no pass depends on


class Snapshot:
    """Which object each attribute of each module is, how long each container is, and where each tensor lies.

    The numbers in a tensor are no part of it, nor are the `ignored` attributes.
    """

    def __init__(self, network: nn.Module, ignored: Sequence[Attribute] = ()) -> None:
        skipped = {(id(table), name) for table, name in ignored}
        tables = [vars(module) for module in network.modules()]
        tables += [table[name] for table in tables for name in _TABLES]
        attributes = [(table, name) for table in tables for name in table if name not in _UNREAD]
        attributes = [(table, name) for table, name in attributes if (id(table), name) not in skipped]
        self._tables = [table for table, _ in attributes]
        self._names = [name for _, name in attributes]
        self._values = [table[name] for table, name in attributes]
        self._containers: list[Any] = [vars(module) for module in network.modules()]
        self._containers += [value for value in self._values if isinstance(value, dict | list | set)]
        self._containers += [getattr(torch_module, f"_global{name}") for name in _HOOKS]
        self.tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._measures = self._measure()

    def _measure(self) -> list[int]:
        return [*map(len, self._containers), *map(Tensor.data_ptr, self.tensors)]

    def holds(self) -> bool:
        """Whether nothing has changed."""
        values = map(dict.get, self._tables, self._names)
        return all(map(operator.is_, values, self._values)) and self._measure() == self._measures

    def replaced_tensors(self) -> list[Attribute] | None:
        """The attributes that have become other tensors, or None if anything else has changed."""
        entries = zip(self._tables, self._names, self._values, strict=True)
        changed = [(table, name) for table, name, value in entries if table.get(name) is not value]
        only_tensors = all(isinstance(table.get(name), Tensor) for table, name in changed)
        return changed if only_tensors and self._measure() == self._measures else None


def restorer(attributes: Sequence[Attribute]) -> Callable[[], None]:
    """A function that makes each of `attributes` the object that it is now."""
    entries = [(table, name, table[name]) for table, name in attributes]

    def restore() -> None:
        for table, name, value in entries:
            table[name] = value

    return restore
