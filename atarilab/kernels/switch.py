"""When a fast kernel may stand in for a module, and the switch that turns them all off."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

enabled = True


@contextlib.contextmanager
def fast_kernels(on: bool) -> Iterator[None]:
    """Inside this block, the fast kernels are on or off."""
    global enabled
    before = enabled
    enabled = on
    try:
        yield
    finally:
        enabled = before


def without_onednn(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, by torch's own kernels."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return function(*arguments)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def is_exactly(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether calling `module` runs the `forward` of one of `kinds` and nothing else: no subclass, and no hook."""
    if type(module) not in kinds or "forward" in vars(module):
        return False
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_eager() -> bool:
    """False under torch.compile, tracing, torch.func and forward-mode AD, which cannot follow the kernels."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0
