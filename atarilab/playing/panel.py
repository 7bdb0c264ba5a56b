"""Drawing one frame for the viewer: the game, and beside it what the agent sees and thinks."""

import collections
from collections.abc import Sequence

import numpy as np

from atarilab.environments import layouts
from atarilab.opencv import cv2
from atarilab.playing.players import Decision

HEIGHT = 630
GAME_WIDTH = 640
PANEL_WIDTH = 400
_ATARI_SCREEN_WIDTH = 160
_MARGIN = 14
_INNER = PANEL_WIDTH - 2 * _MARGIN
_HISTORY = 300  # steps shown in a trace
_MOST_ACTIONS = 18
Colour = tuple[int, int, int]
_BACKGROUND = (22, 24, 29)
_WELL = (38, 41, 49)
_DIM = (150, 157, 170)
_BRIGHT = (236, 238, 242)
_BAR = (84, 116, 166)
_CHOSEN = (255, 196, 72)
_LINES = ((110, 205, 150), (122, 176, 255), (255, 140, 130))


def fit(screen: np.ndarray) -> np.ndarray:
    """An RGB screen, enlarged to the game's area. Atari's pixels are wide; other screens keep their shape."""
    height, width = screen.shape[:2]
    scale = min(HEIGHT / height, GAME_WIDTH / width)
    size = (GAME_WIDTH, HEIGHT) if width == _ATARI_SCREEN_WIDTH < height else (int(width * scale), int(height * scale))
    area = np.zeros((HEIGHT, GAME_WIDTH, 3), np.uint8)
    left = (GAME_WIDTH - size[0]) // 2
    top = (HEIGHT - size[1]) // 2
    area[top : top + size[1], left : left + size[0]] = cv2.resize(screen, size, interpolation=cv2.INTER_NEAREST)
    return area


class Panel:
    """The side panel. It remembers the recent metrics that it plots."""

    def __init__(self, action_names: Sequence[str], layout: layouts.Layout | None = None) -> None:
        self._layout = layout
        self._names = [name.lower() for name in action_names]
        self._traces: dict[str, collections.deque[float]] = {}
        self._image = np.empty(0, np.uint8)

    def draw(self, status: str, obs: np.ndarray, decision: Decision) -> np.ndarray:
        """The panel for the first row of `decision`, which was made on `obs`."""
        self._image = np.empty((HEIGHT, PANEL_WIDTH, 3), np.uint8)
        self._box(0, 0, PANEL_WIDTH, HEIGHT, _BACKGROUND)
        self._text(status, _MARGIN, 26, _BRIGHT, 0.52)
        top = self._observation(obs, 52)
        top = self._actions(decision, top)
        charts = len(decision.traces) + (decision.outcomes is not None)
        height = min(150, (HEIGHT - top) // max(charts, 1))
        if decision.outcomes is not None:
            self._histogram(decision.outcomes[0][0], decision.outcomes[1][0], top, height)
            top += height
        for index, (name, values) in enumerate(decision.traces.items()):
            self._traces.setdefault(name, collections.deque(maxlen=_HISTORY)).append(float(values[0]))
            self._trace(name, top + index * height, height, _LINES[index % len(_LINES)])
        return self._image

    def _text(self, text: str, x: int, y: int, colour: Colour = _DIM, size: float = 0.42, right: bool = False) -> None:
        if right:
            x -= cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, size, 1)[0][0]
        cv2.putText(self._image, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, size, colour, 1, cv2.LINE_AA)

    def _box(self, x: int, y: int, width: int, height: int, colour: Colour) -> None:
        if width > 0 and height > 0:
            cv2.rectangle(self._image, (x, y), (x + width - 1, y + height - 1), colour, cv2.FILLED)

    def _observation(self, obs: np.ndarray, top: int) -> int:
        """Four columns, each a tile or five numbers."""
        self._text("what the agent sees" + (", newest last" if obs.ndim == 3 else ""), _MARGIN, top)
        side = _INNER // 4 - 3
        frames, numbers = self._frames_and_numbers(obs)
        for index, frame in enumerate(frames):
            left = _MARGIN + index * (side + 4)
            tile = cv2.resize(frame, (side, side), interpolation=cv2.INTER_AREA)
            self._image[top + 8 : top + 8 + side, left : left + side] = tile[..., None]
        columns = 4 - len(frames)
        for index, value in enumerate(numbers[: 5 * columns]):
            row, column = divmod(index, columns)
            left = _MARGIN + len(frames) * (side + 4) + column * side
            self._text(f"{value:+.3g}", left, top + 22 + row * 17, _BRIGHT)
        return top + side + 32

    def _frames_and_numbers(self, obs: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Of mixed observations, the newest frame is shown, with each image's channels averaged."""
        if obs.ndim == 3:
            return list(obs[-4:]), np.empty(0)
        if self._layout is None:
            return [], obs
        images, vector = layouts.split(self._layout, obs[None, -layouts.frame_size(self._layout) :])
        return [(255 * image[0].mean(0)).round().astype(np.uint8) for image in images[:3]], vector[0]

    def _actions(self, decision: Decision, top: int) -> int:
        self._text(decision.title, _MARGIN, top)
        values = decision.preferences[0]
        shown = np.sort(np.argsort(-values)[:_MOST_ACTIONS])
        chosen = decision.chosen_columns()[0]
        lengths = values if decision.are_probabilities else 0.1 + 0.9 * _to_unit(values)
        columns = 2 if len(shown) > 9 else 1
        rows = -(-len(shown) // columns)
        width = (_INNER + 8) // columns - 8
        for place, action in enumerate(shown):
            x = _MARGIN + place // rows * (width + 8)
            y = top + 8 + place % rows * 18
            self._box(x, y, width, 16, _WELL)
            self._box(x, y, round(width * float(lengths[action])), 16, _BAR)
            colour = _CHOSEN if action in chosen else _BRIGHT
            self._text(self._names[action], x + 4, y + 12, colour, 0.4)
            self._text(
                f"{values[action]:.{2 if decision.are_probabilities else 3}f}", x + width - 4, y + 12, colour, 0.4, True
            )
        return top + rows * 18 + 30

    def _chart(self, title: str, note: str, top: int, height: int) -> tuple[int, int]:
        """Draws a chart's labels and well. Returns the well's bottom and its usable height."""
        self._text(title, _MARGIN, top)
        self._text(note, _MARGIN + _INNER, top, _BRIGHT, right=True)
        self._box(_MARGIN, top + 7, _INNER, height - 26, _WELL)
        return top + height - 23, height - 34

    def _trace(self, name: str, top: int, height: int, colour: Colour) -> None:
        values = np.array(self._traces[name])
        bottom, span = self._chart(name, f"{values[-1]:.3g}", top, height)
        x = _MARGIN + np.arange(len(values)) * (_INNER - 1) / (_HISTORY - 1)
        points = np.stack([x, bottom - span * _to_unit(values)], 1).round().astype(np.int32)
        cv2.polylines(self._image, [points], False, colour, 1, cv2.LINE_AA)

    def _histogram(self, returns: np.ndarray, weights: np.ndarray, top: int, height: int) -> None:
        mass, edges = np.histogram(returns.astype(float), bins=min(len(returns), 51), weights=weights)
        bottom, span = self._chart("return of the chosen action", f"{edges[0]:.3g} to {edges[-1]:.3g}", top, height)
        width = _INNER / len(mass)
        for index, share in enumerate(mass / mass.max()):
            bar = round(span * float(share))
            self._box(_MARGIN + round(index * width), bottom + 2 - bar, max(1, int(width) - 1), bar, _CHOSEN)


def _to_unit(values: np.ndarray) -> np.ndarray:
    """Stretched to [0, 1], or 0.5 where all are equal."""
    spread = np.ptp(values)
    return (values - values.min()) / spread if spread > 0 else np.full(len(values), 0.5)
