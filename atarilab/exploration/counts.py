"""Bonuses of 1 / sqrt(visits), where states that share a code are counted as one."""

import math

import numpy as np
import torch
from torch import Tensor

from atarilab.errors import UsageError
from atarilab.exploration import tables
from atarilab.exploration.bonus import Bonus, Setup, States, Transitions
from atarilab.opencv import cv2


class _Counting(Bonus):
    per = ("action", "state")
    has_scale = True
    table: tables.BloomFilter | tables.ExactTable

    def visit(self, steps: Transitions) -> None:
        self.table.add(*self._pairs(steps))

    def reward(self, steps: Transitions) -> Tensor:
        return torch.from_numpy(np.maximum(self.table.get(*self._pairs(steps)), 1).astype(np.float32) ** -0.5)

    def counts(self, states: States) -> Tensor:
        return torch.from_numpy(self.table.get(states.keys.numpy()[:, None], np.arange(self.setup.num_actions)))

    def metrics(self) -> dict[str, float]:
        return {"distinct": self.table.distinct}

    def _pairs(self, steps: Transitions) -> tuple[np.ndarray, np.ndarray]:
        if self.setup.per_action:
            return steps.state.keys.numpy(), steps.actions.cpu().numpy()
        return steps.next_state.keys.numpy(), np.zeros(len(steps.next_state.keys), int)


class SimHash(_Counting):
    """Static hashing (Tang et al., 2017): the code is the signs of a fixed random projection of the frame."""

    projection: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        shape = math.prod(setup.frame_shape), setup.config.hash_bits
        # In float32, a sign could depend on the size of the batch that the frame came in.
        self.register_buffer("projection", torch.randn(shape, dtype=torch.float64))
        self.table = tables.BloomFilter(setup.config.bloom_size)

    def key(self, states: States) -> Tensor:
        signs = states.frames.flatten(1).double() @ self.projection > 0
        return torch.from_numpy(tables.digests(signs.cpu().numpy()))


class Cells(_Counting):
    """The code is the frame, shrunk to a few cells and shades (Ecoffet et al., 2021; Rashid et al., 2020)."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if len(setup.frame_shape) != 3:
            raise UsageError(
                "--bonus cells needs images alone, and this environment gives vectors. Use --bonus simhash."
            )
        self.table = tables.ExactTable(setup.num_actions if setup.per_action else 1)

    def key(self, states: States) -> Tensor:
        config = self.setup.config
        frames = states.frames.cpu().contiguous().numpy()
        size = (config.cell_columns, config.cell_rows)
        planes = frames.reshape(-1, *frames.shape[2:])
        small = np.stack([cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in planes])
        shades = small.astype(np.uint16) * config.cell_levels // 256
        return torch.from_numpy(tables.digests(shades.reshape(len(frames), -1)))
