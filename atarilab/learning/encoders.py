"""Encoders: from a batch of observations to flat features. Their sizes follow from the input's shape."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from atarilab.errors import UsageError, note
from atarilab.kernels import patches
from atarilab.kernels.dense import Linear
from atarilab.learning.normalisers import ObsNormaliser

CONVOLUTIONS = {
    # (filters, kernel, stride) of each layer
    "rnd": ((32, 8, 4), (64, 4, 2), (64, 4, 1)),  # the policy in the code of Burda et al. (2018)
    "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),  # Mnih et al. (2015)
    "small": ((16, 8, 4), (32, 4, 2)),  # Mnih et al. (2016)
    "der": ((32, 5, 5), (64, 5, 5)),  # van Hasselt et al. (2019)
    "tiny": ((16, 3, 2), (16, 3, 2)),  # the maze of Rashid et al. (2020)
}
_VECTOR_FEATURES = 256
_SMALLEST_SHARED_BATCH = 16  # below this, finding repeated patches costs more than it saves


class ConvEncoder(nn.Module):
    """Unpadded convolutions, each followed by a (leaky) ReLU. It reads bytes, and scales them to [0, 1]."""

    def __init__(self, shape: Sequence[int], layers: Sequence[tuple[int, int, int]], slope: float = 0.0) -> None:
        super().__init__()
        self.slope = slope
        self.share_patches = True
        self.convs = nn.ModuleList()
        channels, height, width = shape
        for filters, kernel, stride in layers:
            if min(height, width) < kernel:
                raise UsageError(f"{shape[1]}x{shape[2]} frames are too small for any encoder. Raise --frame-size.")
            self.convs.append(nn.Conv2d(channels, filters, kernel, stride))
            channels = filters
            height = (height - kernel) // stride + 1
            width = (width - kernel) // stride + 1
        self.num_features = channels * height * width

    def forward(self, images: Tensor, obs_normaliser: ObsNormaliser | None = None) -> Tensor:
        """[B, C, H, W] -> [B, num_features]. A `obs_normaliser` takes the place of the scaling."""
        convs = [conv for conv in self.convs if isinstance(conv, nn.Conv2d)]
        shared = patches.convolve(images, convs, self._activate, obs_normaliser) if self._can_share(images) else None
        if shared is None:
            x = (obs_normaliser(images) if obs_normaliser else images).contiguous(memory_format=torch.channels_last)
            x = _first_convolution(x.to(convs[0].weight.dtype), convs[0], 1.0 if obs_normaliser else 1 / 255)
            shared = self._activate(x), 1
        x, depth = shared
        for conv in convs[depth:]:
            x = self._activate(conv(x))
        return x.permute(0, 2, 3, 1).flatten(1)  # no copy, as the maps are channels-last

    def _can_share(self, images: Tensor) -> bool:
        plain = images.is_cpu and not (images.requires_grad or torch.compiler.is_compiling())
        return self.share_patches and plain and len(images) >= _SMALLEST_SHARED_BATCH

    def _activate(self, x: Tensor) -> Tensor:
        return F.leaky_relu_(x, self.slope) if self.slope else F.relu_(x)


def _first_convolution(x: Tensor, conv: nn.Conv2d, scale: float) -> Tensor:
    weight = conv.weight * scale
    stride = conv.stride[0]
    if x.shape[1] == 1 and all(side % stride == 0 for side in (*x.shape[2:], conv.kernel_size[0])):
        # The weight gradient of a one-channel convolution is six times slower than that of this equal one.
        x = F.pixel_unshuffle(x, stride).contiguous(memory_format=torch.channels_last)
        weight = F.pixel_unshuffle(weight, stride)
        stride = 1
    return F.conv2d(x, weight, conv.bias, stride)


class _ResidualUnit(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (spectral_norm(nn.Conv2d(channels, channels, 3, padding=1)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu_())


class ImpalaEncoder(nn.Module):
    """Impala's residual blocks as in Beyond The Rainbow: twice as wide, spectrally normalised, and pooled to 6x6."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise((shape[0], 32, 64, 64)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [_ResidualUnit(after), _ResidualUnit(after)]
        self.layers = nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveMaxPool2d(6))
        self.num_features = 64 * 6 * 6

    def forward(self, images: Tensor, obs_normaliser: ObsNormaliser | None = None) -> Tensor:
        """[B, C, H, W] -> [B, num_features]."""
        x = (obs_normaliser(images) if obs_normaliser else images / 255).contiguous(memory_format=torch.channels_last)
        return self.layers(x).permute(0, 2, 3, 1).flatten(1)


class VectorEncoder(nn.Module):
    """One dense layer, in the place of the convolutions."""

    def __init__(self, size: int, slope: float = 0.0) -> None:
        super().__init__()
        self.slope = slope
        self.num_features = _VECTOR_FEATURES
        self.linear = Linear(size, self.num_features)

    def forward(self, vectors: Tensor, obs_normaliser: ObsNormaliser | None = None) -> Tensor:
        """[B, D] -> [B, num_features]."""
        return F.leaky_relu(self.linear(obs_normaliser(vectors) if obs_normaliser else vectors), self.slope)


Encoder = ConvEncoder | ImpalaEncoder | VectorEncoder


class Network(nn.Module):
    """An encoder, then more layers."""

    def __init__(self, encoder: Encoder, *rest: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.rest = nn.Sequential(*rest)

    def forward(self, obs: Tensor, obs_normaliser: ObsNormaliser | None = None) -> Tensor:
        return self.rest(self.encoder(obs, obs_normaliser))


def fitting(name: str, shape: Sequence[int]) -> str:
    """`name`, or "tiny" for images that its convolutions would leave nothing of."""
    least = 1
    for _, kernel, stride in reversed(CONVOLUTIONS.get(name, ())):
        least = (least - 1) * stride + kernel
    return "tiny" if len(shape) == 3 and min(shape[1:]) < least else name


def build(name: str, shape: Sequence[int], slope: float = 0.0) -> Encoder:
    """The encoder `fitting(name, shape)` for images, or a dense one for vectors."""
    if len(shape) == 1:
        return VectorEncoder(shape[0], slope)
    if fitting(name, shape) != name:
        note(f"{shape[1]}x{shape[2]} frames are too small for the {name} encoder, so the tiny one is used.")
        name = "tiny"
    return ImpalaEncoder(shape) if name == "impala" else ConvEncoder(shape, CONVOLUTIONS[name], slope)
