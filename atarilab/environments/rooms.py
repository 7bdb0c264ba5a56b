"""Following the player through the rooms of a game, from RAM. None of it reaches a network."""

from collections.abc import Mapping
from typing import Any

import ale_py
import numpy as np

from atarilab.environments import games
from atarilab.opencv import cv2

ROOM_ADDRESS = {"montezuma_revenge": 3, "pitfall": 1}
MAPPED_GAME = "montezuma_revenge"
# Addresses in that game's RAM (Anand et al., 2019).
_X = 42
_Y = 43
_LEVEL = 57
_INVENTORY = 65

_GRAIN = 4  # pixels
_PICTURE_AFTER = (1, 6)  # steps in a room; the first picture may still show the room before


def place(room: int, x: int, y: int) -> int:
    """One number for a position, to within a few pixels."""
    return room << 16 | x // _GRAIN * _GRAIN << 8 | y // _GRAIN * _GRAIN


def unpack(number: int) -> tuple[int, int, int]:
    """The room, x and y of a place."""
    return number >> 16, number >> 8 & 255, number & 255


def whereabouts(ale: ale_py.ALEInterface) -> list[int]:
    """The level, room, x, y and inventory in Montezuma's Revenge."""
    return list(ale.getRAM()[[_LEVEL, ROOM_ADDRESS[MAPPED_GAME], _X, _Y, _INVENTORY]].tobytes())


class Tracker:
    """The rooms of one game so far and, in Montezuma's Revenge, its trail."""

    def __init__(self, game: str, ale: ale_py.ALEInterface) -> None:
        self._ale = ale
        self._address = ROOM_ADDRESS.get(game)
        self._mapped = game == MAPPED_GAME
        self._ram = np.zeros(128, np.uint8)
        self.begin()

    def begin(self) -> None:
        """Starts a new game."""
        self._stays: dict[int, int] = {}
        self._places: list[int] = []
        self._deaths: list[int] = []
        self._pictures: dict[int, bytes] = {}

    def room(self) -> int | None:
        """Where the player is, in a game that has rooms."""
        if self._address is None:
            return None
        self._ale.getRAM(self._ram)
        return int(self._ram[self._address])

    def note(self, died: bool) -> int | None:
        """Records the start, or a step. Returns the room."""
        room = self.room()
        if room is None:
            return None
        self._stays[room] = self._stays.get(room, 0) + 1
        if self._mapped:
            self._places.append(place(room, int(self._ram[_X]), int(self._ram[_Y])))
            if died:
                self._deaths.append(self._places[-1])
            if self._stays[room] in _PICTURE_AFTER:
                self._pictures[room] = cv2.imencode(".png", self._ale.getScreenRGB()[..., ::-1])[1].tobytes()
        return room

    def record(self) -> tuple[tuple[int, ...], games.Trail | None]:
        """The rooms and the trail."""
        trail = games.Trail(tuple(self._places), (), tuple(self._deaths), tuple(self._pictures.items()))
        return tuple(sorted(self._stays)), trail if self._mapped else None

    def state_dict(self) -> dict[str, Any]:
        places = np.array(self._places, "<i4").tobytes().hex()  # a list would be slow to load
        return {"stays": dict(self._stays), "places": places, "deaths": self._deaths[:], "pictures": {**self._pictures}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stays = dict(state["stays"])
        self._deaths = list(state["deaths"])
        self._pictures = dict(state["pictures"])
        self._places = np.frombuffer(bytes.fromhex(state["places"]), "<i4").tolist()
