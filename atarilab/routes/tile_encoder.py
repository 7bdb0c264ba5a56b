"""The encoder that reads tiles."""

import numpy as np
import torch
from torch import Tensor, nn

from atarilab.learning.transfer import upload
from atarilab.routes import tiles
from atarilab.routes.landmarks import Landmarks

_WIDTH = 64


class TileEncoder(nn.Module):
    """The sum of the tiles' rows of a table, beside one dense layer on the views."""

    num_features = 2 * _WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(tiles.ROWS, _WIDTH, mode="sum")
        nn.init.normal_(self.table.weight, std=0.05)
        self.views = nn.Linear(tiles.VIEW_PIXELS, _WIDTH)
        self.landmarks: Landmarks | None = None
        """They are saved with the weights."""

    def read(self, screens: np.ndarray) -> np.ndarray:
        """[B, stack, H, W] -> [B, tiles.SIZE]."""
        return np.array([tiles.read(self.landmarks, stack) for stack in screens])

    def _read_on_host(self, screens: Tensor) -> Tensor:
        return upload(self.read(screens.contiguous().cpu().numpy()), screens.device)

    def forward(self, obs: Tensor, obs_normaliser: None = None) -> Tensor:
        """[B, ...] -> [B, num_features]. It takes stacks of screens, or what `read` has made of them."""
        if obs.dim() > 2:
            read = self._read_on_host
            if torch.compiler.is_compiling():  # it cannot trace OpenCV. As a decorator, this would slow every start
                read = torch.compiler.disable(read)
            obs = read(obs)
        rows, views = obs.split([tiles.TILES, tiles.VIEW_PIXELS], 1)
        return torch.cat([self.table(rows.long()), self.views(views).relu()], 1)

    def get_extra_state(self) -> Tensor:
        saved = self.landmarks.to_bytes() if self.landmarks else b""
        return torch.tensor(np.frombuffer(saved, np.uint8))

    def set_extra_state(self, state: Tensor) -> None:
        self.landmarks = Landmarks.from_bytes(state.cpu().numpy().tobytes()) if len(state) else None
