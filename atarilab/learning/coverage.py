"""Which pixels of a frame can reach a network's output.

A strided convolution with no padding ignores the rows and columns that do not fill its last window. The layers are
asked, not read: a NaN that is put in a pixel reaches the output if, and only if, that pixel is used.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from atarilab.errors import UsageError

_ROWS, _COLUMNS = 1, 2  # axes of a frame [C, H, W]


class TooSmallError(UsageError):
    """A convolution's input is smaller than its kernel."""


def _require_room(conv: Any, inputs: tuple[Tensor, ...]) -> None:
    if conv.padding in ((0, 0), "valid") and min(inputs[0].shape[2:]) < min(conv.kernel_size):
        raise TooSmallError("the frames are too small for the encoder's convolutions. Raise --frame-size.")


@contextlib.contextmanager
def _probing(layers: nn.Module) -> Iterator[None]:
    """In eval mode, so that no random number is drawn and no running statistic moves."""
    modes = {module: module.training for module in layers.modules()}
    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in modes:
            if isinstance(module, nn.Conv2d):
                stack.enter_context(module.register_forward_pre_hook(_require_room))
        layers.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def output_size(layers: nn.Module, shape: Sequence[int]) -> int:
    """How many numbers `layers` give for one frame. Raises TooSmallError if they would leave nothing of it."""
    with _probing(layers):
        return layers(torch.zeros(1, *shape)).numel()


def _reads(layers: nn.Module, shape: Sequence[int], axis: int, index: int) -> bool:
    frame = torch.zeros(*shape)
    frame.select(axis, index).fill_(math.nan)
    with _probing(layers):
        return bool(layers(frame[None]).isnan().any())


def extent(layers: nn.Module, shape: Sequence[int]) -> tuple[int, int]:
    """How many rows and columns `layers` read, counted from the top left."""

    def along(axis: int) -> int:
        counts = range(shape[axis], 0, -1)
        return next((count for count in counts if _reads(layers, shape, axis, count - 1)), shape[axis])

    return along(_ROWS), along(_COLUMNS)


def padding(layers: nn.Module, shape: Sequence[int]) -> tuple[int, int]:
    """The fewest rows and columns to add so that `layers` read a frame's last ones. 0 where no number would do."""

    def along(axis: int) -> int:
        for extra in range(shape[axis]):
            padded = list(shape)
            padded[axis] += extra
            with contextlib.suppress(RuntimeError):  # layers that are made for one size take no other
                if _reads(layers, padded, axis, shape[axis] - 1):
                    return extra
        return 0

    return along(_ROWS), along(_COLUMNS)
