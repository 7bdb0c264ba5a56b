"""Cutting a rollout into minibatches, and those into chunks that fit the processor's cache."""

import torch
from torch import Tensor

from atarilab.errors import UsageError

_CPU_CHUNK = 256
_CPU_RECURRENT_CHUNK = 1024
_GPU_CHUNK = 8192


def check(steps: int, num_envs: int, count: int, recurrent: bool) -> None:
    """Refuses sizes that `plan` cannot deal out evenly."""
    if num_envs * (1 if recurrent else steps) % count:
        what = f"--num-envs {num_envs}" + ("" if recurrent else f" x --rollout-steps {steps}")
        raise UsageError(f"--minibatches {count} does not divide {what}. Change either.")


def plan(steps: int, num_envs: int, count: int, shuffle: bool, recurrent: bool) -> Tensor:
    """One epoch: flat indices t * B + b, as [count, L, M], which is `count` minibatches of M sequences of L steps.

    Without `shuffle`, minibatches are whole trajectories in a fixed order. With it, steps are dealt out at random,
    or trajectories if the policy is recurrent. Only a recurrent policy gets sequences; otherwise L is 1.
    Neighbouring samples come from one environment in order of time, so that they share most of their pixels.
    """
    by_env = torch.arange(steps * num_envs).view(steps, num_envs).T
    if recurrent:
        dealt = by_env[torch.randperm(num_envs)] if shuffle else by_env
        return dealt.reshape(count, -1, steps).transpose(1, 2).contiguous()
    if not shuffle:
        return by_env.reshape(count, 1, -1)
    dealt = torch.randperm(steps * num_envs).view(count, 1, -1).sort().values
    return by_env.flatten()[dealt]


def chunk_size(device: torch.device, recurrent: bool = False) -> int:
    """How many samples to send through a network at once. Gradients add up over chunks, so only speed changes."""
    if device.type != "cpu":
        return _GPU_CHUNK
    return _CPU_RECURRENT_CHUNK if recurrent else _CPU_CHUNK


def chunks(minibatch: Tensor) -> tuple[Tensor, ...]:
    """[L, M] -> pieces [L, m] that keep every sequence whole."""
    length = len(minibatch)
    if not minibatch.numel():  # one rank's share of a minibatch can be nothing
        return ()
    return minibatch.split(max(1, chunk_size(minibatch.device, length > 1) // length), dim=1)
