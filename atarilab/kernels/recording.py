"""Recording a pass on the CPU as a list of calls that write into fixed memory.

As the memory is fixed, a view needs no call at all. On one observation, views and Python take longer than arithmetic.
"""

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from atarilab.kernels import switch
from atarilab.kernels.buffers import address

Step = Callable[[], object]

_MOST_BYTES = 2**23  # a larger pass is bound by its arithmetic

# Torch's function of the same name takes each one's arguments, and `out`.
_WITH_OUT = {"abs", "add", "addcmul", "addmm", "cat", "clamp_min", "div", "exp", "mm", "mul", "rsqrt", "sub"}
_WITH_OUT |= {"_log_softmax", "sigmoid", "tanh"}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
# On a CPU, these read a tensor's values, or change its `.data` or another field, without any operation.
_UNSEEN = {"numpy", "tolist", "tensor_split", "__array__", "__dlpack__", "__repr__", "__format__"}
_UNSEEN |= {"__set__", "requires_grad_"}


class UnrecordableError(Exception):
    """The pass does something that a list of calls cannot repeat."""


class Recording(NamedTuple):
    """Of one pass."""

    results: Any
    steps: list[Step]
    """They fill in the results again, and must run outside autocast."""
    draws: bool
    """Whether it uses torch's generator. If not, leave that alone: another thread may be drawing from it."""


class _RefusingUnseenCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _UNSEEN:
            raise UnrecordableError(f"it calls {func.__name__}")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, readable: Iterable[Tensor]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.draws = False
        self.readable = {address(tensor) for tensor in readable}
        self._made: dict[int, int] = {}
        """For the address of each result, its bytes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would import its compiler to say so, which takes a second."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = _pytree.tree_leaves((args, kwargs))
        used = {address(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
        if _UNREPEATABLE.intersection(func.tags) or any(isinstance(leaf, torch.Generator) for leaf in leaves):
            raise UnrecordableError(f"it calls {func}")
        if used - self.readable - self._made.keys():
            raise UnrecordableError(f"{func} reads a tensor that may be replaced")
        in_place = func._schema.is_mutable
        if in_place and not (func.overloadpacket.__name__.endswith("_") and self._was_made(args[0])):
            raise UnrecordableError(f"{func} changes a tensor from outside")
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        result = func(*args, **kwargs)
        results = _pytree.tree_leaves(result)
        is_view = all(isinstance(leaf, Tensor) and address(leaf) in used for leaf in results)
        if in_place:
            self._add(functools.partial(func._op, *args, **kwargs))
        elif not is_view:
            self._keep(result)
            self._add(_writing_into(result, func, args, kwargs))
        return result

    def _was_made(self, value: Any) -> bool:
        return isinstance(value, Tensor) and address(value) in self._made

    def _keep(self, result: Any) -> None:
        if not (isinstance(result, Tensor) and result.is_cpu):
            raise UnrecordableError("an operation does not give one tensor on the CPU")
        self._made[address(result)] = result.untyped_storage().nbytes()
        if sum(self._made.values()) > _MOST_BYTES:
            raise UnrecordableError("it is too large")

    def _add(self, step: Step) -> None:
        self.steps.append(step if torch._C._get_mkldnn_enabled() else functools.partial(switch.without_onednn, step))


def _writing_into(result: Tensor, func: Any, args: Any, kwargs: Any) -> Step:
    name = func.overloadpacket.__name__
    if name in ("clone", "_to_copy"):
        return functools.partial(result.copy_, args[0])
    if name == "randn":
        return result.normal_
    if name == "relu":
        return functools.partial(torch.clamp_min, args[0], 0, out=result)
    if name in _WITH_OUT:
        return functools.partial(getattr(torch, name), *args, **kwargs, out=result)
    return lambda: result.copy_(func._op(*args, **kwargs))


_recorder = contextvars.ContextVar[_Recorder | None]("recorder", default=None)


def record(work: Callable[[], Any], readable: Iterable[Tensor]) -> Recording:
    """Runs `work`, which needs no gradient, and undoes its draws from torch's generator.

    It may read the memory of `readable` tensors, and change none but its own.
    """
    generator_state = torch.get_rng_state()
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # or a weight's conversion might not be among the steps
    recorder = _Recorder(readable)
    token = _recorder.set(recorder)
    try:
        with _RefusingUnseenCalls(), recorder:
            return Recording(work(), recorder.steps, recorder.draws)
    finally:
        _recorder.reset(token)
        if recorder.draws:
            torch.set_rng_state(generator_state)
        torch.set_autocast_cache_enabled(was_caching)


def renewed(update: Callable[[], Tensor]) -> Tensor:
    """`update()`, which brings one fixed tensor up to date and returns it. A recording will call it again."""
    tensor = update()
    if recorder := _recorder.get():
        recorder.steps.append(update)
        recorder.readable.add(address(tensor))
    return tensor
