"""Noticing, in microseconds, that a network's Python attributes have changed."""

import operator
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
_UNREAD = vars(nn.Module()).keys() - {"training", "_modules", "_parameters", "_buffers", *_HOOKS}  # by any pass
_CONSTANT = int | float | str | np.number | torch.dtype | torch.device | None
_MOST_ATTRIBUTES = 4096  # watching more costs what a replay saves


class Snapshot:
    """Which object each attribute of each module is, down into dicts and lists, and where each tensor lies.

    The numbers in a tensor are no part of it, nor are the `ignored` attributes. It refuses any other kind of object
    that could change unseen.
    """

    def __init__(self, network: nn.Module, ignored: Sequence[Attribute] = ()) -> None:
        self._ignored = {(id(table), key) for table, key in ignored}
        self._modules = set(network.modules()) - {network}
        self._containers: list[Any] = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
        self._tables: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self.tensors: list[Tensor] = []
        for module in network.modules():
            self._watch_items(vars(module), [name for name in vars(module) if name not in _UNREAD])
        self._lengths = list(map(len, self._containers))
        self._addresses = list(map(Tensor.data_ptr, self.tensors))

    def _watch_items(self, table: Any, keys: Sequence[Any]) -> None:
        if len(self._keys) + len(keys) > _MOST_ATTRIBUTES:
            raise UnrecordableError("it has too many attributes")
        self._containers.append(table)
        for key in keys:
            if (id(table), key) not in self._ignored:
                self._tables.append(table)
                self._keys.append(key)
                self._values.append(table[key])
                self._watch(table[key])

    def _watch(self, value: Any) -> None:
        if isinstance(value, dict | list):
            self._watch_items(value, list(value) if isinstance(value, dict) else range(len(value)))
        elif isinstance(value, tuple):
            for item in value:
                self._watch(item)
        elif type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
            self.tensors.append(value)
        elif not self._needs_no_watching(value):
            raise UnrecordableError(f"it holds a {type(value).__name__}")

    def _needs_no_watching(self, value: Any) -> bool:
        if isinstance(value, nn.Module):
            return value in self._modules
        if isinstance(value, types.BuiltinFunctionType):
            return isinstance(value.__self__, types.ModuleType | None)
        return isinstance(value, _CONSTANT) or (isinstance(value, types.FunctionType) and not value.__closure__)

    def _has_same_sizes_and_memory(self) -> bool:
        same_sizes = list(map(len, self._containers)) == self._lengths
        return same_sizes and list(map(Tensor.data_ptr, self.tensors)) == self._addresses

    def holds(self) -> bool:
        """Whether nothing has changed."""
        values = map(operator.getitem, self._tables, self._keys)
        try:
            return self._has_same_sizes_and_memory() and all(map(operator.is_, values, self._values))
        except KeyError:
            return False

    def replaced_tensors(self) -> list[Attribute]:
        """The attributes that have become other tensors. Nothing else may have changed."""
        if not self._has_same_sizes_and_memory():
            raise UnrecordableError("it changes a container")
        entries = zip(self._tables, self._keys, self._values, strict=True)
        changed = [(table, key) for table, key, value in entries if table[key] is not value]
        if not all(isinstance(table[key], Tensor) for table, key in changed):
            raise UnrecordableError("it changes an attribute")
        return changed


def unrecorded_state(network: nn.Module) -> bytes:
    """What a pass can change with no operation that says so: Python's and NumPy's generators, and running means."""
    buffers = [buffer.reshape(-1).view(torch.uint8).numpy().tobytes() for buffer in network.buffers()]
    return pickle.dumps((random.getstate(), np.random.get_state(), buffers))


def restorer(attributes: Sequence[Attribute], copying: bool = False) -> Callable[[], None]:
    """A function that makes each of `attributes` the tensor that it is now or, `copying`, a new copy of that."""
    entries = [(table, key, table[key]) for table, key in attributes]

    def restore() -> None:
        for table, key, tensor in entries:
            table[key] = tensor.clone() if copying else tensor

    return restore
