"""Data parallelism under torchrun. With one process, every method here does nothing.

Rank r of n plays environments r, r + n, r + 2n and so on. All ranks draw the same random numbers for the whole batch
and use their own share, so that a run computes what one process would, and its checkpoint suits any number of ranks.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from atarilab.errors import RunError, UsageError

T = TypeVar("T")


class Ranks:
    """This process's place among those of the run. Every rank must make the same calls in the same order."""

    def __init__(self, index: int = 0, count: int = 1, host_group: Any = None) -> None:
        self.index, self.count, self._host_group = index, count, host_group
        self._seconds, self._since = 0.0, time.monotonic()

    def own(self, values: Any, dim: int = 0) -> Any:
        """This rank's share of a list or tensor that has an entry for every environment along `dim`."""
        share = slice(self.index, None, self.count)
        return values[(*[slice(None)] * dim, share)] if dim else values[share]

    def own_samples(self, indices: Tensor) -> Tensor:
        """Sequences [L, M] of flat indices into the whole batch -> those of this rank, as indices into its own."""
        return indices if self.count == 1 else indices[:, indices[0] % self.count == self.index] // self.count

    def whole(self, share: Tensor, dim: int = 0) -> Tensor:
        """The opposite of `own`."""
        if self.count == 1:
            return share
        sent = share.to(torch.uint8) if share.dtype == torch.bool else share.contiguous()
        shares = [torch.empty_like(sent) for _ in range(self.count)]
        with self._talking():
            distributed.all_gather(shares, sent, self._host_group if sent.is_cpu else None)
        return torch.stack(shares, dim + 1).flatten(dim, dim + 1).to(share.dtype)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Replaces `tensor` by its sum over the ranks."""
        if self.count > 1:
            with self._talking():
                distributed.all_reduce(tensor, group=self._host_group if tensor.is_cpu else None)
        return tensor

    def add_up_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """In one message. A rank that had no sample for a network adds zeros."""
        if self.count > 1:
            gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters]
            totals = self.add_up(torch.cat([gradient.flatten() for gradient in gradients]))
            pieces = totals.split([gradient.numel() for gradient in gradients])
            for weight, gradient, piece in zip(parameters, gradients, pieces, strict=True):
                weight.grad = gradient.copy_(piece.view(gradient.shape))

    def add_up_figures(self, figures: Mapping[str, Any]) -> dict[str, Any]:
        """Sums by name."""
        if self.count == 1:
            return dict(figures)
        each = self.gather({name: float(value) for name, value in figures.items()})
        names = dict.fromkeys(name for theirs in each for name in theirs)
        return {name: sum(theirs.get(name, 0.0) for theirs in each) for name in names}

    def gather(self, value: T) -> list[T]:
        """Every rank's value, which must pickle and be on the host."""
        values = [value] * self.count
        if self.count > 1:
            with self._talking():
                distributed.all_gather_object(values, value, self._host_group)
        return values

    def first(self, value: T) -> T:
        """Rank 0's value."""
        values = [value]
        if self.count > 1:
            with self._talking():
                distributed.broadcast_object_list(values, 0, self._host_group)
        return values[0]

    def all(self, condition: bool) -> bool:
        """Whether `condition` holds on every rank."""
        return bool(self.add_up(torch.tensor(int(condition))) == self.count)

    def take_figures(self) -> dict[str, float]:
        """The share of the time since the last call that went on communicating, waiting for others included."""
        now = time.monotonic()
        share, self._seconds, self._since = self._seconds / max(now - self._since, 1e-9), 0.0, now
        return {"ranks/communication": share} if self.count > 1 else {}

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            cause = str(error).splitlines()[0][:200]
            raise RunError(
                f"rank {self.index} lost another rank. The same command continues the run.\n{cause}"
            ) from None
        self._seconds += time.monotonic() - start


SOLO = Ranks()


class SharedPool:
    """The part of a checkpoint that holds the pools of all ranks as one."""

    def __init__(self, pool: Any, ranks: Ranks) -> None:
        self._pool, self._ranks = pool, ranks

    def state_dict(self) -> dict[str, Any]:
        each = self._ranks.gather(self._pool.state_dict())
        return {name: list(_interleave(state[name] for state in each)) for name in each[0]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pool.load_state_dict({name: self._ranks.own(values) for name, values in state.items()})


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
    """Meets the other ranks: over NCCL for tensors on a GPU, and over gloo for everything else."""
    if launched() == 1:
        yield Ranks()
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        host_group = distributed.new_group(backend="gloo") if device.type == "cuda" else None
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), host_group)
    finally:
        distributed.destroy_process_group()
