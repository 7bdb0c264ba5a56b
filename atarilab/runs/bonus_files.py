"""The files of a user's bonus: which a run keeps, whether they have changed, and which to play a checkpoint with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from atarilab.errors import UsageError, note
from atarilab.exploration import catalogue
from atarilab.runs import sources
from atarilab.runs.checkpoints import Checkpoint


def of_settings(values: Mapping[str, Any]) -> list[Path]:
    """The files of the bonus that a run's settings name. A built-in bonus has none. Nothing is run."""
    file = catalogue.file_of(str(values.get("bonus")))
    return sources.with_neighbours(file) if file and file.is_file() else []


def for_playing(checkpoint: Checkpoint) -> Path | None:
    """The bonus's file as it was when it trained `checkpoint`, from any folder. None for a built-in bonus.

    That is the run's copy. An original that has not changed is as good, and can find the data beside it.
    """
    named = catalogue.file_of(checkpoint.init_kwargs["bonus"]["settings"]["bonus"])
    if named is None:
        return None
    source = checkpoint.classes.get("bonus", {}).get("source")
    recorded = [Path(source["path"]).with_name(named.name)] if source else []
    originals = [file for file in (*recorded, named) if file.is_file()]
    version = checkpoint.file and sources.version_at(checkpoint.file.parent.parent, checkpoint.step)
    if version and (version / named.name).is_file():
        unchanged = (file for file in originals if not sources.differing(version, sources.with_neighbours(file)))
        return next(unchanged, version / named.name)
    beside = [checkpoint.file.with_name(named.name)] if checkpoint.file else []
    found = [file for file in (*beside, *originals) if file.is_file()]
    if not found:
        raise UsageError(f"this checkpoint's bonus needs {named}, and there is no copy. Put it beside the checkpoint.")
    if source and source["name"] == named.name and sources.Source.of(found[0]).digest != source["digest"]:
        note(f"{found[0]} has changed since it trained this checkpoint.")
    return found[0]
