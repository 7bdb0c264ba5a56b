"""Videos of a run in progress. enjoy.py makes them in a process of its own, so that training cannot notice."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from atarilab.errors import RunError
from atarilab.system import signals

_VIDEO_SECONDS = 30
_PATIENCE = 300.0  # seconds that one recording may take
_POLL_SECONDS = 0.1


class Video(NamedTuple):
    """A whole file, of the agent at `step`."""

    step: int
    path: Path


class Recording:
    """Of the latest checkpoint in `run_dir`, which is that of `step`. It begins at once."""

    def __init__(self, run_dir: Path, step: int) -> None:
        run_dir = run_dir.absolute()
        self._video = Video(step, run_dir / "videos" / f"step-{step}.mp4")
        self._deadline = time.monotonic() + _PATIENCE
        self._scratch = tempfile.TemporaryDirectory(prefix=".recording-", dir=run_dir, ignore_cleanup_errors=True)
        self._film = Path(self._scratch.name) / "film.mp4"
        self._errors = Path(self._scratch.name) / "errors"
        arguments = [str(run_dir), "--record", str(self._film), "--max-seconds", str(_VIDEO_SECONDS)]
        # A signal that is sent to the whole process group is the trainer's to answer.
        with signals.blocked(), self._errors.open("wb") as errors:
            self._process = subprocess.Popen(
                # The code that it imports is the code that is training.
                [sys.executable, "-P", "-m", "atarilab", "enjoy", *arguments, "--allow-import"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )

    def poll(self) -> Video | None:
        """The video, once it is whole. A recording that has failed raises RunError."""
        status = self._process.poll()
        if status is None and time.monotonic() > self._deadline:
            raise RunError(f"it took more than {_PATIENCE:.0f} seconds")
        if status is None:
            return None
        if status or not self._film.is_file():
            lines = self._errors.read_text(errors="replace").strip().splitlines()
            raise RunError(lines[-1].removeprefix("error: ") if lines else f"enjoy.py ended with status {status}")
        self._video.path.parent.mkdir(exist_ok=True)
        self._film.replace(self._video.path)
        return self._video

    def wait(self, give_up: Callable[[], bool]) -> None:
        """Until `poll` has its answer, or `give_up` is true."""
        while self._process.poll() is None and time.monotonic() <= self._deadline and not give_up():
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """Ends it if it is still running, and removes what it has half written."""
        if self._process.poll() is None:
            self._process.kill()
            self._process.wait()
        self._scratch.cleanup()
