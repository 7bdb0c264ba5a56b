"""Fixed memory, which graphs on a GPU and on a CPU both rely on."""

from collections.abc import Sequence

from torch import Tensor


def address(tensor: Tensor) -> int:
    """Of the tensor's storage, so its views have the same."""
    return tensor.untyped_storage().data_ptr()


def refill(buffers: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> None:
    """Copies a call's inputs into the static buffers that a graph reads."""
    for buffer, tensor in zip(buffers, inputs, strict=True):
        if buffer is not None and tensor is not None:
            buffer.copy_(tensor)
