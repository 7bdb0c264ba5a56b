"""Layers that torch lacks, and initialisation."""

from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def orthogonal(module: M, gain: float = 2**0.5) -> M:
    """Gives every dense and convolutional layer in `module` orthogonal weights times `gain`, and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module


class Residual(nn.Module):
    """x + ReLU(linear(x))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.linear(x).relu()


class GRU(nn.Module):
    """The GRU of Cho et al. (2014): the reset gate multiplies the state before the matrix, unlike torch's."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.state_size = size
        self.gates = nn.Linear(size + inputs, 2 * size)
        self.candidate = nn.Linear(size + inputs, size)

    def forward(self, x: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """x [T, B, inputs], state [B, size], starts [T, B] -> outputs [T, B, size] and the last state.

        The state is zeroed wherever `starts` says that an observation opens an episode.
        """
        size = self.state_size
        gates_h, candidate_h = self.gates.weight[:, :size].T, self.candidate.weight[:, :size].T
        # The inputs' share of both products needs no recurrence, so it is taken for all steps at once.
        gates_x = nn.functional.linear(x, self.gates.weight[:, size:], self.gates.bias)
        candidate_x = nn.functional.linear(x, self.candidate.weight[:, size:], self.candidate.bias)
        outputs = []
        for gate_input, candidate_input, kept in zip(gates_x, candidate_x, ~starts.unsqueeze(-1), strict=True):
            state = state * kept
            update, reset = torch.addmm(gate_input, state, gates_h).sigmoid().chunk(2, dim=1)
            candidate = torch.addmm(candidate_input, reset * state, candidate_h).tanh()
            state = update * state + (1 - update) * candidate
            outputs.append(state)
        return torch.stack(outputs), state
