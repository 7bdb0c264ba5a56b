"""Optimisers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


class Adam(torch.optim.Adam):
    """Adam, in one fused kernel, whose checkpoint holds the moments and leaves the settings to the config."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, eps: float) -> None:
        parameters = list(parameters)
        super().__init__(parameters, lr=lr, eps=eps, fused=parameters[0].device.type in ("cpu", "cuda"))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({"state": state_dict["state"], "param_groups": self.state_dict()["param_groups"]})


def set_lr(optimiser: torch.optim.Optimizer, lr: float) -> None:
    """Sets the learning rate of every group."""
    for group in optimiser.param_groups:
        group["lr"] = lr


def clip_gradients(parameters: Iterable[nn.Parameter], max_norm: float) -> torch.Tensor:
    """Scales the gradients down to `max_norm` (0: no limit), and returns their norm from before."""
    parameters = list(parameters)
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    if max_norm:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
