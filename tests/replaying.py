"""A stand-in for CUDA graphs on the CPU. It replays recorded operations on the same memory, with no Python."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from atarilab.kernels import convolutions, dense
from atarilab.learning import graphs, optimisers


class Launches(TorchDispatchMode):
    """Counts what would be launched on a GPU: each operation that is no mere view, and each replay as one."""

    count = 0
    paused = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        Launches.count += not (Launches.paused or func.is_view or func.namespace == "profiler")
        return func(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.just_ran = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.namespace != "profiler":
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        if self.just_ran:  # a real capture does no work, but this one had to
            self.just_ran = False
            return
        Launches.count += 1
        with mock.patch.object(Launches, "paused", True):
            for func, args, kwargs, result in self.calls:
                for kept, fresh in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(kept, torch.Tensor) and kept.data_ptr() != fresh.data_ptr():
                        kept.data.copy_(fresh)


class Recorder:
    waited = False

    def run(self, work):
        return work()

    def capture(self, work):
        with Tape() as tape:
            results = work()
        return results, tape.replay


@contextlib.contextmanager
def like_a_gpu(recorder=Recorder):
    """The CPU takes the paths that a GPU takes. With no `recorder`, it has no graphs."""
    with (
        mock.patch.dict(graphs.RECORDERS, {"cpu": recorder} if recorder else {}),
        mock.patch.object(convolutions, "SMALLEST_SHARED_BATCH", 2**62),
        mock.patch.object(convolutions, "_SHORTEST_SHARED_SEGMENT", 2**62),
        mock.patch.object(dense, "_LEAST_PRODUCTS", 2**62),
        mock.patch.object(dense, "_LARGE_WEIGHT", 2**62),
        mock.patch.object(optimisers, "switch", mock.Mock(enabled=False)),
    ):
        yield
