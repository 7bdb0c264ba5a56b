"""Using atarilab's top-level files in a process that may have a `utils` or a `models` of its own."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from atarilab import launcher

_NAMES = (
    *("utils", "envs", "models"),
    *(command.replace("-", "_") for command in launcher.COMMANDS if command not in launcher.IN_PACKAGE),
)
_hidden: dict[str, ModuleType] = {}  # atarilab's modules whose names the user has taken


def _is_ours(file: str | None) -> bool:
    return file is not None and Path(file).resolve().parent == launcher.scripts_folder()


def _is_taken(name: str) -> bool:
    """Whether `import name` gives the user something that is not atarilab's."""
    if name in sys.modules:
        return not _is_ours(getattr(sys.modules[name], "__file__", None))
    spec = importlib.util.find_spec(name)
    return spec is not None and not _is_ours(spec.origin)


@contextlib.contextmanager
def visible() -> Iterator[None]:
    """Inside this block the launcher finds atarilab's files. After it, the user's imports mean what they did."""
    taken = [name for name in _NAMES if _is_taken(name)]
    theirs = {name: sys.modules.pop(name) for name in taken if name in sys.modules}
    sys.modules.update({name: _hidden[name] for name in taken if name in _hidden})
    path_before = list(sys.path)
    try:
        yield
    finally:
        for name in taken:
            module = sys.modules.pop(name, None)
            if module is not None and _is_ours(getattr(module, "__file__", None)):
                _hidden[name] = module
        sys.modules.update(theirs)
        added = [entry for entry in dict.fromkeys(sys.path) if entry not in path_before]
        if taken:
            added = [entry for entry in added if entry != str(launcher.scripts_folder())]
        sys.path[:] = [*path_before, *added]  # last, where they hide nothing
