"""The `atarilab` command: runs a script from wherever it is installed."""

import hashlib
import importlib
import importlib.util
import runpy
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import atarilab
from atarilab.errors import UsageError, exit_status, suggest

COMMANDS = {
    "train-rnd": "train PPO, with the RND bonus or without",
    "train-dqn": "train Rainbow, or another agent of the DQN family",
    "train-a3c": "train A3C, feed-forward or with an LSTM",
    "train-route": "search for a route through a hard game, then learn it",
    "enjoy": "watch or record a trained agent",
    "evaluate": "score a trained agent on whole games",
    "report": "write a page that says whether a run is stuck, and why",
    "compare": "draw the learning curves of many runs",
    "sweep": "train a grid of games, seeds and settings",
    "check": "test every trainer on this machine, and time it",
}
IN_PACKAGE = {
    "report": "atarilab.analysis.report",
    "compare": "atarilab.analysis.compare",
    "sweep": "atarilab.sweeps.sweep",
    "check": "atarilab.checks.check",
}
"""The commands that are not scripts, and their modules."""

_own_script_runner = ""  # the command that started a user's own script, if that was not python


def scripts_folder() -> Path:
    """Where the top-level files are: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "scripts" if (package / "scripts").is_dir() else package.parent


def spell(script: str) -> str:
    """The command that runs `script` (such as train_rnd) the way this process was run, for use in messages."""
    return spell_file(scripts_folder() / f"{script}.py")


def spell_file(file: Path) -> str:
    """As `spell`, for any script."""
    stock = file.parent == scripts_folder() and file.stem.replace("_", "-") in COMMANDS
    path = shlex.quote(str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file))
    program, _, command = sys.argv[0].rpartition(" ")
    if command not in COMMANDS:
        program = _own_script_runner
    if not program:
        return f"python {path}"
    return f"{program} {file.stem.replace('_', '-') if stock else path}"


def _find_scripts_first() -> None:
    if sys.path[0] != str(scripts_folder()):
        sys.path.insert(0, str(scripts_folder()))  # ahead of the user's own utils.py; spawned workers inherit it


def load(command: str) -> ModuleType:
    """The module behind a command."""
    _find_scripts_first()
    return importlib.import_module(IN_PACKAGE.get(command, command.replace("-", "_")))


def _require_script(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"there is no file {path}. Give the script's path from the current folder.")


def import_file(path: Path) -> ModuleType:
    """A user's own script, as a module. This runs the file, but not its `main()`."""
    _require_script(path)
    path = path.resolve()
    name = "atarilab_own_" + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    _find_scripts_first()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, SyntaxError | ImportError):
            raise UsageError(f"{path} cannot be loaded: {error}.") from None
        raise
    return module


def _run_file(path: Path, arguments: Sequence[str], program: str) -> None:
    """As `python path`, with `utils`, `envs` and `models` importable wherever atarilab is installed."""
    global _own_script_runner
    _own_script_runner = program
    _find_scripts_first()
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path), *arguments]
    runpy.run_path(str(path), run_name="__main__")


def main(argv: Sequence[str] | None = None, name: str = "atarilab") -> None:
    """Calls the `main()` of the script that the first argument names."""
    arguments = sys.argv[1:] if argv is None else argv
    command, *rest = arguments or ["--help"]
    if command in ("-h", "--help"):
        print(f"usage: {name} COMMAND [--help]\n")
        for word, purpose in (COMMANDS | {"FILE.py": "run your own copy of a training script"}).items():
            print(f"  {word:<13}{purpose}")
        return
    if command == "--version":
        print(atarilab.__version__)
        return
    with exit_status():
        if command.endswith(".py"):
            _require_script(Path(command))
        elif command not in COMMANDS:
            known = ", ".join(COMMANDS)
            raise UsageError(f"unknown command {command!r}.{suggest(command, COMMANDS)} The commands are {known}.")
    if command.endswith(".py"):
        _run_file(Path(command), rest, name)
    else:
        sys.argv = [f"{name} {command}", *rest]
        load(command).main(rest)
