"""Moving host data to the training device without waiting for it."""

import numpy as np
import torch
from torch import Tensor

from atarilab.learning import precision


def upload(data: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`data` on `device`. On the CPU it shares memory with `data`; a GPU gets it from a pinned copy, unawaited."""
    tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    if device.type in precision.WITHOUT_FLOAT64 and tensor.dtype == torch.float64:
        tensor = tensor.float()
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
