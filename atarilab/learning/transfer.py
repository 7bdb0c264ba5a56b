"""Moving host data to the training device without waiting for it."""

import numpy as np
import torch
from torch import Tensor


def upload(data: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`data` on `device`. On the CPU it shares memory with `data`; a GPU gets it from a pinned copy, unawaited."""
    tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
