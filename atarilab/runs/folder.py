"""Finding, naming, locking and describing run folders."""

import contextlib
import datetime
import importlib.metadata
import itertools
import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import tomli_w

import atarilab
from atarilab import launcher
from atarilab.config import presets, settings
from atarilab.errors import UsageError
from atarilab.runs import checkpoints
from atarilab.runs import config as config_files
from atarilab.storage import files
from atarilab.system import machine

RUNS = Path("runs")
FORMAT_VERSION = 1
_CONTENTS = ("config.toml", "metrics.jsonl", "episodes.csv", "checkpoints")


def holds_run(path: Path) -> bool:
    """Whether a run was started in `path`."""
    return (path / "run.json").is_file() and (path / "config.toml").is_file()


def description(path: Path) -> dict[str, Any]:
    """What run.json says."""
    try:
        found = json.loads((path / "run.json").read_text(encoding="utf-8"))
        version = int(found["format_version"])
        _ = found["algorithm"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(f"{path / 'run.json'} does not describe an atarilab run. Name another folder.") from None
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has run format {version}, newer than this atarilab reads. Upgrade atarilab.")
    return dict(found)


def latest(algorithm: str | None = None) -> Path | None:
    """The run under `runs/` that was written to last, optionally of one algorithm only."""

    def written(path: Path) -> float:
        return max((path / name).stat().st_mtime for name in _CONTENTS if (path / name).exists())

    runs = [file.parent for file in RUNS.rglob("run.json") if holds_run(file.parent)]
    for path in sorted(runs, key=written, reverse=True):
        if algorithm is None or description(path)["algorithm"] == algorithm:
            return path
    return None


def find_checkpoint(name: str, best: bool) -> tuple[checkpoints.Checkpoint, Path]:
    """The checkpoint that a user means by a file, a run folder or nothing (the latest run), and its file."""
    path = files.expand(name) if name else latest()
    if path is None:
        raise UsageError(
            f"there is no run under {RUNS}/. Name a checkpoint, or train one first:\n"
            f"{launcher.spell('train_rnd')} --config laptop --max-minutes 3"
        )
    return checkpoints.locate(path, best)


def saved_settings(path: Path, algorithm: str) -> dict[str, Any]:
    """The settings of the run in `path`, which must be one of `algorithm`."""
    found = description(path)["algorithm"]
    if found != algorithm:
        raise UsageError(f"{path} holds a run of train_{found}.py. Use that script, or another folder.")
    return presets.read_toml(path / "config.toml")


def check(path: Path, algorithm: str, config: config_files.RunConfig) -> None:
    """Refuses a folder in which `config` would overwrite something or continue a different run."""
    if holds_run(path):
        saved = type(config).from_values(saved_settings(path, algorithm))
        changes = [
            f"{settings.flag(name)} was {getattr(saved, name)}, now {getattr(config, name)}"
            for name in config.conflicts(saved)
        ]
        if changes:
            raise UsageError(
                f"{path} holds a run with other settings: {'; '.join(changes)}.\n"
                "Use --resume alone to continue it, or another --run-dir to start a new run."
            )
    elif path.is_file():
        raise UsageError(f"{path} is a file. Give --run-dir a folder.")
    elif taken := [name for name in _CONTENTS if (path / name).exists()]:
        raise UsageError(f"{path} is not a run folder but holds {taken[0]}. Choose another --run-dir.")


def _make_new(algorithm: str, config: config_files.RunConfig) -> Path:
    env = re.sub(r"[^\w.-]+", "-", config.env)
    name = f"{algorithm}-{env}-seed{config.seed}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    attempts = itertools.count(2)
    path = RUNS / name
    RUNS.mkdir(exist_ok=True)
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            path = RUNS / f"{name}-{next(attempts)}"


def _git_commit() -> str | None:
    root = Path(atarilab.__file__).parent.parent
    if not (root / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _describe(algorithm: str, config: config_files.RunConfig, device_name: str) -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "ale-py", "numpy")}
    return {
        "format_version": FORMAT_VERSION,
        "algorithm": algorithm,
        "command": sys.argv,
        "started": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "versions": {"atarilab": atarilab.__version__, "python": platform.python_version(), **versions},
        "adjustable": config.adjustable(),
        "git_commit": _git_commit(),
        "hardware": {"platform": platform.platform(), "cores": machine.cores(), "device": device_name},
    }


@contextlib.contextmanager
def claim(path: Path | None, algorithm: str, config: config_files.RunConfig, device_name: str) -> Iterator[Path]:
    """Makes or reopens a run folder (a new one under `runs/` for None), and holds it for this process alone."""
    try:
        path = path or _make_new(algorithm, config)
        check(path, algorithm, config)
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / ".lock")
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"another process is training in {path}. Stop it, or choose another --run-dir.") from None
    except OSError as error:
        raise UsageError(f"cannot write to {path or RUNS}: {error.strerror}. Choose another --run-dir.") from None
    try:
        if not holds_run(path):
            with files.replacing(path / "run.json") as file:
                file.write(json.dumps(_describe(algorithm, config, device_name), indent=2).encode() + b"\n")
        with files.replacing(path / "config.toml") as file:
            tomli_w.dump(config.values(), file)
        yield path
    finally:
        lock.release()
