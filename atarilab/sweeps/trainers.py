"""What a sweep file's `trainer` means: one of the built-in scripts, or a user's own."""

import re
from pathlib import Path
from types import ModuleType

from atarilab import launcher
from atarilab.errors import UsageError
from atarilab.runs.config import RunConfig
from atarilab.storage import files

_BUILT_IN = [command.removeprefix("train-") for command in launcher.COMMANDS if command.startswith("train-")]


def command_for(trainer: object, sweep_file: Path) -> str:
    """The launcher's first argument: a command such as train-rnd, or a script's whole path."""
    text = str(trainer)
    name = re.sub(r"^train[-_]|\.py$", "", text.lower())
    if text.endswith(".py"):
        for script in (sweep_file.parent / files.expand(text), files.expand(text)):
            if script.is_file():
                return _command_for_file(script.resolve())
    if name in _BUILT_IN:
        return f"train-{name}"
    if text.endswith(".py"):
        raise UsageError(f"{sweep_file}: there is no script {text}, beside that file or in the current folder.")
    raise UsageError(
        f'{sweep_file} must name its trainer, as in trainer = "rnd". '
        f"There are {', '.join(_BUILT_IN)}, or give the path of your own script."
    )


def _command_for_file(script: Path) -> str:
    command = script.stem.replace("_", "-")
    built_in = script.parent == launcher.scripts_folder() and command.removeprefix("train-") in _BUILT_IN
    return command if built_in else str(script)


def _module(command: str) -> ModuleType:
    return launcher.load(command) if command in launcher.COMMANDS else launcher.import_file(Path(command))


def config_class(command: str) -> type[RunConfig]:
    """The trainer's settings. This runs a user's script, though not its `main()`."""
    module = _module(command)
    found = getattr(module, "Config", None)
    if not (isinstance(found, type) and issubclass(found, RunConfig) and callable(getattr(module, "main", None))):
        raise UsageError(
            f"{command} is not a training script. Like train_rnd.py, it needs a main(argv), and a dataclass Config "
            "that extends atarilab.runs.config.RunConfig."
        )
    return found


def presets_folder(command: str) -> Path:
    """Where the trainer's presets are: in its `PRESETS` or else, for a copy of a built-in script, in the original's."""
    own = getattr(_module(command), "PRESETS", None)
    if own is None:
        return Path(command).parent / "configs"
    return Path(own) if Path(own).is_dir() else launcher.scripts_folder() / "configs" / Path(own).name
