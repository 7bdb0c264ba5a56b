"""A copy of a run's logs on Weights & Biases. No failure here reaches the trainer."""

import contextlib
import importlib.util
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from atarilab.errors import RunError, UsageError, note, say
from atarilab.logs import reading, recorder
from atarilab.storage import files

STATE = "wandb.json"
"""In a run folder: which W&B run it is, and the last step that was handed over."""
_PATIENCE = 60.0  # seconds for a login, for the start, and for the last uploads


def require() -> None:
    """Refuses `--wandb` without the package, before anything is trained."""
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # a folder of W&B's logs is no package
        raise UsageError("--wandb needs the wandb package. Run `pip install wandb`, or train with --no-wandb.")


def _read_state(run_dir: Path) -> dict[str, Any]:
    new = {"id": uuid.uuid4().hex[:12], "project": os.environ.get("WANDB_PROJECT") or "atarilab", "entity": None}
    new_state = new | {"step": -1}
    if not (run_dir / STATE).exists():
        return new_state
    try:
        saved = json.loads((run_dir / STATE).read_bytes())
        return {name: saved[name] for name in new} | {"step": int(saved["step"])}
    except (ValueError, KeyError, TypeError):
        note(f"{run_dir / STATE} is damaged, so this is a new W&B run. It gets all of the metrics so far.")
        return new_state


class Tracker:
    """One W&B run for each run folder, however often that is resumed. After a failure it says so, and does nothing.

    `seconds` is the training time so far. `told_to_stop` says when not to wait for a video.
    """

    def __init__(
        self,
        run_dir: Path,
        config: Mapping[str, Any],
        seconds: float,
        video_minutes: float,
        told_to_stop: Callable[[], bool],
    ) -> None:
        self._dir = run_dir
        self._video_period = 60 * video_minutes
        self._saved_at = seconds
        self._told_to_stop = told_to_stop
        self._recording: recorder.Recording | None = None
        self._final_step: int | None = None
        self._run: Any = None
        self._has_failed = False
        with self._surviving():
            self._start(config)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            if not self._has_failed:
                note(f"W&B has failed ({cause}). Training goes on without it, and --resume sends the missed metrics.")
            self._has_failed = True

    def _start(self, config: Mapping[str, Any]) -> None:
        import wandb

        self._wandb = wandb
        self._state = _read_state(self._dir)
        self._write_state()  # first, so that a kill cannot leave a W&B run that the folder does not know
        self._run = wandb.init(
            id=self._state["id"],
            project=self._state["project"],
            entity=self._state["entity"],
            name=os.environ.get("WANDB_NAME") or self._dir.resolve().name,
            dir=self._dir.absolute(),
            resume="allow",
            reinit="create_new",  # beside any run of the caller's own
            settings=wandb.Settings(
                console="off", silent=True, login_timeout=_PATIENCE, init_timeout=_PATIENCE, finish_timeout=_PATIENCE
            ),
        )
        self._state["entity"] = self._run.entity or None
        self._run.config.update(dict(config), allow_val_change=True)
        # W&B's own step must never fall, and a run's does when it goes back to a checkpoint.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        say(f"W&B         {f'offline, in {self._dir}/wandb' if self._run.offline else self._run.url}")
        self._catch_up()

    def _catch_up(self) -> None:
        """Sends the log points that were written while there was no tracker."""
        path = self._dir / reading.METRICS
        steps, offsets = reading.index_points(path)
        for line in reading.lines_at(path, offsets[steps > self._state["step"]]):
            self._run.log(json.loads(line))
        self._state["step"] = int(steps.max(initial=-1))

    def _write_state(self) -> None:
        with files.replacing(self._dir / STATE) as file:
            file.write(json.dumps(self._state).encode() + b"\n")

    def write_point(self, point: Mapping[str, float]) -> None:
        """A line of metrics.jsonl."""
        if self._has_failed:
            return
        with self._surviving():
            self._run.log(dict(point))
            self._state["step"] = int(point["step"])
            self._send_video()

    def write_image(self, name: str, pixels: np.ndarray, step: int) -> None:
        """An RGB picture, such as the map of the rooms."""
        if self._has_failed:
            return
        with self._surviving():
            self._run.log({"step": step, name: self._wandb.Image(pixels)})

    def note_checkpoint(self, step: int, seconds: float, finished: bool) -> None:
        """The latest checkpoint has just been written. A video is made of it, if one is due."""
        if self._has_failed:
            return
        with self._surviving():
            self._write_state()
            period = self._video_period
            if period and finished:
                self._final_step = step
            elif period and self._recording is None and not self._told_to_stop():
                if seconds // period > self._saved_at // period:
                    self._recording = recorder.Recording(self._dir, step)
                self._saved_at = seconds

    def _send_video(self, wait: bool = False) -> None:
        """If the recording has ended."""
        if self._recording is None:
            return
        if wait:
            self._recording.wait(give_up=self._told_to_stop)
        try:
            video = self._recording.poll()
        except RunError as error:
            note(f"W&B gets no videos, as recording one failed: {error}")
            self._video_period = 0.0
            self._end_recording()
            return
        if video is not None:
            self._end_recording()
            self._run.log({"step": video.step, "video": self._wandb.Video(str(video.path), format="mp4")})

    def _end_recording(self) -> None:
        if self._recording is not None:
            self._recording.close()
            self._recording = None

    def _send_last_videos(self) -> None:
        self._send_video(wait=True)
        if self._final_step is not None and self._video_period and not self._told_to_stop():
            say("Recording a video for W&B.")
            self._recording = recorder.Recording(self._dir, self._final_step)
            self._send_video(wait=True)

    def close(self, crashed: bool = False) -> None:
        """Sends the last video and ends the W&B run."""
        try:
            if not (self._has_failed or crashed):
                with self._surviving():
                    self._send_last_videos()
        finally:
            self._end_recording()
        if self._run is not None:
            with self._surviving():
                self._run.finish(exit_code=int(crashed))
                self._write_state()
