"""Telling the scene and the score from the screen alone, by the pictures that a route has shown."""

import io
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from atarilab.routes.avatar import Avatar
from atarilab.routes.cell_features import ACROSS, SIMILAR, differences, moved

_SHORTEST_STAY = 4  # steps; a screen between two rooms shows both
_CLOSER = 0.01  # the share of pixels by which a new background must fit its stay better than any known one
_MOST_BACKGROUNDS = 128  # a scrolling game has no end of them
_SETTLING = 4  # steps before and after scoring, in which the screen may show either score


def _sample(pictures: np.ndarray) -> np.ndarray:
    """[..., H, W] -> [..., pixels]: few enough to compare at every step."""
    return pictures[..., 2::6, 2::4].reshape(*pictures.shape[:-2], -1)


def _stays(samples: np.ndarray, positions: Sequence[tuple[int, int] | None]) -> list[slice]:
    """A stay in a scene ends when the player leaps across the screen, or much of the picture has changed."""
    firsts = [0]
    seen = None
    for index, position in enumerate(positions):
        leapt = seen and position and moved(seen, position) > ACROSS
        seen = position or seen
        if leapt or (samples[index] != samples[firsts[-1]]).mean() > SIMILAR:
            firsts.append(index)
    return [slice(first, end) for first, end in itertools.pairwise([*firsts, len(samples)])]


class Landmarks(NamedTuple):
    """What is known of a game's screens. It holds no action and no position."""

    avatar: Avatar
    backgrounds: np.ndarray
    """[scenes, H, W] Each scene, without what moves in it."""
    samples: np.ndarray
    """[scenes, pixels] Of the backgrounds."""
    score_pixels: np.ndarray
    """Flat indices of the pixels that change only when points are scored."""
    score_looks: np.ndarray
    """[scores, pixels] Their shades at each score."""
    scores: np.ndarray
    row_step: int = 1
    """Of the rows that are read. Older agents have 2, and cannot see what is drawn on odd rows alone."""

    @classmethod
    def of(cls, avatar: Avatar, screens: np.ndarray, points: Sequence[int], known: Self | None = None) -> Self:
        """From a route's screens [N, H, W], and its points at each. Scenes that are `known` keep their numbers."""
        backgrounds = _backgrounds(avatar, screens, list(known.backgrounds) if known else [])
        display = _score_display(screens, np.array(points))
        return cls(avatar, backgrounds, _sample(backgrounds), *display, known.row_step if known else 1)

    def scene(self, screen: np.ndarray) -> int:
        """The number of the nearest background."""
        return int(differences(self.samples, _sample(screen).tobytes()).argmin())

    def score(self, screen: np.ndarray) -> int:
        """The known score that the screen's is most like."""
        return int(self.scores[(self.score_looks != screen.ravel()[self.score_pixels]).sum(1).argmin()])

    def to_bytes(self) -> bytes:
        """For a checkpoint."""
        file = io.BytesIO()
        np.savez_compressed(file, np.array(self.avatar, int), *self[1:])
        return file.getvalue()

    @classmethod
    def from_bytes(cls, saved: bytes) -> Self:
        """Takes what `to_bytes` gave."""
        avatar, backgrounds, samples, pixels, looks, scores, *step = np.load(io.BytesIO(saved)).values()
        if not step:  # an older agent's, which has every other row
            backgrounds = backgrounds.repeat(2, axis=1)
        row_step = int(step[0]) if step else 2
        return cls(Avatar(*map(tuple, avatar.tolist())), backgrounds, samples, pixels, looks, scores, row_step)


def _backgrounds(avatar: Avatar, screens: np.ndarray, found: list[np.ndarray]) -> np.ndarray:
    """`found`, and the median picture of each stay that none of them fits."""
    samples = _sample(screens)
    stays = _stays(samples, [avatar.find(screen) for screen in screens])
    for stay in [stay for stay in stays if stay.stop - stay.start >= _SHORTEST_STAY] or stays:
        median = np.sort(screens[stay], 0, kind="stable")[(stay.stop - stay.start) // 2]
        own, *others = ((samples[stay] != _sample(picture)).mean() for picture in (median, *found))
        if own + _CLOSER < min(others, default=np.inf) and len(found) < _MOST_BACKGROUNDS:
            found.append(median.copy())
    return np.array(found)


def _score_display(screens: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pixels that show the score, their shades at each score, and those scores."""
    flickers = np.zeros(screens[0].size, bool)
    looks = {}
    for score in np.unique(points).tolist():
        shown = screens[points == score][_SETTLING:-_SETTLING]
        if len(shown):
            flickers |= (shown != shown[0]).any(0).ravel()
            looks[score] = shown[0].flatten()
    pictures = np.array(list(looks.values()) or [screens[0].ravel()])
    pixels = np.flatnonzero(~flickers & (pictures != pictures[0]).any(0))
    return pixels, pictures[:, pixels], np.array(list(looks) or [0])
