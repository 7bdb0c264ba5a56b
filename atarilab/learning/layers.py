"""Layers that torch lacks, and initialisation."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import spectral_norm

from atarilab.kernels import noisy, switch
from atarilab.kernels.dense import Linear, linear, streams_weight, uses_copies
from atarilab.learning import precision

M = TypeVar("M", bound=nn.Module)

_LEAST_ROWS_FOR_ONE_PRODUCT = 16


def orthogonal(module: M, gain: float = 2**0.5) -> M:
    """Gives every dense and convolutional layer in `module` orthogonal weights times `gain`, and zero biases.

    A layer whose weights are computed, as under spectral normalisation, is left as it is.
    """
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and not parametrize.is_parametrized(layer):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module


class Residual(nn.Module):
    """x + ReLU(linear(x))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.linear(x).relu()


class ResidualBlock(nn.Module):
    """x + conv(ReLU(conv(ReLU(x)))) (Espeholt et al., 2018), spectrally normalised."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = spectral_norm(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = spectral_norm(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


class SideBySide(nn.ModuleList):
    """Gives one input [B, ...] to each of K modules. The outputs follow one another: [K * B, ...]."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([module(x) for module in self])


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """`x`, through which `factor` times the gradient flows."""
    return x if factor == 1 or not x.requires_grad else x.detach() + factor * (x - x.detach())


class GRU(nn.Module):
    """The GRU of Cho et al. (2014): the reset gate multiplies the state before the matrix, unlike torch's.

    z, r = sigmoid(gates([h, x]));  h' = z * h + (1 - z) * tanh(candidate([r * h, x]))
    """

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.state_size = size
        self.gates = Linear(size + inputs, 2 * size)
        self.candidate = Linear(size + inputs, size)

    def forward(self, x: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """x [T, B, inputs], state [B, size], starts [T, B] -> outputs [T, B, size] and the last state.

        The state is zeroed wherever `starts` says that an observation opens an episode.
        """
        if switch.enabled and switch.is_exactly(self.gates, Linear) and switch.is_exactly(self.candidate, Linear):
            return self._fast_forward(x, state, starts)
        outputs = []
        for inputs, kept in zip(x, ~starts.unsqueeze(-1), strict=True):
            state = state * kept
            update, reset = self.gates(torch.cat([state, inputs], 1)).sigmoid().chunk(2, dim=1)
            candidate = self.candidate(torch.cat([reset * state, inputs], 1)).tanh()
            state = update * state + (1 - update) * candidate
            outputs.append(state)
        return torch.stack(outputs), state

    def _fast_forward(self, x: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        size = self.state_size
        gates_h = self.gates.weight[:, :size].T
        candidate_h = self.candidate.weight[:, :size].T
        # The inputs' share of both products needs no recurrence, so it is taken for all steps at once.
        gates_x = linear(x, self.gates.weight[:, size:], self.gates.bias)
        candidate_x = linear(x, self.candidate.weight[:, size:], self.candidate.bias)
        outputs = []
        for gate_input, candidate_input, kept in zip(gates_x, candidate_x, ~starts.unsqueeze(-1), strict=True):
            state = state * kept
            update, reset = torch.addmm(gate_input, state, gates_h).sigmoid().chunk(2, dim=1)
            candidate = torch.addmm(candidate_input, reset * state, candidate_h).tanh()
            state = update * state + (1 - update) * candidate
            outputs.append(state)
        return torch.stack(outputs), state


def _one_product_pays(x: Tensor, weight: Tensor) -> bool:
    """Whether building the noisy weights costs less than a second product with `x`. On a CPU in float32, it can."""
    rows = x.numel() // x.shape[-1]
    if rows < _LEAST_ROWS_FOR_ONE_PRODUCT or (switch.is_eager() and streams_weight(rows, weight)):
        return False
    return switch.enabled and x.is_cpu and not torch.is_autocast_enabled("cpu")


def _signed_root(x: Tensor) -> Tensor:
    """sign(x) * sqrt(|x|), as x / sqrt(|x|): on a CPU, `sqrt` is a call to MKL, which is slow for so few numbers."""
    return x * x.abs().clamp_min(torch.finfo(x.dtype).tiny).rsqrt()


class NoisyLinear(Linear):
    """A dense layer with learned, factorised noise (Fortunato et al., 2018). In eval mode there is no noise.

    Each pass draws one noise for its whole batch:
    y = (weight + weight_sigma * outer(noise_out, noise_in)) x + bias + bias_sigma * noise_out
    """

    holds_noise = False
    """Use the noise of the pass before."""

    def __init__(self, inputs: int, outputs: int, sigma0: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma0 / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma0 / inputs**0.5))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        if not self.holds_noise:
            normal = torch.randn(self.in_features + self.out_features, dtype=self.weight.dtype, device=x.device)
            self._noise = _signed_root(normal)
        noise_in, noise_out = self._noise.split_with_sizes([self.in_features, self.out_features])
        if uses_copies(x, self.weight, self.weight_sigma):
            bias = self.bias.addcmul(self.bias_sigma, noise_out)
            return noisy.linear(x, self.weight, self.weight_sigma, noise_in, noise_out, bias)
        if _one_product_pays(x, self.weight):
            weight = self.weight.addcmul(self.weight_sigma * noise_in, noise_out[:, None])
            return linear(x, weight, self.bias.addcmul(self.bias_sigma, noise_out))
        mean = super().forward(x)
        return mean.addcmul(linear(x * noise_in, self.weight_sigma, self.bias_sigma), noise_out)


def with_last_noise(network: nn.Module, obs: Tensor) -> Any:
    """`network(obs)`, in which each noisy layer has the noise of its last pass."""
    layers = [layer for layer in network.modules() if isinstance(layer, NoisyLinear)]
    for layer in layers:
        layer.holds_noise = True
    try:
        return network(obs)
    finally:
        for layer in layers:
            layer.holds_noise = False


class Output(Linear):
    """A network's last layer, which stays in float32 under --bf16."""

    def forward(self, x: Tensor) -> Tensor:
        return precision.in_float32(super().forward, x)


class NoisyOutput(NoisyLinear):
    """`Output`, with noise."""

    def forward(self, x: Tensor) -> Tensor:
        return precision.in_float32(super().forward, x)


class AdaptiveMaxPool2d(nn.AdaptiveMaxPool2d):
    """Torch's, whose own backward pass is refused on a GPU under --deterministic."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.are_deterministic_algorithms_enabled():
            return super().forward(x)
        size: Any = self.output_size
        pooled, places = nn.functional.adaptive_max_pool2d(x.detach(), size, return_indices=True)
        return x.flatten(2).gather(2, places.flatten(2)).view(pooled.shape)


class LSTM(nn.Module):
    """An LSTM with the interface of `GRU`. Its state is the outputs and the cells, side by side."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.state_size = 2 * size
        self.input_gates = Linear(inputs, 4 * size)
        self.state_gates = Linear(size, 4 * size, bias=False)

    def forward(self, x: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """x [T, B, inputs], state [B, 2 * size], starts [T, B] -> outputs [T, B, size] and the last state."""
        output, cell = state.chunk(2, dim=1)
        outputs = []
        for gate_input, kept in zip(self.input_gates(x), ~starts.unsqueeze(-1), strict=True):
            write, forget, candidate, read = (gate_input + self.state_gates(output * kept)).chunk(4, dim=1)
            cell = forget.sigmoid() * cell * kept + write.sigmoid() * candidate.tanh()
            output = read.sigmoid() * cell.tanh()
            outputs.append(output)
        return torch.stack(outputs), torch.cat([output, cell], dim=1)
