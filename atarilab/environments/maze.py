"""The maze of Rashid et al. (2020): 340 open cells, one reward, and actions that mean something else in each cell."""

from typing import Any

import gymnasium
import numpy as np

_ROWS = (  # the top bit is column 0, and 1 is a wall
    *(0xFFFFFF, 0x900001, 0x900001, 0x93F9FD, 0x920101, 0x920101, 0x9E7F3F, 0x824105),
    *(0x824105, 0xF279E5, 0x824105, 0x824105, 0x9E493D, 0x804901, 0x804901, 0xFFCFFD),
    *(0x820805, 0x820805, 0x9E493D, 0x824105, 0x824105, 0x927FE5, 0x900021, 0xFFFFFF),
)
SIDE = len(_ROWS)
WALLS = (np.array(_ROWS)[:, None] >> np.arange(SIDE)[::-1] & 1).astype(bool)
START = (1, 1)
GOAL = (16, 5)
MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))  # left, down, right, up
_EMPTY, _WALL, _GOAL, _PLAYER = range(4)
_COLOURS = np.array([(20, 20, 24), (110, 110, 120), (80, 200, 120), (255, 255, 255)], np.uint8)


def actions_by_move(row: int, column: int) -> list[int]:
    """The actions that go left, down, right and up in a cell."""
    actions = [0, 1, 2, 3]
    mix = 937 * row + 79 * column
    for place in range(3):
        mix = 29 * mix % 137
        other = place + mix % (4 - place)
        actions[place], actions[other] = actions[other], actions[place]
    return actions


def grid(player: tuple[int, int]) -> np.ndarray:
    """[24, 24] What is in each cell, from 0 to 3."""
    cells = np.where(WALLS, _WALL, _EMPTY)
    cells[GOAL] = _GOAL
    cells[player] = _PLAYER
    return cells


def observation(player: tuple[int, int]) -> np.ndarray:
    """[24, 24, 1] in [0, 1]."""
    return (grid(player)[..., None] / 3).astype(np.float32)


class Maze(gymnasium.Env[np.ndarray, Any]):
    """The goal pays 10 and ends the episode. It is 125 steps away, and the registered limit is 250."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 1, (SIDE, SIDE, 1), np.float32)
        self.action_space = gymnasium.spaces.Discrete(4)
        self.player = START

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.player = START
        return observation(self.player), self._info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        row, column = self.player
        down, right = MOVES[actions_by_move(row, column).index(action)]
        wanted = (row + down, column + right)
        if not WALLS[wanted]:
            self.player = wanted
        arrived = self.player == GOAL
        reward = 10.0 if arrived else 0.0
        return observation(self.player), reward, arrived, False, self._info()

    def render(self) -> Any:
        return _COLOURS[grid(self.player)].repeat(10, 0).repeat(10, 1)

    def _info(self) -> dict[str, Any]:
        return {"state_id": self.player[0] * SIDE + self.player[1]}
