"""Encoders: from a batch of observations to flat features. The layers themselves are in models.py."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atarilab.environments import layouts
from atarilab.errors import UsageError, note, suggest
from atarilab.kernels import convolutions, patches, switch
from atarilab.kernels.dense import Linear
from atarilab.learning import coverage
from atarilab.learning.normalisers import ObsNormaliser

_VECTOR_FEATURES = 256
_UNPADDED_IN_PAPERS = {("der", 84, 84), ("tiny", 24, 24)}  # they read 75 and 23 rows and columns

Table = Mapping[str, Callable[[int], nn.Module]]
"""For each name, what makes the layers for frames with so many channels."""


class ImageEncoder(nn.Module):
    """Scales frames of bytes to [0, 1], runs `layers` on them, and flattens the result.

    With `pad`, frames gain as many zeros below and on the right as `layers` need to read every pixel.
    """

    def __init__(self, layers: nn.Module, shape: Sequence[int], pad: bool = False) -> None:
        super().__init__()
        self.layers = layers
        self.shape = tuple(shape)
        self.share_patches = True
        self.multiply_lone_frames = False
        self.learns_from_segments = False
        self.table_entry: Callable[[int], nn.Module] | None = None
        """What made the layers, if they came from a table."""
        coverage.output_size(layers, shape)  # layers that cannot take these frames fail here
        rows, columns = coverage.padding(layers, shape) if pad else (0, 0)
        self.padding = (0, columns, 0, rows) if rows or columns else None
        """As `torch.nn.functional.pad` takes it."""
        self.padded_shape = (shape[0], shape[1] + rows, shape[2] + columns)
        self.num_features = coverage.output_size(layers, self.padded_shape)
        self.extent = coverage.extent(layers, self.padded_shape)
        """The rows and columns that are read."""

    def forward(self, images: Tensor, obs_normaliser: ObsNormaliser | None = None) -> Tensor:
        """[B, C, H, W] -> [B, num_features]. An `obs_normaliser` takes the place of the scaling."""
        convs, slope = convolutions.known_prefix(self.layers)
        if convs:
            x = self._fast_prefix(images, obs_normaliser, convs, slope)
            for layer in list(self.layers)[2 * len(convs) :]:  # type: ignore[call-overload]
                x = layer(x)
        else:
            x = self.layers(self._padded(obs_normaliser(images) if obs_normaliser else images / 255))
        return (x.permute(0, 2, 3, 1) if x.dim() == 4 else x).flatten(1)  # no copy, as the maps are channels-last

    def _padded(self, images: Tensor) -> Tensor:
        images = F.pad(images, self.padding) if self.padding else images
        return images.contiguous(memory_format=torch.channels_last)

    def _fast_prefix(
        self, images: Tensor, obs_normaliser: ObsNormaliser | None, convs: list[nn.Conv2d], slope: float
    ) -> Tensor:
        activation = convolutions.activation(slope)
        known_normaliser = obs_normaliser is None or switch.is_exactly(obs_normaliser, ObsNormaliser)
        shared = None
        may_share = self.share_patches and known_normaliser
        if may_share and convolutions.can_share_patches(images, self.learns_from_segments):
            by_pixel: patches.PixelNormaliser | None = obs_normaliser
            if obs_normaliser and self.padding:
                by_pixel = convolutions.Padded(obs_normaliser, self.padding)
            shared = patches.convolve(images, convs, activation, by_pixel, self.padding)
        if shared is None:
            x = self._padded(obs_normaliser(images) if obs_normaliser else images).to(convs[0].weight.dtype)
            scale = 1.0 if obs_normaliser else 1 / 255
            if self.multiply_lone_frames and convolutions.is_lone(x):
                for conv in convs:
                    x = activation(convolutions.lone_convolution(x, conv, scale))
                    scale = 1.0
                return x
            shared = activation(convolutions.first_convolution(x, convs[0], scale)), 1
        x, depth = shared
        for conv in convs[depth:]:
            x = activation(conv(x))
        return x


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


class MixedEncoder(nn.Module):
    """Convolutions for each image of an observation and a dense layer for its vector, their features side by side."""

    def __init__(self, layout: layouts.Layout, images: Sequence["Encoder"], vector: "Encoder | None") -> None:
        super().__init__()
        self.layout = layout
        self.images = nn.ModuleList(images)
        self.vector = vector
        self.already_scaled = nn.Identity()
        self.num_features: int = sum(encoder.num_features for encoder in [*images, vector] if encoder is not None)

    def forward(self, obs: Tensor, obs_normaliser: ObsNormaliser | None = None) -> Tensor:
        """[B, entries] -> [B, num_features]."""
        images, vector = layouts.split(self.layout, obs_normaliser(obs) if obs_normaliser else obs)
        features = [encoder(image, self.already_scaled) for encoder, image in zip(self.images, images, strict=True)]
        if self.vector is not None:
            features.append(self.vector(vector))
        return torch.cat(features, 1)


Encoder = ImageEncoder | VectorEncoder | MixedEncoder


class Network(nn.Module):
    """An encoder, then more layers."""

    def __init__(self, encoder: Encoder, *rest: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.rest = nn.Sequential(*rest)

    def forward(self, obs: Tensor, obs_normaliser: ObsNormaliser | None = None) -> Tensor:
        return self.rest(self.encoder(obs, obs_normaliser))


def for_one_game(encoder: Encoder, segments: bool = False) -> Encoder:
    """`encoder`, made faster for an agent that acts on one frame at a time. Such a frame then rounds differently.

    With `segments`, the agent also learns from a few consecutive frames at a time.
    """
    for module in encoder.modules():
        if isinstance(module, ImageEncoder):
            module.multiply_lone_frames = True
            module.learns_from_segments = segments
    return encoder


def _make_leaky(layers: nn.Module, slope: float) -> None:
    for parent in list(layers.modules()):
        for name, child in parent._modules.items():
            if type(child) is nn.ReLU:
                parent._modules[name] = nn.LeakyReLU(slope)


def mixed(layout: layouts.Layout, shape: Sequence[int], make_part: Callable[[Sequence[int]], Encoder]) -> MixedEncoder:
    """For observations of this `layout`. `make_part` makes an encoder for the shape of one image, or of the vector."""
    depth = layouts.stack_depth(layout, shape)
    images = [make_part((depth * channels, *sides)) for channels, *sides in layout["image_shapes"]]
    vector = make_part((depth * layout["vector_size"],)) if layout["vector_size"] else None
    return MixedEncoder(layout, images, vector)


def from_table(table: Table, name: str, shape: Sequence[int], slope: float, pad_frames: str) -> Encoder:
    """The encoder `name` for images, or a dense one for vectors. A `slope` makes its ReLUs leaky.

    Images that it would leave nothing of get the table's "tiny", with a note.
    """
    if name not in table:
        raise UsageError(f"models.py has no encoder {name!r}.{suggest(name, table)} It has {', '.join(table)}.")
    if len(shape) == 1:
        return VectorEncoder(shape[0], slope)
    size = f"{shape[1]}x{shape[2]}"
    pad = pad_frames == "on" or (pad_frames == "auto" and (name, *shape[1:]) not in _UNPADDED_IN_PAPERS)
    random_state = torch.get_rng_state()
    layers = table[name](shape[0])
    if slope:
        _make_leaky(layers, slope)
    try:
        made = ImageEncoder(layers, shape, pad)
        made.table_entry = getattr(table[name], "func", table[name])  # of a functools.partial
        return made
    except coverage.TooSmallError:
        if name == "tiny":
            raise UsageError(f"{size} frames are too small for any encoder. Raise --frame-size.") from None
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"the {name} encoder cannot read {size} frames: {cause}. Mend its layers.") from None
    torch.set_rng_state(random_state)  # the layers that were thrown away leave no trace
    encoder = from_table(table, "tiny", shape, slope, pad_frames)
    note(f"{size} frames are too small for the {name} encoder, so the tiny one is used.")
    return encoder
