"""Which code makes a run: its script, the files that define its networks, and what is not yet committed."""

import ast
import dataclasses
import functools
import hashlib
import importlib
import math
import re
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import atarilab
from atarilab import launcher
from atarilab.errors import UsageError, note
from atarilab.storage import files

CODE = "code"
"""In a run folder. It holds from-step-N/ for each version of the code that has trained the run."""
_DIFF = "uncommitted.diff"
_PACKAGE = Path(atarilab.__file__).resolve().parent
_STOCK = {"models.py", *(f"{command.replace('-', '_')}.py" for command in launcher.COMMANDS)}


@dataclasses.dataclass(frozen=True)
class Source:
    """A Python file, as a run records it. Two are equal if they are the same script, whatever was edited or moved."""

    name: str
    stock: bool
    """It is one of atarilab's own files, in its own place."""
    path: str = dataclasses.field(default="", compare=False)
    digest: str = dataclasses.field(default="", compare=False)

    @classmethod
    def of(cls, file: Path) -> "Source":
        file = file.resolve()
        stock = file.parent == launcher.scripts_folder() and file.name in _STOCK
        return cls(file.name, stock, str(file), _digest(file))

    @classmethod
    def trainer(cls, algorithm: str) -> "Source":
        """atarilab's script for `algorithm`, which a run that names no script is taken to be from."""
        return cls(f"train_{algorithm}.py", stock=True)

    def is_namesake_of(self, other: "Source") -> bool:
        """Whether two of a user's scripts share a name and nothing else: neither was edited or moved into the other."""
        comparable = not self.stock and self.path and other.path
        return bool(comparable) and self.path != other.path and self.digest != other.digest

    @property
    def label(self) -> str:
        """Its name, after its folder's if atarilab has a file of that name too."""
        if self.stock or self.name not in _STOCK:
            return self.name
        return f"{Path(self.path).parent.name}/{self.name}"

    @property
    def command(self) -> str:
        """What a user types to run it."""
        return launcher.spell_file(launcher.scripts_folder() / self.name if self.stock else Path(self.path))


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def file_of(cls: Any) -> Path | None:
    """The file that defines a class or a function. None for one of the package, or one typed into a notebook."""
    name = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not name or not Path(name).is_file():
        return None
    file = Path(name).resolve()
    in_package = file.is_relative_to(_PACKAGE) and file.parent != launcher.scripts_folder()
    return None if in_package else file


def program() -> Path | None:
    """The file that was started, if it is the user's own. It may have changed a script before calling it."""
    file = Path(str(getattr(sys.modules.get("__main__"), "__file__", ""))).resolve()
    places = [_PACKAGE, Path(sysconfig.get_path("stdlib")), *map(Path, site.getsitepackages())]
    installed = any(file.is_relative_to(place.resolve()) for place in places)
    return file if file.suffix == ".py" and file.is_file() and not installed else None


def _imported_names(file: Path) -> list[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # loading it says so
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
    return names


def with_neighbours(file: Path) -> list[Path]:
    """`file`, and the user's files beside it that it imports, directly or through each other."""
    found = [file.resolve()]
    for importer in found:
        for name in _imported_names(importer):
            neighbour = importer.with_name(f"{name}.py")
            is_ours = neighbour.parent == launcher.scripts_folder() and name in ("envs", "models", "utils")
            if neighbour.is_file() and neighbour not in found and not is_ours:
                found.append(neighbour)
    return found


def script_of(config_class: type, algorithm: str) -> Source:
    """A run's script is the file that defines its config."""
    file = file_of(config_class)
    return Source.of(file) if file else Source.trainer(algorithm)


def describe_class(cls: type) -> dict[str, Any]:
    """What `find_class` needs, as plain values."""
    file = None if "." in cls.__module__ else file_of(cls)  # a package's module is found by its name
    source = dataclasses.asdict(Source.of(file)) if file else None
    return {"name": cls.__qualname__, "module": cls.__module__, "source": source}


def locate(source: Source, checkpoint_file: Path | None) -> Path:
    """A user's file as it trained a checkpoint: the original if it has not changed, or else the run folder's copy."""
    places = [Path(source.path), Path(source.name)]
    if checkpoint_file:
        copies = (checkpoint_file.parent.parent / CODE).glob("*/*.py")
        places += [checkpoint_file.with_name(source.name), *(copy for copy in copies if copy.name == source.name)]
    found = [place for place in places if place.is_file()]
    if not found:
        raise UsageError(
            f"this checkpoint needs {source.name}, which was at {source.path}. Put it beside the checkpoint."
        )
    unchanged = [place for place in found if _digest(place) == source.digest]
    if not unchanged:
        note(f"{found[0]} has changed since it trained this checkpoint.")
    home = str(Path(source.path).parent)
    if home not in sys.path:
        sys.path.append(home)  # for the files that were beside it
    return (unchanged or found)[0]


def load(source: Source, checkpoint_file: Path | None) -> ModuleType:
    """Imports what `locate` finds."""
    return launcher.import_file(locate(source, checkpoint_file))


def find_class(described: dict[str, Any], checkpoint_file: Path | None) -> Any:
    """The class that `describe_class` described. This runs the code that defines it."""
    try:
        if described["source"]:
            module = load(Source(**described["source"]), checkpoint_file)
        else:
            module = importlib.import_module(described["module"])
        return functools.reduce(getattr, described["name"].split("."), module)
    except (ImportError, AttributeError):
        raise UsageError(
            f"{described['module']} has no class {described['name']}. Define a network at the top level of a file."
        ) from None


@functools.cache
def _git(folder: Path, *arguments: str) -> bytes | None:
    """None outside a repository. It is asked once, as the code that a process has loaded does not change."""
    try:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def git_commit(folder: Path = _PACKAGE.parent) -> str | None:
    """The commit that `folder` is checked out at, with "-dirty" if there are uncommitted changes."""
    if folder == _PACKAGE.parent and not (folder / ".git").exists():  # installed, perhaps inside a user's repository
        return None
    described = _git(folder, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    return described.decode().strip() if described else None


def _uncommitted(folders: Iterable[Path]) -> bytes:
    """For each repository, a line that names its commit, then the changes to its Python and TOML files."""
    sections = {}
    for folder in folders:
        commit = git_commit(folder)
        if commit:
            changes = _git(folder, "diff", "--no-color", "--no-ext-diff", "HEAD", "--", ":/*.py", ":/*.toml")
            sections[commit] = f"# on commit {commit}\n".encode() + (changes or b"")
    return b"".join(sections.values())


def _versions(run_dir: Path) -> dict[int, Path]:
    """The folders of a run's code, by the step from which each trained it, earliest first."""
    matches = (re.fullmatch(r"from-step-(\d+)", folder.name) for folder in (run_dir / CODE).glob("*"))
    return dict(sorted((int(match[1]), run_dir / CODE / match[0]) for match in matches if match))


def version_at(run_dir: Path, step: float = math.inf) -> Path | None:
    """The folder of the code that trained the run up to `step`. None if the run has kept none."""
    earlier = [folder for first_step, folder in _versions(run_dir).items() if first_step < max(step, 1)]
    return earlier[-1] if earlier else None


def differing(version: Path, own_files: Iterable[Path]) -> list[str]:
    """The names of those of `own_files` that are not as the folder `version` has kept them."""
    kept = [file for file in own_files if (version / file.name).is_file()]
    return [file.name for file in kept if _digest(file) != _digest(version / file.name)]


def note_changes(run_dir: Path, own_files: Iterable[Path]) -> None:
    """For a finished run: says which of the user's files are no longer what trained it."""
    version = version_at(run_dir)
    changed = differing(version, (file for file in own_files if not Source.of(file).stock)) if version else []
    if changed:
        note(f"{' and '.join(changed)} changed since this run finished. The version that trained it is in {version}.")


def _fingerprints(version: Path) -> dict[str, bytes]:
    """A digest of each kept file, and of the uncommitted changes, whatever commit they are on."""
    contents = {file.name: file.read_bytes() for file in version.glob("*.py")}
    diff = (version / _DIFF).read_bytes() if (version / _DIFF).is_file() else b""
    contents["the uncommitted changes"] = re.sub(rb"(?m)^# on commit .*\n", b"", diff)
    return {name: hashlib.sha256(data).digest() for name, data in contents.items()}


def changed_between(run_dirs: Iterable[Path]) -> list[str]:
    """The files of which these runs have kept more than one version, or that only some of them used."""
    versions = [_fingerprints(folder) for run_dir in run_dirs for folder in _versions(run_dir).values()]
    names = {name for version in versions for name in version}
    changed = sorted(name for name in names if len({version.get(name) for version in versions}) > 1)
    return [name for name in changed if name.endswith(".py")] or changed


def keep(run_dir: Path, step: int, own_files: Iterable[Path]) -> None:
    """Copies the code into the run folder, unless it is what trained the run so far. A change is said."""
    own_files = list(own_files)
    code = {file.name: file.read_bytes() for file in own_files}
    diff = _uncommitted([_PACKAGE.parent, *(file.parent for file in own_files if not Source.of(file).stock)])
    if diff:
        code[_DIFF] = diff
    earlier = [version for first_step, version in _versions(run_dir).items() if first_step <= step]
    before = {file.name: file.read_bytes() for file in earlier[-1].iterdir() if file.is_file()} if earlier else {}
    if before == code:
        return
    changed = [name for name in code if name != _DIFF and before.get(name) != code[name]]
    folder = run_dir / CODE / f"from-step-{step}"
    if before and step:
        note(f"{' and '.join(changed) or 'the code'} changed since this run stopped. The new version is in {folder}.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _DIFF).unlink(missing_ok=True)
    for name, contents in code.items():
        with files.replacing(folder / name) as file:
            file.write(contents)
