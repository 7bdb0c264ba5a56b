"""Checkpoints: a named set of state dicts, with what is needed to rebuild the agent."""

import dataclasses
import pickle
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from atarilab import launcher
from atarilab.errors import RunError, UsageError
from atarilab.runs import files

FORMAT_VERSION = 1
LATEST, PREVIOUS, BEST = "latest.pt", "previous.pt", "best.pt"


class Stateful(Protocol):
    """Anything that can be part of a checkpoint."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file: tensors and plain values only."""

    algorithm: str
    config: dict[str, Any]
    blueprints: dict[str, dict[str, Any]]
    """For each part that is a network, the arguments that build it."""
    step: int
    parts: dict[str, Any]

    def env_id(self, allow_import: bool = False) -> str:
        """The environment it was trained on. An id that would import a module needs the user's consent."""
        env = str(self.config.get("env"))
        if ":" in env and not allow_import:
            raise UsageError(
                f"this checkpoint's environment {env!r} imports a module. If you trust it: --allow-import."
            )
        return env


class DamagedError(UsageError):
    """A file is not a whole checkpoint."""


def write(checkpoint: Checkpoint, path: Path, keep_old_as: Path | None = None) -> None:
    """Writes `path` whole or not at all."""
    try:
        path.parent.mkdir(exist_ok=True)
        with files.replacing(path, keep_old_as) as file:
            torch.save({"format_version": FORMAT_VERSION, **vars(checkpoint)}, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(f"cannot write {path}: {cause}. Earlier checkpoints are intact.") from error


def read(path: Path) -> Checkpoint:
    """Loads onto the CPU, running no code from the file."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the archive's checksums
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(contents, dict):
            raise TypeError
        version = contents.pop("format_version")
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} has checkpoint format {version}, newer than this atarilab reads. Upgrade it.")
        return Checkpoint(**contents)
    except PermissionError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except (OSError, EOFError, zipfile.BadZipFile, pickle.PickleError, RuntimeError, ValueError, KeyError, TypeError):
        raise DamagedError(f"{path} is damaged, or is not an atarilab checkpoint.") from None


def read_newest(run_dir: Path) -> tuple[Checkpoint, Path] | None:
    """A run's latest checkpoint or, loudly, the one before it. None if it has neither."""
    paths = [path for name in (LATEST, PREVIOUS) if (path := run_dir / "checkpoints" / name).exists()]
    for path in paths:
        try:
            return read(path), path
        except DamagedError as error:
            if path == paths[-1]:
                raise UsageError(f"{error} The run has no earlier one: restore a copy, or start a new run.") from None
            print(f"warning: {error} Using {paths[-1]} instead.", file=sys.stderr)
    return None


def locate(path: Path, best: bool = False) -> tuple[Checkpoint, Path]:
    """The checkpoint that a user means by a file or a run folder."""
    if path.is_file():
        return read(path), path
    if not path.is_dir():
        raise UsageError(f"{path} does not exist. Name a checkpoint file or a run folder.")
    if best:
        file = path / "checkpoints" / BEST
        if not file.is_file():
            raise UsageError(f"{path} has no best checkpoint, as no score has been recorded yet. Drop --best.")
        return read(file), file
    if found := read_newest(path):
        return found
    raise UsageError(f"{path} holds no checkpoint. Name a run folder, or train first: {launcher.spell('train_rnd')}")
