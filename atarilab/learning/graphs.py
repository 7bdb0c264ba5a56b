"""Replaying a whole update as one CUDA graph, which saves launching its hundreds of small kernels one by one."""

from collections.abc import Callable

import torch
from torch import Tensor

_EAGER_CALLS = 3  # these make the optimiser's state and let cuDNN choose its kernels, which a capture cannot do


class Captured:
    """Calls `function`, whose tensor arguments must keep their shapes. Each call overwrites the previous results."""

    def __init__(self, function: Callable[..., dict[str, Tensor]]) -> None:
        self._function = function
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[Tensor | None] = []
        self._outputs: dict[str, Tensor] = {}

    def __call__(self, *inputs: Tensor | None) -> dict[str, Tensor]:
        self._calls += 1
        if self._calls <= _EAGER_CALLS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                outputs = self._function(*inputs)
            torch.cuda.synchronize()
            return outputs
        if not self._inputs:
            self._inputs = [None if tensor is None else tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream):  # records the work without doing it
                self._outputs = self._function(*self._inputs)
        for static, tensor in zip(self._inputs, inputs, strict=True):
            if static is not None and tensor is not None:
                static.copy_(tensor)
        self._graph.replay()
        return dict(self._outputs)
