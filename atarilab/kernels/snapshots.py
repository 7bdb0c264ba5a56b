"""Noticing, in microseconds, that a network's Python attributes have changed."""

import pickle
import random
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from atarilab.kernels.recording import UnrecordableError

Attribute = tuple[Any, Any]
"""A dict or list, such as a module's attributes or its parameters, and a key or index in it."""

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_UNREAD = "_non_persistent_buffers_set"  # by any pass
_CONSTANT = int | float | str | np.number | torch.dtype | torch.device | None
_MOST_ATTRIBUTES = 4096  # watching more costs what a replay saves


class Snapshot:
    """The attributes of each module, down into dicts and lists, and where each tensor lies.

    The numbers in a tensor are no part of it, nor is which tensor an `ignored` attribute is. It refuses any other kind
    of object that could change unseen.
    """

    def __init__(self, network: nn.Module, ignored: Sequence[Attribute] = ()) -> None:
        self._modules = set(network.modules()) - {network}
        self._tables: list[Any] = []
        self._empty_tables: list[Any] = []
        self.tensors: list[Tensor] = []
        self._skipped = {(id(table), key) for table, key in ignored}
        for module in network.modules():
            self._skipped.add((id(vars(module)), _UNREAD))
            self._watch(vars(module))
        self._watch(tuple(getattr(torch_module, f"_global{name}") for name in _HOOKS))
        self._copies = [table.copy() for table in self._tables]
        copy_of = dict(zip(map(id, self._tables), self._copies, strict=True))
        self._ignored = [(table, copy_of[id(table)], key) for table, key in ignored]
        self._aliases = [tensor.data for tensor in self.tensors]

    def _watch(self, value: Any) -> None:
        if isinstance(value, dict | list):
            (self._tables if value else self._empty_tables).append(value)
            if sum(map(len, self._tables)) > _MOST_ATTRIBUTES:
                raise UnrecordableError("it has too many attributes")
            for key in _keys(value):
                if (id(value), key) not in self._skipped:
                    self._watch(value[key])
        elif isinstance(value, tuple):
            for item in value:
                self._watch(item)
        elif type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided:
            self.tensors.append(value)
        elif not self._needs_no_watching(value):
            raise UnrecordableError(f"it holds a {type(value).__name__}")

    def _needs_no_watching(self, value: Any) -> bool:
        if isinstance(value, nn.Module):
            return value in self._modules
        if isinstance(value, types.BuiltinFunctionType):
            return isinstance(value.__self__, types.ModuleType | None)
        return isinstance(value, _CONSTANT) or (isinstance(value, types.FunctionType) and not value.__closure__)

    def holds(self) -> bool:
        """Whether nothing has changed. Python's `==` looks no further into an item that is still the same object."""
        try:
            for table, copy, key in self._ignored:
                if isinstance(table[key], Tensor):
                    copy[key] = table[key]
            same = self._tables == self._copies and not any(self._empty_tables)
        except (LookupError, RuntimeError, ValueError):  # an item has gone, or has become another array of numbers
            return False
        return same and not self._has_moved()

    def _has_moved(self) -> bool:
        return not all(map(Tensor.is_set_to, self.tensors, self._aliases))

    def replaced_tensors(self) -> list[Attribute]:
        """The attributes that have become other tensors. Nothing else may have changed."""
        if self._has_moved():
            raise UnrecordableError("it gives a tensor other memory")
        pairs = list(zip(self._tables, self._copies, strict=True))
        if any(self._empty_tables) or any(_keys(table) != _keys(copy) for table, copy in pairs):
            raise UnrecordableError("it changes a container")
        changed = [(table, key) for table, copy in pairs for key in _keys(table) if table[key] is not copy[key]]
        changed = [(table, key) for table, key in changed if (id(table), key) not in self._skipped]
        if not all(isinstance(table[key], Tensor) for table, key in changed):
            raise UnrecordableError("it changes an attribute")
        return changed

    def restore(self) -> None:
        """Gives every attribute, and every item, the object that it had."""
        for table, copy in zip(self._tables, self._copies, strict=True):
            if isinstance(table, list):
                table[:] = copy
            else:
                table.update(copy)
                for key in table.keys() - copy.keys():
                    del table[key]
        for table in self._empty_tables:
            table.clear()


def _keys(table: dict[Any, Any] | list[Any]) -> list[Any]:
    return list(table if isinstance(table, dict) else range(len(table)))


def unrecorded_state(network: nn.Module) -> bytes:
    """What a pass can change with no operation that says so: Python's and NumPy's generators, and running means."""
    buffers = [buffer.reshape(-1).view(torch.uint8).numpy().tobytes() for buffer in network.buffers()]
    return pickle.dumps((random.getstate(), np.random.get_state(), buffers))


def assigner(attributes: Sequence[Attribute]) -> Callable[[], None]:
    """A function that makes each of `attributes` a new copy of the tensor that it is now."""
    entries = [(table, key, table[key]) for table, key in attributes]

    def assign() -> None:
        for table, key, tensor in entries:
            table[key] = tensor.clone()

    return assign
