"""The frames of a replay: stored once, stacked on demand, and compressed when saved."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import zstandard
from torch import Tensor

from atarilab.learning import transfer
from atarilab.opencv import cv2
from atarilab.storage import store
from atarilab.system import machine

_BYTES_PER_CHUNK = 2**23
_MOST_OPENCV_CHANNELS = 128


def interleave(planes: np.ndarray) -> np.ndarray:
    """[C, B, H, W] -> [B, H, W, C], as the convolutions read it. OpenCV does this ten times faster than torch does."""
    channels, count, height, width = planes.shape
    if channels > _MOST_OPENCV_CHANNELS:
        return np.stack(list(planes), -1)
    return cv2.merge(list(planes.reshape(channels, -1, width))).reshape(count, height, width, channels)


class Frames:
    """Numbered slots for frames [C, H, W] of bytes, or for vectors. Slot `blank` stays all zeros."""

    def __init__(self, count: int, shape: Sequence[int], device: torch.device) -> None:
        dtype = torch.uint8 if len(shape) == 3 else torch.float32
        self._slots = torch.empty((count + 1, *shape), dtype=dtype, device=device)  # the host maps pages as they fill
        self._slots[count] = 0
        self.blank = count
        self.store: store.Store | store.MemoryStore = store.MemoryStore()
        self.saved: dict[int, str] = {}
        """For the first slot of each chunk, its name in the store."""
        self._unsaved = np.zeros(count, bool)

    @staticmethod
    def bytes_each(shape: Sequence[int]) -> int:
        """The size of one slot."""
        return math.prod(shape) * (1 if len(shape) == 3 else 4)

    def put(self, slots: np.ndarray, frames: np.ndarray) -> None:
        """Stores frames [B, ...]."""
        self._unsaved[slots] = True
        if self._slots.is_cpu:
            self._slots.numpy()[slots] = frames
        else:
            self._slots[transfer.upload(slots, self._slots.device)] = transfer.upload(frames, self._slots.device)

    def get(self, slots: np.ndarray) -> Tensor:
        """Slots [B] -> frames [B, ...]."""
        return self._slots[transfer.upload(slots, self._slots.device)]

    def stacks(self, slots: np.ndarray) -> Tensor:
        """Slots [B, S] -> observations [B, S * C, ...]."""
        if self._slots.is_cpu and self._slots.dim() == 4 and self._slots.shape[1] == 1 < slots.shape[1]:
            return torch.from_numpy(interleave(self._slots.numpy()[slots.T, 0])).permute(0, 3, 1, 2)
        return self._slots[transfer.upload(slots, self._slots.device)].flatten(1, 2)

    def pack(self, spans: Iterable[range]) -> dict[int, str]:
        """Compresses into the store the chunks of `spans` that have changed, and returns `saved`."""
        length = max(1, _BYTES_PER_CHUNK // self.bytes_each(self._slots.shape[1:]))
        chunks = [slice(first, min(first + length, span.stop)) for span in spans for first in span[::length]]
        changed = [chunk for chunk in chunks if self._unsaved[chunk].any()]

        def compress(chunk: slice) -> bytes:
            return zstandard.compress(self._slots[chunk].cpu().numpy().data, level=1)

        workers = min(machine.cores(), 8)
        with ThreadPoolExecutor(workers) as threads:
            for start in range(0, len(changed), 4 * workers):  # a few at a time, so that memory stays flat
                some = changed[start : start + 4 * workers]
                for chunk, data in zip(some, threads.map(compress, some), strict=True):
                    self.saved[chunk.start] = self.store.put(data)
                    self._unsaved[chunk] = False
        return dict(sorted(self.saved.items()))

    def unpack(self, saved: Mapping[int, str]) -> None:
        """Restores what `pack` gave."""
        self.saved = dict(saved)
        self._unsaved[:] = False
        for first, name in saved.items():
            raw = bytearray(zstandard.decompress(self.store.get(name)))
            chunk = torch.frombuffer(raw, dtype=self._slots.dtype).view(-1, *self._slots.shape[1:])
            self._slots[first : first + len(chunk)] = chunk
