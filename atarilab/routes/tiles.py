"""Reading a stack of whole screens as tiles (Sutton and Barto, 2018, section 9.5.4) and as views around the player.

A tile is one place at one score in one scene. What is learned for it changes little elsewhere, so a policy can
practise one obstacle without forgetting the others. Nothing but the screens is read.
"""

import functools
import itertools
import struct
import zlib

import numpy as np

from atarilab.opencv import cv2
from atarilab.routes.landmarks import Landmarks

NAME = "tiles"
"""That of the encoder which reads screens in this way."""
ROWS = 2**14
"""Of the table that tiles are hashed into."""

_WHOLE = 256
_TILINGS = [
    (by_score, by_scene, width, height, copy * width // copies, copy * height // copies)
    for by_score, by_scene, width, height, copies in [
        (True, True, 16, 16, 2),
        (True, True, 32, 32, 2),
        (True, True, 8, 8, 2),
        (True, True, 4, 8, 2),
        (True, True, 2, 16, 1),
        (True, True, 16, 2, 1),
        (True, True, _WHOLE, _WHOLE, 1),
        (True, False, _WHOLE, _WHOLE, 1),
        (False, True, _WHOLE, _WHOLE, 1),
        (False, True, 8, 8, 2),
        (False, True, 4, 16, 1),
        (False, False, 4, 16, 1),
    ]
    for copy in range(copies)
]
_FASTEST = 12  # pixels in a step
_UNSEEN = (_FASTEST + 1, _FASTEST + 1)
_AGES = (0, 1, 3)  # steps, of the screens in which things are looked for
_WIDE_VIEW = 64  # pixels across
_CLOSE_VIEW = 32
_VIEW_SIZE = 16
_KEY = struct.Struct("7q")

SCREENS = 1 + max(_AGES)
"""The most of a stack that are read."""
TILES = len(_TILINGS) + 10
VIEW_PIXELS = (len(_AGES) + 1) * _VIEW_SIZE**2
SIZE = TILES + VIEW_PIXELS
PLACE = 0
"""The entry of a reading that tells the player's place to within 16 pixels."""

Position = tuple[int, int] | None


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)


def _move(before: Position, after: Position) -> tuple[int, int]:
    if before is None or after is None:
        return _UNSEEN
    return min(max(after[0] - before[0], -_FASTEST), _FASTEST), min(max(after[1] - before[1], -_FASTEST), _FASTEST)


def _rows(score: int, scene: int, x: int, y: int, moves: list[tuple[int, int]], things: list[int]) -> list[int]:
    """One for each tiling, five for how the player moves, and five for the `things` beside it at each age."""
    (_, earlier_dy), (dx, dy) = [_UNSEEN, _UNSEEN, *moves][-2:]
    heading = _sign(dx), _sign(dy)
    stood_for = len(list(itertools.takewhile((0, 0).__eq__, reversed(moves))))
    now, last, earlier = things
    appeared = [_sign(now.bit_count() - before.bit_count()) for before in (last, earlier)]
    keys = [
        (by_score * score, by_scene * scene, (x + left) // width, (y + top) // height, 0, 0)
        for by_score, by_scene, width, height, left, top in _TILINGS
    ]
    keys += [
        (score, scene, x // 16, y // 16, *heading),  # which way it passes a place
        (score, scene, (x + 4) // 8, (y + 8) // 16, *heading),
        (dx, dy, 0, 0, 0, 0),  # its velocity
        (earlier_dy, dy, 0, 0, *heading),  # the phase of a jump
        (stood_for, 0, 0, 0, 0, 0),
        (scene, x // 8, y // 16, now, 0, 0),  # what is beside it at a place
        (scene, (x + 4) // 8, (y + 8) // 16, now, last, earlier),  # and how that has moved
        (scene, x // 16, y // 16, now, earlier, heading[0]),
        (now, earlier, 0, 0, *heading),  # the same in any scene
        (scene, y // 32, appeared[0], appeared[1], bool(now), heading[0]),  # a thing has just come or gone
    ]
    return [zlib.crc32(_KEY.pack(number, *key)) % ROWS for number, key in enumerate(keys)]


def _crop(picture: np.ndarray, centre: Position, width: int, row_step: int) -> np.ndarray:
    """A square of the screen. With no `centre`, the whole screen."""
    picture = picture[::row_step]
    if centre is None:
        return picture
    height = width // row_step
    shift = np.array([[1, 0, width // 2 - centre[0]], [0, 1, height // 2 - centre[1] // row_step]], np.float32)
    return cv2.warpAffine(picture, shift, (width, height), flags=cv2.INTER_NEAREST)


def _shrink(picture: np.ndarray) -> np.ndarray:
    return cv2.resize(picture, (_VIEW_SIZE, _VIEW_SIZE), interpolation=cv2.INTER_AREA)


@functools.cache
def _all_but(shades: tuple[int, ...]) -> np.ndarray:
    return np.where(np.isin(np.arange(256), shades), 0, 255).astype(np.uint8)


def _beside(view: np.ndarray) -> int:
    """A bit for each of 8 columns of a view: whether it holds anything at about the player's height."""
    return int(np.packbits(view[4:12].reshape(8, 8, 2).any((0, 2)))[0])


def read(landmarks: Landmarks | None, screens: np.ndarray) -> np.ndarray:
    """[stack, H, W] -> float32 [SIZE]: the table's rows, then four views in [0, 1]. With no landmarks yet, zeros.

    Three views show things at three ages: what is neither background nor player. The last shows the background.
    """
    reading = np.zeros(SIZE, np.float32)
    if landmarks is None:
        return reading
    positions = [landmarks.avatar.find(screen) for screen in screens[-SCREENS:]]
    centre = next(filter(None, reversed(positions)), None)
    scene = landmarks.scene(screens[-1])
    background = landmarks.backgrounds[scene]
    *views, close_view = reading[TILES:].reshape(-1, _VIEW_SIZE, _VIEW_SIZE)
    close_view[:] = _shrink(_crop(background, centre, _CLOSE_VIEW, landmarks.row_step)) / 255
    behind = _crop(background, centre, _WIDE_VIEW, landmarks.row_step)
    for view, age in zip(views, _AGES, strict=True):
        around = _crop(screens[-1 - age :][0], centre, _WIDE_VIEW, landmarks.row_step)
        is_other = cv2.LUT(around, _all_but(landmarks.avatar.shades))
        view[:] = _shrink(cv2.bitwise_and(cv2.compare(around, behind, cv2.CMP_NE), is_other)) > 0
    moves = list(itertools.starmap(_move, itertools.pairwise(positions)))
    x, y = centre or (0, 0)
    reading[:TILES] = _rows(landmarks.score(screens[-1]), scene, x, y, moves, [_beside(view) for view in views])
    return reading
