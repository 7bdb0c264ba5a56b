"""Optimisers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn
from torch.autograd import profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from atarilab.kernels import switch


class _KeepsSettings(torch.optim.Optimizer):
    """Takes only the moments from a checkpoint. The settings come from the config and the present device."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({"state": state_dict["state"], "param_groups": self.state_dict()["param_groups"]})

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Torch's, without the wrappers for its compiler and profiler, which take longer than the work."""
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Torch wraps `step` in this. Its own wrapper costs as much as a small step, so that runs only if needed."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(optimiser: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            own_hooks = optimiser._optimizer_step_pre_hooks or optimiser._optimizer_step_post_hooks
            hooks = own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
            return (observed if hooks or profiler._is_profiler_enabled else func)(optimiser, *args, **kwargs)

        return step


class Adam(_KeepsSettings, torch.optim.Adam):
    """Adam, in one fused kernel."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, eps: float, capturable: bool = False) -> None:
        parameters = list(parameters)
        fused = parameters[0].device.type in ("cpu", "cuda")
        super().__init__(parameters, lr=lr, eps=eps, fused=fused, capturable=capturable)

    def allocated(self) -> Self:
        """Makes the state now, not at the first step, so that it can be shared."""
        for weight in self.param_groups[0]["params"]:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.state[weight] = {"step": torch.zeros((), device=weight.device if weight.is_cuda else "cpu"), **moments}
        return self


class RMSprop(_KeepsSettings):
    """DeepMind's RMSprop: weight -= lr * gradient / sqrt(variance + eps). Torch's adds eps outside the root.

    The variance is the running mean of squared gradients, less the square of their running mean if `centred`.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, eps: float, decay: float, centred: bool) -> None:
        super().__init__(parameters, {"lr": lr, "eps": eps, "decay": decay, "centred": centred})
        for weight in self.param_groups[0]["params"]:
            names = ("variance", "mean") if centred else ("variance",)
            self.state[weight] = {name: torch.zeros_like(weight) for name in names}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        decay = group["decay"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if group["centred"]:
                # Equal to the difference of the two running means, which rounding could make negative.
                scratch = weight.grad - state["mean"]
                state["mean"].add_(scratch, alpha=1 - decay)
                state["variance"].addcmul_(scratch, scratch, value=1 - decay).mul_(decay)
            else:
                scratch = weight.grad.square()
                state["variance"].lerp_(scratch, 1 - decay)
            scale = torch.add(state["variance"], group["eps"], out=scratch).rsqrt_()
            weight.addcmul_(weight.grad, scale, value=-group["lr"])


def _laid_out_like(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A fused kernel ignores strides."""
    return values if values.stride() == weight.stride() else torch.empty_like(weight).copy_(values)


class FusedRMSprop(RMSprop):
    """`RMSprop`, not centred, on a CPU, in two passes over memory in the place of five. `decay` must be below 1.

    Adagrad has a fused kernel, for sum += gradient^2 and weight -= lr * gradient / sqrt(sum). So the state is held as
    sum = (variance + eps) / (1 - decay), which decays before each step. A state dict has the variance itself.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, eps: float, decay: float) -> None:
        super().__init__(parameters, lr, eps, decay, centred=False)
        self._hold_as_sums()

    def _hold_as_sums(self) -> None:
        group = self.param_groups[0]
        for weight in group["params"]:
            variance = _laid_out_like(weight, self.state[weight]["variance"])
            self.state[weight] = {"sum": (variance + group["eps"]) / (1 - group["decay"])}

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        group = self.param_groups[0]
        for index, state in saved["state"].items():
            saved["state"][index] = {"variance": (state["sum"] * (1 - group["decay"]) - group["eps"]).clamp_min(0)}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._hold_as_sums()

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        share = 1 - group["decay"]
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        sums = [self.state[weight]["sum"] for weight in weights]
        least = torch.tensor(group["eps"] / share, dtype=weights[0].dtype)
        for total in sums:
            total.lerp_(least, share)
        gradients = [_laid_out_like(weight, weight.grad) for weight in weights]
        steps = [torch.ones(())] * len(weights)  # they count only for Adagrad's own decay of the learning rate
        torch._fused_adagrad_(
            weights,
            gradients,
            sums,
            steps,
            lr=group["lr"] / share**0.5,
            lr_decay=0,
            weight_decay=0,
            eps=0,
            maximize=False,
        )


class TorchRMSprop(Adam):
    """Torch's RMSprop with its defaults, as OPIQ uses it: not centred, and with epsilon outside the root.

    That is Adam with no momentum, so late in a run that its bias correction is 1. Only Adam has a fused kernel.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float,
        eps: float = 1e-8,
        decay: float = 0.99,
        capturable: bool = False,
    ) -> None:
        super().__init__(parameters, lr, eps, capturable)
        self.param_groups[0]["betas"] = 0.0, decay
        for state in self.allocated().state.values():
            state["step"].fill_(1e9)


def set_lr(optimiser: torch.optim.Optimizer, lr: float) -> None:
    """Sets the learning rate of every group."""
    for group in optimiser.param_groups:
        group["lr"] = lr


def _norm_on_cpu(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """By dot products, which use every thread, as torch's norm does not."""
    flats = (tensor.reshape(-1) for tensor in tensors)
    return torch.stack([flat.dot(flat) for flat in flats]).sum().sqrt()


def clip_gradients(parameters: Iterable[nn.Parameter], max_norm: float) -> torch.Tensor:
    """Scales the gradients down to `max_norm` (0: no limit), and returns their norm from before."""
    parameters = list(parameters)
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = _norm_on_cpu(gradients) if gradients and gradients[0].is_cpu else nn.utils.get_total_norm(gradients)
    may_look = norm.is_cpu and switch.enabled  # looking costs a GPU a wait, and saves a CPU a pass
    if max_norm and not (may_look and norm <= max_norm):
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
