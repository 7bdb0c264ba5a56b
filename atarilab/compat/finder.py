"""Import hooks: an old module's name gives today's module, and today's modules gain their old names as they load."""

import importlib
import sys
from collections.abc import Sequence
from importlib import abc, machinery
from types import ModuleType

from atarilab.compat import aliases, names


class _Moved(abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(names.MODULES[module.__name__])


class _Changed(machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        aliases.keep_released_names(vars(module))


class _Finder(abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> machinery.ModuleSpec | None:
        if name in names.PACKAGES:
            return machinery.ModuleSpec(name, loader=None, is_package=True)
        if name in names.MODULES:
            return machinery.ModuleSpec(name, _Moved())
        if not (name.startswith("atarilab.") and name in names.CHANGED):
            return None
        spec = machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Changed(name, spec.origin)
        return spec


def install() -> None:
    """Called once, as the package is imported. It imports nothing until it is asked to."""
    sys.meta_path.insert(0, _Finder())
