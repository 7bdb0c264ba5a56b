"""Replaying a function as one CUDA graph, which saves launching its hundreds of small kernels one by one.

A replay runs no Python. So a function is captured only if it stays on the device, and it is audited afterwards: now and
then it runs as Python again, and if it then asks for other operations, numbers or tensors, its graph is dropped.
"""

import contextlib
import dataclasses
import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atarilab.errors import note
from atarilab.kernels import buffers, switch
from atarilab.learning import tracing

_EAGER_CALLS = 3  # these make the optimiser's state and let cuDNN choose its kernels, which a capture cannot do
_FIRST_AUDIT = 32
_LONGEST_AUDIT_GAP = 1024  # calls
_MOST_SHAPES = 4  # each graph holds its activations' memory for good


class CudaRecorder:
    """Runs and captures work on a stream of its own, as CUDA requires."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self.waited = False
        """Whether the work that was run last made the host wait for the device. That would spoil a capture."""

    def run(self, work: Callable[[], Any]) -> Any:
        """Does `work`, in order with what the device did before and does next."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
            warnings.simplefilter("always")
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
            stack.enter_context(torch.cuda.stream(self._stream))
            results = work()
        torch.cuda.current_stream().wait_stream(self._stream)
        self.waited = any("called a synchronizing" in str(warning.message) for warning in caught)
        for warning in caught:
            if "ynchroniz" not in str(warning.message):
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        return results

    def capture(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Records `work` without doing it. Returns its results, which each call of the second value fills in."""
        try:
            return self._capture(work)
        except RuntimeError:
            # A failed capture leaves the random generator in its capturing state, and a sound one takes it out.
            self._stream = torch.cuda.Stream()
            with contextlib.suppress(RuntimeError):
                self._capture(lambda: torch.zeros(1, device="cuda"))
            raise

    def _capture(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with contextlib.ExitStack() as stack:
            gc.collect()
            if gc.isenabled():  # an earlier agent's graph must not be destroyed meanwhile
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(torch.cuda.stream(self._stream))  # restores the stream even if the capture fails
            # Only this thread's calls count, and not those of NCCL's watchdog.
            stack.enter_context(torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"))
            results = work()
        return results, graph.replay


RECORDERS: dict[str, Callable[[], Any]] = {"cuda": CudaRecorder}
"""The kinds of device that can replay work."""


def applies(device: torch.device) -> bool:
    """Whether graphs can be used now. Under --no-fast-kernels or --deterministic they are not."""
    return device.type in RECORDERS and switch.enabled and not torch.are_deterministic_algorithms_enabled()


@dataclasses.dataclass
class _Graph:
    """For arguments of one set of shapes."""

    inputs: list[Tensor | None]
    calls: int = 0
    next_audit: int = _FIRST_AUDIT
    trace: tracing.Trace | None = None
    replay: Callable[[], None] | None = None
    results: Any = None


class Captured:
    """Calls `function` on static copies of its arguments, which are tensors or None, on any device.

    With `capture`, a GPU replays it as a graph, and each call may overwrite the results of the one before.
    A `compiled` function cannot be traced, so it is not audited.
    """

    def __init__(
        self, function: Callable[..., Any], name: str = "the update", capture: bool = True, compiled: bool = False
    ) -> None:
        self._function = function
        self._name = name
        self._capture = capture
        self._compiled = compiled
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._recorder: Any = None

    @property
    def is_replaying(self) -> bool:
        """Whether a graph has been captured, and is still in use."""
        return self._capture and any(graph.replay for graph in self._graphs.values())

    def __call__(self, *inputs: Tensor | None) -> Any:
        shapes = tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in inputs)
        device = next(tensor.device for tensor in inputs if tensor is not None)
        graph = self._graphs.get(shapes)
        if graph is not None:
            buffers.refill(graph.inputs, inputs)
        elif len(self._graphs) < _MOST_SHAPES:
            graph = _Graph([None if tensor is None else tensor.clone() for tensor in inputs])
            self._graphs[shapes] = graph
        else:
            if self._capture and applies(device):
                self._give_up("the shapes of its inputs vary")
            return self._function(*inputs)
        work = functools.partial(self._function, *graph.inputs)
        if not (self._capture and applies(device)):
            return work()
        self._recorder = self._recorder or RECORDERS[device.type]()
        return self._run_or_replay(graph, work, device)

    def _run_or_replay(self, graph: _Graph, work: Callable[[], Any], device: torch.device) -> Any:
        graph.calls += 1
        if graph.calls in (_EAGER_CALLS - 1, _EAGER_CALLS, graph.next_audit) and not self._compiled:
            return self._audit(graph, work, device)
        if graph.calls <= _EAGER_CALLS:
            return self._recorder.run(work)
        if graph.replay is None:
            self._try_capture(graph, work)
        if graph.replay is None:
            return work()
        graph.replay()
        return graph.results

    def _try_capture(self, graph: _Graph, work: Callable[[], Any]) -> None:
        if self._recorder.waited:
            self._give_up("it waits for the device")
            return
        try:
            graph.results, graph.replay = self._recorder.capture(work)
        except RuntimeError as error:
            first_error = error.__context__ or error  # ending a spoilt capture raises too
            self._give_up(f"its capture failed: {str(first_error).splitlines()[0][:160]}")

    def _audit(self, graph: _Graph, work: Callable[[], Any], device: torch.device) -> Any:
        results, trace = self._recorder.run(lambda: tracing.traced(work, device))
        graph.trace = graph.trace or trace
        stale = ". The latest calls used an old one" if graph.replay else ""
        if trace.obstacle:
            self._give_up(trace.obstacle)
        elif trace.operations != graph.trace.operations:
            self._give_up(f"it depends on a Python value that changes{stale}. Keep that in a tensor")
        elif trace.outside.keys() != graph.trace.outside.keys():
            self._give_up(f"it uses a tensor that is replaced by a new one{stale}. Change that in place")
        if graph.calls == graph.next_audit:
            graph.next_audit += min(graph.calls, _LONGEST_AUDIT_GAP)
        return results

    def _give_up(self, cause: str) -> None:
        self._capture = False
        for graph in self._graphs.values():
            graph.replay = None
            graph.results = None
        note(f"{self._name} runs without a CUDA graph from here on, as {cause}.")
