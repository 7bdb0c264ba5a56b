"""Reading settings from TOML files."""

import json
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from atarilab.config.settings import THOUSANDS, Settings
from atarilab.errors import UsageError, suggest
from atarilab.storage import files


def find_preset(name: str, presets: Path) -> Path:
    """The file that `--config name` means: a preset in `presets`, or else the user's own file."""
    known = {path.stem: path for path in sorted(presets.glob("*.toml"))}
    if name in known:
        return known[name]
    if files.expand(name).is_file():
        return files.expand(name)
    raise UsageError(
        f"--config {name} is neither a file nor a preset.{suggest(name, known)} The presets are {', '.join(known)}."
    )


def read_preset(
    name: str,
    presets: Path,
    cls: type[Settings] | None = None,
    _seen: tuple[Path, ...] = (),
    *,
    chosen: Mapping[str, Any] | None = None,
    adapt: Callable[[Path, dict[str, Any]], dict[str, Any]] = lambda _path, values: values,
) -> dict[str, Any]:
    """The settings that `--config name` means. A file's `extends` names a preset, or a file beside it, to build on.

    `cls` checks them. If the run's `chosen` settings replace a file's bonus, that bonus's own settings are left out.
    `adapt` may change the values of each file that is in `presets`.
    """
    path = find_preset(name, presets)
    if path.resolve() in _seen:
        raise UsageError(f"{path} extends itself. Remove one `extends`.")
    values = read_toml(path)
    base = values.pop("extends", None)
    if path.resolve().parent == presets.resolve():
        values = adapt(path.resolve(), values)
    if cls and chosen:
        left_behind = cls.left_behind(read_preset(name, presets), chosen)
        values = {key: value for key, value in values.items() if key not in left_behind}
    for key, value in values.items():
        try:
            if cls:
                cls.read(key, value)
        except UsageError as error:
            raise UsageError(f"{_place(path, key)}: {error}") from None
    if base is None:
        return values
    beside = path.parent / str(base)
    base_name = str(beside if beside.is_file() else base)
    return read_preset(base_name, presets, cls, (*_seen, path.resolve()), chosen=chosen, adapt=adapt) | values


def read_toml(path: Path) -> dict[str, Any]:
    """The settings in a file, whose keys may use hyphens or underscores."""
    try:
        table = tomllib.loads(_text(path), parse_float=lambda text: text if THOUSANDS.fullmatch(text) else float(text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{path} is not valid TOML: {error}. Lines look like lr = 1e-4 or env = "pong".') from None
    return normalise_keys(table, path)


def normalise_keys(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A table of the file `path`, with underscores in its keys."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in values:
            raise UsageError(f"{_place(path, name)}: {name} is set twice. Keep one.")
        values[name] = value
    return values


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))  # UTF-8, -16 or -32, marked or not
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None


def _place(path: Path, name: str) -> str:
    """For example 'my.toml, line 3': the last line that sets `name`."""
    pattern = r"""\s*["'\[]?""" + re.escape(name).replace("_", "[-_]") + r"""["']?\s*[=\].]"""
    lines = [number for number, line in enumerate(_text(path).split("\n"), 1) if re.match(pattern, line)]
    return f"{path}, line {lines[-1]}" if lines else str(path)
