"""A picture of Montezuma's pyramid, made of the rooms that a run has seen."""

import itertools
from collections.abc import Mapping

import numpy as np

from atarilab.environments import rooms
from atarilab.logs import progress
from atarilab.logs.route_map import RouteMap
from atarilab.logs.visits import VisitMap
from atarilab.opencv import cv2

PLACES = [(row, column) for row in range(4) for column in range(3 - row, 6 + row)]
"""The row and column of each room of a level."""
# A tile is the part of the screen below the score.
_TOP = 45
_HEIGHT = 160
_WIDTH = 160
_SCALE = 2
_GAP = 6
_BACKGROUND = (22, 24, 29)
_UNSEEN = (38, 41, 49)
_DEATH = (255, 60, 60)
_PASSED = (90, 200, 255)
_TEXT = (236, 238, 242)
_ALWAYS_RED = 0.5  # a stage's failure rate
_NUMBERED = 0.1  # the same


def pixel(place: int) -> tuple[int, int]:
    """Where in a room's tile the middle of the player is, as (row, column)."""
    _, x, y = rooms.unpack(place)
    row = min(max(316 - y - _TOP, 0), _HEIGHT - 1)
    column = min(x + 5, _WIDTH - 1)
    return row * _SCALE, column * _SCALE


def _dimmed(png: bytes) -> np.ndarray:
    screen = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)
    assert screen is not None
    return screen[_TOP : _TOP + _HEIGHT, :_WIDTH, ::-1].repeat(_SCALE, 0).repeat(_SCALE, 1) // 2


def _tile(visit_map: VisitMap, room: int) -> np.ndarray:
    tile = _dimmed(visit_map.pictures[room])
    heat = np.zeros(tile.shape[:2], np.uint8)
    most = np.log1p(max(visit_map.visits.values()))
    for place, count in sorted(visit_map.visits.items(), key=lambda pair: pair[1]):
        if rooms.unpack(place)[0] == room:
            row, column = pixel(place)
            warmth = 40 + int(215 * np.log1p(count) / most)
            heat[max(row - 4, 0) : row + 4, max(column - 4, 0) : column + 4] = warmth
    colours = cv2.applyColorMap(heat, cv2.COLORMAP_VIRIDIS)[..., ::-1]
    tile = np.where(heat[..., None] > 0, 0.2 * tile + 0.8 * colours, tile).astype(np.uint8, order="C")
    for place, count in visit_map.deaths.items():
        if rooms.unpack(place)[0] == room:
            size = 4 + int(12 * (count / max(visit_map.deaths.values())) ** 0.5)
            cv2.drawMarker(tile, pixel(place)[::-1], _DEATH, cv2.MARKER_TILTED_CROSS, size, 1 + size // 10, cv2.LINE_AA)
    _label(tile, f"room {room}, first at step {progress.format_count(visit_map.first_visits[room])}", _TEXT)
    return tile


def _label(tile: np.ndarray, text: str, colour: tuple[int, int, int]) -> None:
    cv2.putText(tile, text, (8, len(tile) - 8), cv2.FONT_HERSHEY_SIMPLEX, 0.55, colour, 1, cv2.LINE_AA)


def draw(visit_map: VisitMap) -> bytes | None:
    """A PNG of the rooms seen and their neighbours, with visits as colour and lost lives as crosses."""
    return _assemble({room: _tile(visit_map, room) for room in visit_map.pictures if room < len(PLACES)})


def draw_route(route_map: RouteMap) -> bytes | None:
    """A PNG of the route, from blue where attempts get through to red where they fail. Hard stages have numbers."""
    tiles = {room: _dimmed(png) for room, png in route_map.pictures.items() if room < len(PLACES)}
    by_failures = sorted(enumerate(route_map.stages), key=lambda pair: pair[1].failure_rate)  # the worst on top
    for _, stage in by_failures:
        redness = min(stage.failure_rate / _ALWAYS_RED, 1)
        colour = (np.multiply(_PASSED, 1 - redness) + np.multiply(_DEATH, redness)).tolist()
        for start, end in itertools.pairwise(stage.places):
            room = rooms.unpack(start)[0]
            if room == rooms.unpack(end)[0] and room in tiles:
                cv2.line(tiles[room], pixel(start)[::-1], pixel(end)[::-1], colour, 3, cv2.LINE_AA)
    for number, stage in by_failures:
        if stage.places and stage.failure_rate >= _NUMBERED:
            middle = stage.places[len(stage.places) // 2]
            if rooms.unpack(middle)[0] in tiles:
                _number(tiles[rooms.unpack(middle)[0]], number, *pixel(middle))
    for room, tile in tiles.items():
        _label(tile, f"room {room}", _TEXT)
    return _assemble(tiles)


def _number(tile: np.ndarray, number: int, row: int, column: int) -> None:
    corner = min(column + 4, tile.shape[1] - 32), max(row - 6, 14)
    cv2.putText(tile, str(number), corner, cv2.FONT_HERSHEY_SIMPLEX, 0.5, _TEXT, 1, cv2.LINE_AA)


def _assemble(tiles: Mapping[int, np.ndarray]) -> bytes | None:
    if not tiles:
        return None
    rows, columns = np.array([PLACES[room] for room in tiles]).T
    left = max(columns.min() - 1, 0)
    right = min(columns.max() + 1, 8)
    bottom = min(rows.max() + 1, 3)
    tall = _HEIGHT * _SCALE + _GAP
    wide = _WIDTH * _SCALE + _GAP
    picture = np.full(((bottom + 1) * tall + _GAP, (right - left + 1) * wide + _GAP, 3), _BACKGROUND, np.uint8)
    for room, (row, column) in enumerate(PLACES):
        if row <= bottom and left <= column <= right:
            if room in tiles:
                tile = tiles[room]
            else:
                tile = np.full((tall - _GAP, wide - _GAP, 3), _UNSEEN, np.uint8)
                _label(tile, f"room {room}", (120, 126, 140))
            y = row * tall + _GAP
            x = (column - left) * wide + _GAP
            picture[y : y + tall - _GAP, x : x + wide - _GAP] = tile
    return cv2.imencode(".png", picture[..., ::-1])[1].tobytes()
