"""Members of the package's classes that release 0.1.0 had, and that today's code does not use."""

from collections.abc import MutableSequence
from typing import Any

from torch import Tensor, nn


def _is_activation(layer: nn.Module) -> bool:
    return isinstance(layer, nn.ReLU | nn.LeakyReLU)


class Convolutions(MutableSequence[Any]):
    """`encoder.convs`: a live view of an encoder's layers, without their activations."""

    def __init__(self, layers: Any) -> None:
        self._layers = layers

    def names(self) -> list[str]:
        """Of each one, among the layers."""
        return [name for name, layer in self._layers._modules.items() if not _is_activation(layer)]

    def __len__(self) -> int:
        return len(self.names())

    def __getitem__(self, index: Any) -> Any:
        return [self._layers._modules[name] for name in self.names()][index]

    def __setitem__(self, index: Any, layer: Any) -> None:
        setattr(self._layers, self.names()[index], layer)

    def __delitem__(self, index: Any) -> None:
        del self._layers[int(self.names()[index])]

    def insert(self, index: int, layer: nn.Module) -> None:
        following = self.names()[index:]
        place = int(following[0]) if following else len(self._layers)
        if isinstance(layer, nn.Conv2d):  # an activation followed every convolution
            slope = _slope(self._layers)
            self._layers.insert(place, nn.LeakyReLU(slope) if slope else nn.ReLU())
        self._layers.insert(place, layer)

    def parameters(self) -> Any:
        return self._layers.parameters()

    def requires_grad_(self, requires_grad: bool = True) -> "Convolutions":
        self._layers.requires_grad_(requires_grad)
        return self


def _slope(layers: nn.Module) -> float:
    return next((layer.negative_slope for layer in layers.modules() if isinstance(layer, nn.LeakyReLU)), 0.0)


def _set_slope(encoder: Any, slope: float) -> None:
    for name, layer in list(encoder.layers.named_children()):
        if _is_activation(layer):
            setattr(encoder.layers, name, nn.LeakyReLU(slope) if slope else nn.ReLU())


def adapt_image_encoder(cls: Any) -> None:
    cls.convs = property(lambda encoder: Convolutions(encoder.layers))
    cls.slope = property(lambda encoder: _slope(encoder.layers), _set_slope)


def adapt_policy_losses(namespace: dict[str, Any]) -> None:
    def sums(terms: Any) -> dict[str, Tensor]:
        return {name: values.sum() for name, values in terms.metrics().items()}

    namespace["PpoTerms"].sums = sums
