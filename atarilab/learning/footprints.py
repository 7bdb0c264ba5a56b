"""The memory that a replay or a group of workers needs. A run that cannot fit is refused before it allocates any."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from atarilab.environments import shard
from atarilab.errors import UsageError
from atarilab.learning import memory
from atarilab.learning.replay import Replay
from atarilab.learning.rollout import Observations
from atarilab.system import machine

WORKER_BYTES = 300_000_000  # mostly torch itself
WORKER_GPU_BYTES = 500_000_000  # an allowance for its own CUDA context
_CPU = torch.device("cpu")


def _update_bytes(config: Any, obs_shape: Sequence[int]) -> int:
    """The activations of one update of train_dqn.py, from profiles."""
    per_pixel = 250 if config.encoder == "impala" else 12
    per_sample = per_pixel * math.prod(obs_shape)
    if config.head == "iqn":
        per_sample += 60_000 * config.quantiles * config.bootstrap_heads
    return config.batch_size * per_sample


def place_replay(
    config: Any, obs_shape: Sequence[int], frame_shape: Sequence[int], device: torch.device
) -> tuple[torch.device, str]:
    """Where the replay of a train_dqn.py `config` is kept, and the run's expected memory in words."""
    activations = _update_bytes(config, obs_shape)
    free = memory.room(config.num_envs, device)
    if 0 < free < activations:
        raise UsageError(
            f"an update on --batch-size {config.batch_size:,} needs about {machine.format_bytes(activations)}, "
            f"and {machine.format_bytes(free)} is left for it. Lower --batch-size."
        )
    each = Replay.bytes_per_step(frame_shape)
    fits = memory.room(config.num_envs, device, activations) // each
    on_host = config.replay_device == "host" or (config.replay_device == "auto" and config.replay_size > fits)
    if device.type == "cuda" and on_host:
        device = _CPU
        activations = 0
        fits = memory.room(config.num_envs, device) // each
    advised = memory.round_down(0.9 * fits)
    if advised >= config.smallest_replay:
        advice = f"--replay-size {advised} would fit."
    else:
        advice = "Lower --num-envs or --batch-size, as well as --replay-size."
    return device, memory.require(config.replay_size * each, "the replay", advice, config.num_envs, device, activations)


def require_workers(config: Any, obs_shape: Sequence[int], network: nn.Module, device: torch.device) -> str:
    """The expected memory of the workers of a train_a3c.py `config`, in words."""
    num_envs = config.side_by_side
    segments = Observations.size(config.t_max + 1, num_envs, obs_shape)
    what = "the group of workers"
    advice = "Lower --workers, --envs-per-worker or --t-max."
    footprint = memory.require(config.workers * WORKER_BYTES + segments, what, advice, num_envs, _CPU)
    if device.type == "cuda":
        memory.require(config.workers * WORKER_GPU_BYTES + segments, what, advice, num_envs, device)
    weights = sum(weight.nbytes for weight in network.parameters())
    shard.require_shared(3 * weights, "Use a smaller network.")  # with the optimiser's two moments
    return footprint
