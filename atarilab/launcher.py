"""The `atarilab` command: runs a script from wherever it is installed."""

import importlib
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
}
IN_PACKAGE = {
    "report": "atarilab.analysis.report",
    "compare": "atarilab.analysis.compare",
    "sweep": "atarilab.sweeps.sweep",
}
"""The commands that are not scripts, and their modules."""


def scripts_folder() -> Path:
    """Where the top-level files are: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "scripts" if (package / "scripts").is_dir() else package.parent


def spell(script: str) -> str:
    """The command that runs `script` (such as train_rnd) the way this process was run, for use in messages."""
    launcher, _, command = sys.argv[0].rpartition(" ")
    if command in COMMANDS:
        return f"{launcher} {script.replace('_', '-')}"
    file = scripts_folder() / f"{script}.py"
    return f"python {file.name if file.parent == Path.cwd() else shlex.quote(str(file))}"


def load(command: str) -> ModuleType:
    """The module behind a command."""
    if sys.path[0] != str(scripts_folder()):
        sys.path.insert(0, str(scripts_folder()))  # ahead of the user's own utils.py; spawned workers inherit it
    return importlib.import_module(IN_PACKAGE.get(command, command.replace("-", "_")))


def main(argv: Sequence[str] | None = None, name: str = "atarilab") -> None:
    """Calls the `main()` of the script that the first argument names."""
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(f"usage: {name} COMMAND [--help]\n")
        print("\n".join(f"  {word:<13}{purpose}" for word, purpose in COMMANDS.items()))
        return
    if command == "--version":
        print(atarilab.__version__)
        return
    with exit_status():
        if command not in COMMANDS:
            known = ", ".join(COMMANDS)
            raise UsageError(f"unknown command {command!r}.{suggest(command, COMMANDS)} The commands are {known}.")
    sys.argv = [f"{name} {command}", *rest]
    load(command).main(rest)
