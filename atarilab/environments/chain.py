"""The randomised chain (Osband et al., 2016; as in Rashid et al., 2020)."""

from typing import Any

import gymnasium
import numpy as np


class Chain(gymnasium.Env[np.ndarray, Any]):
    """States in a row. Going left in the first pays 0.001, and going right in the last pays 1.

    Which action goes right differs from state to state, and is fixed by `layout_seed`. The registered 109 steps allow
    a return of 11, against 0.108 for the decoy. Nothing is terminal.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, length: int = 100, layout_seed: int = 0, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 1, (length,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self.flips = np.random.default_rng(layout_seed).integers(2, size=length)
        self.state = 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = 1
        return self._observe(), {"state_id": self.state}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        wanted = self.state + (1 if (action + self.flips[self.state]) % 2 else -1)
        self.state = min(max(wanted, 0), len(self.flips) - 1)
        reward = 0.0
        if wanted < self.state:
            reward = 0.001
        elif wanted > self.state:
            reward = 1.0
        return self._observe(), reward, False, False, {"state_id": self.state}

    def render(self) -> Any:
        row = np.full((len(self.flips), 3), 60, np.uint8)
        row[-1] = (80, 200, 120)
        row[self.state] = (255, 255, 255)
        return np.tile(row.repeat(4, 0), (24, 1, 1))

    def _observe(self) -> np.ndarray:
        return (np.arange(len(self.flips)) <= self.state).astype(np.float32)
