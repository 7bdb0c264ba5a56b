"""Writing frames to a video that browsers play, or to a GIF."""

import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from atarilab.errors import RunError, UsageError

_ENCODERS = {
    ".mp4": "-c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p -movflags +faststart",
    ".webm": "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -crf 30 -b:v 0 -pix_fmt yuv420p",
    ".gif": "-c:v libx264rgb -preset ultrafast -qp 0",  # a lossless first pass: the palette needs the whole film
}
_GIF_FPS = 20  # divides GIF's 100 ticks a second, and takes every third Atari frame, so flickering sprites show


def check(path: Path) -> None:
    """Refuses a path that `write` could not write, before anything is played."""
    if path.suffix.lower() not in _ENCODERS:
        raise UsageError(f"cannot record to {path}: the name must end in {' or '.join(_ENCODERS)}.")
    if path.is_dir():
        raise UsageError(f"cannot record to {path}: it is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"cannot record to {path}: {error.strerror}. Give --record another path.") from None


def spare_name(path: Path) -> Path:
    """Where an earlier recording can go: for film.mp4, the first of film.1.mp4, film.2.mp4 and so on that is free."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def write(path: Path, frames: Iterable[np.ndarray], fps: float, keep_old_as: Path | None = None) -> int:
    """Encodes RGB frames of one even size, and returns their number. `path` is replaced only by a whole file."""
    check(path)
    kind = path.suffix.lower()
    count = 0
    with tempfile.TemporaryDirectory(prefix=".recording-", dir=path.parent) as name:
        scratch = Path(name)
        encoded = "film.mkv" if kind == ".gif" else f"film{kind}"
        encoder = None
        try:
            for frame in frames:
                if encoder is None:
                    source = f"-f rawvideo -pix_fmt rgb24 -s {frame.shape[1]}x{frame.shape[0]} -r {fps} -i -"
                    thinning = f"-vf fps={min(fps, _GIF_FPS)}:eof_action=pass" if kind == ".gif" else ""
                    encoder = _start(f"{source} {thinning} {_ENCODERS[kind]} {encoded}", scratch)
                assert encoder.stdin is not None
                encoder.stdin.write(frame.tobytes())
                count += 1
        except BrokenPipeError:
            pass  # the encoder has failed, and says why below
        finally:
            if encoder is not None:
                _finish(encoder, scratch)
        if kind == ".gif" and count:
            _finish(_start(f"-i {encoded} -vf palettegen palette.png", scratch), scratch)
            _finish(_start(f"-i {encoded} -i palette.png -lavfi paletteuse=dither=none film.gif", scratch), scratch)
        if count and keep_old_as is not None and path.exists():
            path.replace(keep_old_as)
        if count:
            (scratch / f"film{kind}").replace(path)
    return count


def _start(arguments: str, folder: Path) -> subprocess.Popen[bytes]:
    """ffmpeg never sees a user's file name, and has its own session so that Ctrl-C does not cut the file short."""
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-loglevel", "error", *arguments.split()]
    with (folder / "errors").open("wb") as errors:
        return subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stderr=errors, start_new_session=True)


def _finish(encoder: subprocess.Popen[bytes], folder: Path) -> None:
    with contextlib.suppress(BrokenPipeError):
        encoder.communicate()
    if encoder.wait():
        raise RunError(f"the video encoder failed: {(folder / 'errors').read_text(errors='replace').strip()}")
