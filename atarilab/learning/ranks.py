"""Data parallelism under torchrun. With one process, every method here does nothing.

Rank r of n plays environments r, r + n, r + 2n and so on. All ranks draw the same random numbers for the whole batch
and use their own share, so that a run computes what one process would, and its checkpoint suits any number of ranks.
"""

import contextlib
import datetime
import importlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed, nn

from atarilab.environments.shard import EnvFactory
from atarilab.environments.vector import VectorEnv
from atarilab.errors import RunError, UsageError
from atarilab.system import signals

T = TypeVar("T")

PATIENCE = datetime.timedelta(minutes=10)
"""How long a rank waits for the others before it ends the run."""


class Ranks:
    """This process's place among those of the run. Every rank must make the same calls in the same order."""

    def __init__(self, rank: int = 0, world_size: int = 1, host_group: Any = None) -> None:
        self.rank = rank
        self.world_size = world_size
        self._host_group = host_group
        self._seconds = 0.0
        self._since = time.monotonic()
        self._wants_to_abandon: Callable[[], bool] | None = None

    def shard(self, values: Any, dim: int = 0) -> Any:
        """This rank's share of a list or tensor that has an entry for every environment along `dim`."""
        share = slice(self.rank, None, self.world_size)
        return values[(*[slice(None)] * dim, share)] if dim else values[share]

    def shard_indices(self, indices: Tensor) -> Tensor:
        """Sequences [L, M] of flat indices into the whole batch -> those of this rank, as indices into its own."""
        if self.world_size == 1:
            return indices
        return indices[:, indices[0] % self.world_size == self.rank] // self.world_size

    def all_gather(self, share: Tensor, dim: int = 0) -> Tensor:
        """The opposite of `shard`."""
        if self.world_size == 1:
            return share
        sent = share.to(torch.uint8) if share.dtype == torch.bool else share.contiguous()
        shares = [torch.empty_like(sent) for _ in range(self.world_size)]
        with self._talking():
            distributed.all_gather(shares, sent, self._host_group if sent.is_cpu else None)
        return torch.stack(shares, dim + 1).flatten(dim, dim + 1).to(share.dtype)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replaces `tensor` by its sum over the ranks."""
        if self.world_size > 1:
            with self._talking():
                distributed.all_reduce(tensor, group=self._host_group if tensor.is_cpu else None)
        return tensor

    def all_reduce_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """In one message. A rank that had no sample for a network adds zeros."""
        if self.world_size > 1:
            goes_on = self._wants_to_abandon is None or self.all(not self._wants_to_abandon())
            if not goes_on:
                raise signals.Abandoned
            gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters]
            totals = self.all_reduce(torch.cat([gradient.flatten() for gradient in gradients]))
            pieces = totals.split([gradient.numel() for gradient in gradients])
            for weight, gradient, piece in zip(parameters, gradients, pieces, strict=True):
                weight.grad = gradient.copy_(piece.view(gradient.shape))

    def all_reduce_metrics(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Sums by name."""
        if self.world_size == 1:
            return dict(metrics)
        each = self.all_gather_object({name: float(value) for name, value in metrics.items()})
        names = dict.fromkeys(name for theirs in each for name in theirs)
        return {name: sum(theirs.get(name, 0.0) for theirs in each) for name in names}

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, which must pickle and be on the host."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with self._talking():
                distributed.all_gather_object(values, value, self._host_group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        values = [value]
        if self.world_size > 1:
            with self._talking():
                distributed.broadcast_object_list(values, 0, self._host_group)
        return values[0]

    def all(self, condition: bool) -> bool:
        """Whether `condition` holds on every rank."""
        return bool(self.all_reduce(torch.tensor(int(condition))) == self.world_size)

    @contextlib.contextmanager
    def abandoning_together(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """Inside this block, once any rank has `wanted` it, all raise `Abandoned` when they next add gradients."""
        self._wants_to_abandon = wanted
        try:
            yield
        finally:
            self._wants_to_abandon = None

    def pop_metrics(self) -> dict[str, float]:
        """The share of the time since the last call that went on communicating, waiting for others included."""
        now = time.monotonic()
        share = self._seconds / max(now - self._since, 1e-9)
        self._seconds = 0.0
        self._since = now
        return {"ranks/communication": share} if self.world_size > 1 else {}

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            cause = str(error).splitlines()[0][:200]
            raise RunError(
                f"rank {self.rank} lost another rank. The same command continues the run.\n{cause}"
            ) from None
        self._seconds += time.monotonic() - start


SOLO = Ranks()
_current = SOLO


def current() -> Ranks:
    """The ranks that this process has joined, so that a script need not hand them round."""
    return _current


@contextlib.contextmanager
def as_current(ranks: Ranks) -> Iterator[Ranks]:
    """Inside this block, `current()` is `ranks`."""
    global _current
    before = _current
    _current = ranks
    try:
        yield ranks
    finally:
        _current = before


class GatheredVectorEnv:
    """The part of a checkpoint that holds the vector envs of all ranks as one."""

    def __init__(self, vector_env: Any, ranks: Ranks) -> None:
        self._vector_env = vector_env
        self._ranks = ranks

    def state_dict(self) -> dict[str, Any]:
        each = self._ranks.all_gather_object(self._vector_env.state_dict())
        return {name: list(_interleave(state[name] for state in each)) for name in each[0]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._vector_env.load_state_dict({name: self._ranks.shard(values) for name, values in state.items()})


class ShardedVectorEnv(VectorEnv):
    """This rank's share of `num_envs` environments. Its seeds and its state are those of all ranks."""

    def __init__(self, factory: EnvFactory, num_envs: int, num_processes: int = 0, overlap: bool = False) -> None:
        self._ranks = current()
        super().__init__(factory, num_envs // self._ranks.world_size, num_processes, overlap)
        self._whole = GatheredVectorEnv(super(), self._ranks)

    def reset(self, seeds: list[int]) -> np.ndarray:
        return super().reset(self._ranks.shard(seeds))

    def state_dict(self) -> dict[str, Any]:
        return self._whole.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._whole.load_state_dict(state)


def _interleave(lists: Iterable[list[T]]) -> Iterator[T]:
    return (value for row in zip(*lists, strict=True) for value in row)


def launched() -> int:
    """How many processes torchrun has started for this run."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def refuse() -> None:
    """For trainers that cannot share a run among ranks."""
    if launched() > 1:
        raise UsageError("only train_rnd.py runs under torchrun. For many runs at once, use atarilab sweep.")


@contextlib.contextmanager
def joining(device: torch.device) -> Iterator[Ranks]:
    """Meets the other ranks: over NCCL, if there is one, for tensors on a GPU, and over gloo for everything else."""
    if launched() == 1:
        yield Ranks()
        return
    # Torch imports this later, and its default arguments would then keep the group's threads alive, to abort the exit.
    importlib.import_module("torch.distributed.nn")
    over_nccl = device.type == "cuda" and distributed.is_nccl_available()
    distributed.init_process_group("nccl" if over_nccl else "gloo", timeout=PATIENCE)
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size())
    try:
        ranks._host_group = distributed.new_group(backend="gloo", timeout=PATIENCE) if over_nccl else None
        with as_current(ranks):
            yield ranks
    finally:
        ranks._host_group = None  # its threads last for as long as it is held
        distributed.destroy_process_group()
