"""Saving the attributes of an object that has no state dict of its own, as tensors and plain values."""

import collections
import random
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch

from atarilab.errors import UsageError

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}


def _encode(value: Any) -> Any:
    """A plain value or tensor as it is, and anything else as (kind, contents)."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor):
        return value.detach()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return "bytes", value.hex()
    if hasattr(value, "state_dict"):
        return "stateful", _encode(value.state_dict())
    if isinstance(value, np.ndarray):
        return "array", torch.from_numpy(value.copy())
    if isinstance(value, np.random.Generator):
        return "generator", _encode(value.bit_generator.state)
    if isinstance(value, random.Random):
        return "random", value.getstate()
    if isinstance(value, torch.Generator):
        return "torch generator", value.get_state()
    for name, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return name, [(_encode(key), _encode(item)) for key, item in value.items()]
    if type(value) in _SEQUENCES.values():
        in_order = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return type(value).__name__, [_encode(item) for item in in_order]
    raise TypeError(type(value).__name__)


def _decode(saved: Any, old: Any = None) -> Any:
    """`old` is the value from the constructor. It gives the device, a default factory, a deque's length and so on."""
    if not isinstance(saved, tuple):
        return saved.to(old.device) if isinstance(saved, torch.Tensor) and isinstance(old, torch.Tensor) else saved
    kind, contents = saved
    if kind == "bytes":
        return bytes.fromhex(contents)
    if kind == "array":
        return contents.numpy().copy()
    if kind in _MAPPINGS:
        before = dict(old) if isinstance(old, dict) else {}
        mapping = old if isinstance(old, dict) else _MAPPINGS[kind]()
        mapping.clear()
        for key, item in ((_decode(key), item) for key, item in contents):
            fresh = mapping[key] if isinstance(mapping, collections.defaultdict) else None
            mapping[key] = _decode(item, before.get(key, fresh))
        return mapping
    if kind in _SEQUENCES:
        olds = old if isinstance(old, list | tuple) and len(old) == len(contents) else [None] * len(contents)
        items = map(_decode, contents, olds)
        return collections.deque(items, getattr(old, "maxlen", None)) if kind == "deque" else _SEQUENCES[kind](items)
    if kind == "generator":
        state = _decode(contents)
        generator = np.random.Generator(_BIT_GENERATORS[state["bit_generator"]]())
        generator.bit_generator.state = state
        return generator
    if kind == "random":
        source = random.Random()
        source.setstate(contents)
        return source
    if kind == "torch generator":
        return (old or torch.Generator()).set_state(contents)
    old.load_state_dict(_decode(contents))
    return old


def count_stateful(saved: Any) -> int:
    """How many objects in what `attributes` gave have a state dict. Only existing ones can be restored."""
    if isinstance(saved, dict | list | tuple):
        own = isinstance(saved, tuple) and isinstance(saved[0], str) and saved[0] == "stateful"
        return own or sum(map(count_stateful, saved.values() if isinstance(saved, dict) else saved))
    return 0


def attributes(owner: object, skip: Container[str]) -> dict[str, Any]:
    """All that `owner` holds, but for functions and the names in `skip`."""
    saved = {}
    for name, value in vars(owner).items():
        if name not in skip and not callable(value):
            try:
                saved[name] = _encode(value)
            except TypeError as error:
                raise UsageError(
                    f"{type(owner).__name__}.{name} cannot be saved in a checkpoint ({error}). Use numbers, text, "
                    "tensors, arrays and containers of them, or give it state_dict() and load_state_dict()."
                ) from None
    return saved


def restore_attributes(owner: object, saved: Mapping[str, Any]) -> None:
    """Restores what `attributes` gave."""
    for name, value in saved.items():
        setattr(owner, name, _decode(value, getattr(owner, name, None)))
