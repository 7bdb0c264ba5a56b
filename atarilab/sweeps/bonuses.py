"""Bonuses in a sweep: each has settings of its own, and a file that can change between two of its commands."""

import collections
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from atarilab.config.settings import Settings
from atarilab.errors import UsageError, note
from atarilab.runs import bonus_files, sources
from atarilab.sweeps.job import Job


def _with_own_settings(config_class: type[Settings], settings: Mapping[str, Any]) -> type[Settings] | None:
    """None if the bonus cannot be loaded. That fails its own runs, and not the whole sweep."""
    try:
        return config_class.extended_for(settings)
    except UsageError:
        return None


def of_others(config_class: type[Settings], settings: Mapping[str, Any], bonuses: Iterable[Any]) -> set[str]:
    """Those of a run's `settings` that are the own settings of other `bonuses`, and not of its bonus."""
    known = _with_own_settings(config_class, settings) or config_class
    return {name for bonus in bonuses for name in known.left_behind({**settings, "bonus": bonus}, settings)}


def check(config_class: type[Settings], settings: Mapping[str, Any]) -> None:
    """Refuses an unknown name or a bad value among a run's settings, its bonus's own included."""
    extended = _with_own_settings(config_class, settings)
    unreadable = set() if extended else config_class.left_behind(settings, {"bonus": "none"})
    for name, value in settings.items():
        if name not in unreadable:
            (extended or config_class).read(name, value)


def note_changed_files(jobs: Iterable[Job]) -> None:
    """Says which of the user's bonus files and scripts are no longer what trained the runs that have begun."""
    stale = collections.defaultdict(list)
    for job in jobs:
        version = sources.version_at(job.file(""))
        if version:
            scripts = [Path(job.command)] if job.command.endswith(".py") else []
            for name in sources.differing(version, [*scripts, *bonus_files.of_settings(job.settings)]):
                stale[name].append(job)
    for name, trained in stale.items():
        note(
            f"{name} has changed since it trained {len(trained)} of the runs, such as {trained[0].name}. Finished "
            "runs stay as they are, and the others go on with the new version. To train all anew, choose another --out."
        )
