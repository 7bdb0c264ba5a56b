"""Showing frames in a window, at a set speed."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable

import numpy as np

from atarilab.opencv import cv2

_TITLE = "atarilab"
_QUIT_KEYS = (ord("q"), 27)
_PAUSE_KEY = ord(" ")
_LONGEST_CATCH_UP = 0.25  # seconds


def available() -> bool:
    """Whether a window can open. Another process tries first, because OpenCV aborts the one in which it fails."""
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        return False
    trial = [sys.executable, "-P", "-c", f"import cv2; cv2.namedWindow({_TITLE!r})"]
    try:
        return subprocess.run(trial, capture_output=True, timeout=30).returncode == 0
    except subprocess.TimeoutExpired:
        return False


class Pacer:
    """Keeps a fixed schedule, so that the time spent thinking and drawing does not add to each frame."""

    def __init__(self, fps: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._period = 1 / fps
        self._clock = clock
        self._due = -float("inf")

    def next_frame(self) -> float:
        """Seconds until the next frame is due. Negative when it is late; after a long stall the schedule restarts."""
        now = self._clock()
        self._due = self._due + self._period if now - self._due < self._period + _LONGEST_CATCH_UP else now
        return self._due - now


def show(frames: Iterable[np.ndarray], fps: float) -> None:
    """Plays RGB frames until they end or the user quits. A screen too slow for `fps` skips frames, not time."""
    cv2.namedWindow(_TITLE, cv2.WINDOW_AUTOSIZE | cv2.WINDOW_GUI_NORMAL)
    pacer = Pacer(fps)
    skipped = 0
    try:
        for frame in frames:
            wait = pacer.next_frame()
            if wait < -1 / fps and skipped < fps / 10:
                skipped += 1
                continue
            skipped = 0
            time.sleep(max(wait, 0))
            cv2.imshow(_TITLE, cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
            key = cv2.waitKey(1)
            if key == _PAUSE_KEY:
                key = cv2.waitKey(50)
                while key not in (_PAUSE_KEY, *_QUIT_KEYS) and _is_open():
                    key = cv2.waitKey(50)
            if key in _QUIT_KEYS or not _is_open():
                return
    finally:
        cv2.destroyAllWindows()


def _is_open() -> bool:
    try:
        return cv2.getWindowProperty(_TITLE, cv2.WND_PROP_VISIBLE) != 0  # backends that cannot tell give -1
    except cv2.error:
        return False
