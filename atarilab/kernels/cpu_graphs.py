"""The CPU's counterpart of a CUDA graph, for small passes that need no gradient. It gives the very same numbers."""

import contextlib
import contextvars
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.utils import _pytree

from atarilab.errors import note
from atarilab.kernels import buffers, recording, rounded, snapshots, switch

Method = TypeVar("Method", bound=Callable[..., Any])

_PLAIN_CALLS = 8  # a pass that is made only now and then does not repay recording
_AUDIT_GAP = 256  # calls
_MOST_GRAPHS = 4  # of one method of one network
_ALIGNMENT = 64  # bytes


def graphed(method: Method) -> Method:
    """Marks a network's method whose result follows from its tensor arguments and its modules' attributes alone.

    Without a gradient on a CPU, its operations are then recorded and replayed, and its Python seldom runs.
    That stops by itself for a subclass, a hook, a module from outside torch and atarilab, or a pass that reads values.
    """
    graphs: weakref.WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], _Graph]] = weakref.WeakKeyDictionary()

    def call(network: nn.Module, *inputs: Any, **named: Any) -> Any:
        key = None if named else _key(inputs)
        if key is None:
            return method(network, *inputs, **named)
        own = graphs.get(network) or graphs.setdefault(network, {})
        if key not in own and len(own) < _MOST_GRAPHS:
            own[key] = _Graph(method)
        return own[key](network, inputs) if key in own else method(network, *inputs)

    call.__code__ = call.__code__.replace(co_name=method.__name__)  # torch.compile limits recompiles by code object
    return cast(Method, functools.wraps(method)(call))


_may_replay = contextvars.ContextVar("may_replay", default=True)


@contextlib.contextmanager
def _all_in_python() -> Iterator[None]:
    """One graphed method may call another, and an audit must run the Python of both."""
    token = _may_replay.set(False)
    try:
        yield
    finally:
        _may_replay.reset(token)


def _key(inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that the kernels' choices depend on, outside the network. None if no graph may be used."""
    if torch.is_grad_enabled() or not (switch.enabled and switch.is_eager() and _may_replay.get()):
        return None
    if torch.is_inference_mode_enabled():  # there, an operation such as `narrow` reads a tensor's values unseen
        return None
    is_watched = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    if is_watched or profiler._is_profiler_enabled or not all(map(_can_be_copied, inputs)):
        return None
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    modes = autocast, torch._C._get_mkldnn_enabled(), id(rounded.in_use)
    return threading.get_ident(), modes, *_describe(inputs)  # threads cannot share a graph's memory


def _can_be_copied(value: Any) -> bool:
    """MKL rounds a product differently if a factor is not aligned, and a copy always is."""
    if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided:
        return value is None
    return not value.is_floating_point() or value.data_ptr() % _ALIGNMENT == 0


def _describe(inputs: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]


def _is_known(network: nn.Module, method: Callable[..., Any]) -> bool:
    kind = type(network)
    if (kind.__module__, kind.__qualname__) != (method.__module__, method.__qualname__.rpartition(".")[0]):
        return False
    modules = list(network.modules())
    foreign = [module for module in modules if not type(module).__module__.startswith(("torch.nn.", "atarilab."))]
    return all(type(module) is kind for module in foreign) and all(switch.is_exactly(m, type(m)) for m in modules)


def _copy(results: Any) -> Any:
    """Of tensors, or of tuples of them. The next replay overwrites the originals."""
    if isinstance(results, Tensor):
        return results.clone()
    if isinstance(results, tuple):
        return tuple.__new__(type(results), map(_copy, results))
    if results is not None:
        raise recording.UnrecordableError(f"it returns a {type(results).__name__}")
    return None


def _are_equal(results: Any, expected: Any) -> bool:
    ours, theirs = ([leaf for leaf in _pytree.tree_leaves(tree) if leaf is not None] for tree in (results, expected))
    if [(leaf.shape, leaf.dtype) for leaf in ours] != [(leaf.shape, leaf.dtype) for leaf in theirs]:
        return False
    return all(a.allclose(b, rtol=0, atol=0, equal_nan=True) for a, b in zip(ours, theirs, strict=True))


class _Recorded(NamedTuple):
    snapshot: snapshots.Snapshot
    """Of the network. The steps are right for as long as it holds."""
    inputs: list[Tensor | None]
    steps: list[recording.Step]
    results: Any
    draws: bool

    def replay(self, inputs: Sequence[Tensor | None]) -> Any:
        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            buffers.refill(self.inputs, inputs)
            for step in self.steps:
                step()
            return _copy(self.results)


class _Graph:
    """One method of one network, for one kind of inputs."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self._copies = rounded.in_use  # holding them keeps their id, which is in the key, from being reused
        self._calls = 0
        self._patience: float = _PLAIN_CALLS
        """The calls before the next recording. It doubles until one lasts, so a changing network costs little."""
        self._recorded: _Recorded | None = None

    def __call__(self, network: nn.Module, inputs: Sequence[Tensor | None]) -> Any:
        if self._recorded and not self._recorded.snapshot.holds():
            self._recorded = None
            self._calls = 0
        self._calls += 1
        if self._recorded is None:
            return self._method(network, *inputs) if self._calls < self._patience else self._record(network, inputs)
        if self._calls % _AUDIT_GAP:
            return self._recorded.replay(inputs)
        results, agrees = self._audit(network, self._recorded, inputs)
        self._patience = _PLAIN_CALLS
        if not agrees:
            self._recorded = None
            self._patience = math.inf
            note(
                f"{self._method.__qualname__} depends on a value outside its network, and some calls have used an old"
                " one. It runs as Python from here on. Keep that value in the module, or remove @graphed."
            )
        return results

    @_all_in_python()
    def _audit(self, network: nn.Module, recorded: _Recorded, inputs: Sequence[Tensor | None]) -> tuple[Any, bool]:
        """The results of the Python, and whether a replay from the same state of the generator does just the same."""
        with torch.random.fork_rng(devices=[], enabled=recorded.draws):
            replayed = recorded.replay(inputs)
            state_after = torch.get_rng_state()
        results = self._method(network, *inputs)
        drew_otherwise = recorded.draws and not state_after.equal(torch.get_rng_state())
        return results, _are_equal(replayed, results) and not drew_otherwise

    @_all_in_python()
    def _record(self, network: nn.Module, inputs: Sequence[Tensor | None]) -> Any:
        """A plain call. If that changes no state, further ones are recorded and audited, and then undone."""
        self._calls = 0
        self._patience *= 2
        if not _is_known(network, self._method):
            return self._method(network, *inputs)
        try:
            before = snapshots.Snapshot(network)
            state = snapshots.unrecorded_state(network)
        except (recording.UnrecordableError, RuntimeError):
            return self._method(network, *inputs)
        results = self._method(network, *inputs)
        with contextlib.suppress(Exception):  # the plain call worked, so training can go on
            if state == snapshots.unrecorded_state(network):
                self._recorded = self._try_recording(network, inputs, before.replaced_tensors())
        return results

    def _try_recording(
        self, network: nn.Module, inputs: Sequence[Tensor | None], assigned: list[snapshots.Attribute]
    ) -> _Recorded | None:
        """`assigned` are the attributes in which the pass leaves tensors, such as a noisy layer's last noise."""
        snapshot = snapshots.Snapshot(network, ignored=assigned)
        static = [_copy(tensor) for tensor in inputs]
        if _describe(static) != _describe(inputs):  # a slice with gaps, which a kernel may sum in another order
            return None
        readable = [tensor for tensor in (*static, *snapshot.tensors) if tensor is not None]
        earlier = {table[key].data_ptr() for table, key in assigned}
        try:
            results, steps, draws = recording.record(lambda: self._method(network, *static), readable)
            if snapshot.replaced_tensors():  # it keeps an input, which the plain call was given a second time
                return None
            if any(table[key].data_ptr() in earlier for table, key in assigned):  # handed on from call to call
                return None
            recorded = _Recorded(snapshot, static, [*steps, snapshots.assigner(assigned)], results, draws)
            with torch.random.fork_rng(devices=[], enabled=draws):
                _, agrees = self._audit(network, recorded, inputs)
        finally:
            snapshot.restore()  # a refusal may have stopped the pass half way
        return recorded if agrees else None
