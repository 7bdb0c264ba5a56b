"""A large noisy layer on a few rows, by the bfloat16 copies of its weights. Outputs and gradients are in float32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from atarilab.kernels import dense, rounded


class _BuiltWeights(torch.autograd.Function):
    """Building the noisy weights saves one product now, and two in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, sigma: Tensor, noise_in: Tensor, noise_out: Tensor) -> Tensor:
        weight = rounded.copy_of(sigma) * noise_in.bfloat16()
        torch.addcmul(rounded.copy_of(mean), weight, noise_out.bfloat16()[:, None], out=weight)
        ctx.save_for_backward(x, mean, sigma, noise_in, noise_out, weight)
        return rounded.product(x, weight).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, sigma, noise_in, noise_out, weight = ctx.saved_tensors
        factors = grad.reshape(-1, len(mean)).T, x.reshape(-1, len(noise_in)).float().T
        if torch.is_grad_enabled():  # create_graph=True, and neither `weight` nor oneDNN's product has a gradient
            for_x = grad @ (mean + sigma * noise_out.outer(noise_in))
            for_mean = F.linear(*factors)
        else:
            for_x = grad.bfloat16() @ weight
            for_mean = dense.onednn_product(*factors)
        return for_x, for_mean, (for_mean * noise_in).mul_(noise_out[:, None]), None, None


def linear(x: Tensor, mean: Tensor, sigma: Tensor, noise_in: Tensor, noise_out: Tensor, bias: Tensor) -> Tensor:
    """(mean + sigma * outer(noise_out, noise_in)) x + bias"""
    if torch.is_grad_enabled():
        return _BuiltWeights.apply(x, mean, sigma, noise_in, noise_out) + bias
    deviation = rounded.product(x * noise_in.to(x.dtype), rounded.copy_of(sigma))
    return bias.addcmul(deviation, noise_out).add_(rounded.product(x, rounded.copy_of(mean)))
