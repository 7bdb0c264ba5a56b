"""The encoders as release 0.1.0 built them, from a table in the package. Today's are in models.py."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from atarilab.compat import formats
from atarilab.learning import encoders
from atarilab.learning.layers import ResidualBlock

Sizes = Sequence[tuple[int, int, int]]
"""(filters, kernel, stride) of each layer."""

_tables_of_models: list[dict[str, Callable[[int], nn.Module]]] = []


def _convolutions(sizes: Sizes, channels: int, slope: float = 0.0) -> nn.Sequential:
    stack = nn.Sequential()
    for filters, kernel, stride in sizes:
        stack.append(nn.Conv2d(channels, filters, kernel, stride))
        stack.append(nn.LeakyReLU(slope) if slope else nn.ReLU())
        channels = filters
    return stack


def _impala(channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((channels, 32, 64, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
        layers += [ResidualBlock(after), ResidualBlock(after)]
    return nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveMaxPool2d(6))


class _Table(dict[str, Sizes]):
    """An entry that a user sets here reaches the networks of models.py, as it did."""

    def __init__(self, **released: Sizes) -> None:
        super().__init__(released)
        self.added: dict[str, Callable[[int], nn.Module]] = {}

    def __setitem__(self, name: str, sizes: Sizes) -> None:
        super().__setitem__(name, sizes)
        self.added[name] = functools.partial(_convolutions, sizes)
        for table in _tables_of_models:
            table.update(self.added)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, sizes in dict(*args, **kwargs).items():
            self[name] = sizes


CONVOLUTIONS = _Table(
    rnd=((32, 8, 4), (64, 4, 2), (64, 4, 1)),
    nature=((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    small=((16, 8, 4), (32, 4, 2)),
    der=((32, 5, 5), (64, 5, 5)),
    tiny=((16, 3, 2), (16, 3, 2)),
)


class ConvEncoder(encoders.ImageEncoder):
    """Unpadded convolutions, each followed by a (leaky) ReLU."""

    def __init__(self, shape: Sequence[int], layers: Sizes, slope: float = 0.0) -> None:
        super().__init__(_convolutions(layers, shape[0], slope), shape)


class ImpalaEncoder(encoders.ImageEncoder):
    """Impala's residual blocks."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(_impala(shape[0]), shape)


def fitting(name: str, shape: Sequence[int]) -> str:
    """`name`, or "tiny" for images that its convolutions would leave nothing of."""
    least = 1
    for _, kernel, stride in reversed(CONVOLUTIONS.get(name, ())):
        least = (least - 1) * stride + kernel
    return "tiny" if len(shape) == 3 and min(shape[1:]) < least else name


def build(name: str, shape: Sequence[int], slope: float = 0.0, pad_frames: str = "off") -> encoders.Encoder:
    """The encoder `fitting(name, shape)` for images, or a dense one for vectors."""
    table: dict[str, Callable[[int], nn.Module]] = {"impala": _impala}
    table |= {known: functools.partial(_convolutions, sizes) for known, sizes in CONVOLUTIONS.items()}
    for table_of_models in _tables_of_models:  # so that --bonus-encoder's choices are those of a user's own bonus too
        table = table_of_models | table
    encoder = encoders.from_table(table, name, shape, 0.0 if name == "impala" else slope, pad_frames)
    if isinstance(encoder, encoders.ImageEncoder):
        encoder.__class__ = ImpalaEncoder if name == "impala" else ConvEncoder
    return encoder


def adapt_models(namespace: dict[str, Any]) -> None:
    _tables_of_models.append(namespace["ENCODERS"])
    namespace["ENCODERS"].update(CONVOLUTIONS.added)
    formats.accept_whitener(namespace["ActorCritic"])
