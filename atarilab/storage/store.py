"""Bulky parts of checkpoints, kept as files named by their contents, so that a save writes only what has changed."""

import hashlib
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from atarilab.storage import files


def _name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class MemoryStore:
    """For parts that belong to no run folder."""

    def __init__(self) -> None:
        self._contents: dict[str, bytes] = {}

    def put(self, data: bytes) -> str:
        """Keeps `data`, and returns its name."""
        name = _name(data)
        self._contents[name] = data
        return name

    def get(self, name: str) -> bytes:
        """What was kept under `name`."""
        return self._contents[name]


class Store:
    """As `MemoryStore`, in the folder `replay` beside a run's checkpoints."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints" / "replay"

    def put(self, data: bytes) -> str:
        self.folder.mkdir(parents=True, exist_ok=True)
        name = _name(data)
        with files.replacing(self._path(name)) as file:  # even if it exists, as it may be damaged
            file.write(data)
        return name

    def get(self, name: str) -> bytes:
        return self._path(name).read_bytes()

    def damaged(self, names: Iterable[str]) -> Path | None:
        """The first of these files that is missing or altered."""
        for name in names:
            try:
                if _name(self.get(name)) != name:
                    return self._path(name)
            except (OSError, ValueError):
                return self.folder / f"{name}.zst"
        return None

    def keep_only(self, names: Collection[str]) -> None:
        """Deletes the other pieces, and whatever a killed save left behind."""
        for path in self.folder.glob("*.zst*"):
            if path.suffix != ".zst" or path.stem not in names:
                path.unlink()

    def _path(self, name: str) -> Path:
        if not re.fullmatch("[0-9a-f]{32}", name):
            raise ValueError(f"{name!r} names no piece")
        return self.folder / f"{name}.zst"
