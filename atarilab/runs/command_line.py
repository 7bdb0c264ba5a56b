"""From a trainer's command line to its config and run folder."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from atarilab.compat import released_presets
from atarilab.config import flags, presets
from atarilab.environments import games, registrations
from atarilab.errors import UsageError, note
from atarilab.runs import checkpoints, folder, sources
from atarilab.runs import config as config_files
from atarilab.storage import files

C = TypeVar("C", bound=config_files.RunConfig)
Inherit = Callable[[checkpoints.Checkpoint], dict[str, Any]]

_RUN_FLAGS_HELP = """

--config NAME_OR_PATH: a preset ({presets}) or your own TOML file. Flags win over it.

--run-dir DIR: where the run is kept (default: a new folder under runs/). If DIR holds this run, it continues.

--resume [DIR]: continue DIR (default: the latest run) with its saved settings.

--allow-import: with --resume, import the environment's module or the bonus's file that the run names.
"""


class _RunFlags(argparse.ArgumentParser):
    """The flags that choose the defaults of all the others, and so are read first."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--config")
        self.add_argument("--run-dir", "--run_dir", type=Path)
        self.add_argument("--resume", nargs="?", const="")
        self.add_argument("--allow-import", "--allow_import", action="store_true")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def _typed_bonus(arguments: Sequence[str]) -> dict[str, Any]:
    """--bonus, if it is among the flags. It decides which other flags there are."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--bonus", nargs="?")
    bonus = parser.parse_known_args(arguments)[0].bonus
    return {"bonus": bonus} if bonus else {}


def _with_source(values: dict[str, Any], init_from: str, run_dir: Path | None, inherit: Inherit) -> dict[str, Any]:
    """`values`, with the network and the privileges of the checkpoint `init_from`, and by default its Atari game."""
    begun = run_dir if run_dir and checkpoints.present(run_dir) else None  # it no longer needs the other file
    source, _ = checkpoints.locate(begun or files.expand(init_from))
    note = source.config.get("init_note", "")
    used = config_files.privileges(source.config)
    if used and not begun:
        note = f"began with weights of {source.step:,} steps, whose training {used}"
    game = games.atari_game(str(source.config.get("env")))
    return ({"env": game} if game else {}) | values | inherit(source) | ({"init_note": note} if note else {})


def _run_to_resume(name: str, run_dir: Path | None, algorithm: str, script: sources.Source) -> Path:
    named = files.expand(name) if name else None
    if named and run_dir and named.resolve() != run_dir.resolve():
        raise UsageError("--resume and --run-dir name different folders. To branch off a run, use --init-from.")
    found = named or run_dir or folder.latest(algorithm, script)
    if found is None or not folder.holds_run(found):
        kind = algorithm if script.stock else script.label
        raise UsageError(f"no {kind} run to resume in {found or folder.RUNS}. Drop --resume to start one.")
    return found


def _resumed_settings(run_dir: Path, algorithm: str, script: sources.Source) -> dict[str, Any]:
    saved = folder.saved_settings(run_dir, algorithm, script)
    if not saved:
        raise UsageError(
            f"{run_dir / 'config.toml'} is empty. Restore it, or continue with the run's first command, "
            f"which run.json holds, and --run-dir {run_dir}."
        )
    return saved


def _refuse_imports(values: dict[str, Any], arguments: Sequence[str], run_dir: Path) -> None:
    """A run folder may be somebody else's. Typing the setting again is consent too."""
    for name in config_files.imports_code(values):
        if not {values[name], f"--{name}={values[name]}"} & set(arguments):
            raise UsageError(f"{run_dir} runs code: its {name} is {values[name]!r}. If you trust it: --allow-import.")


def with_atari_registration(config: C, run_dir: Path | None) -> C:
    """If `env` is a user's registration of an Atari game, `config` with that game, mode and difficulty."""
    found = registrations.atari_settings(config.env) if hasattr(config, "mode") else {}
    if not found:
        return config
    earlier: dict[str, Any] = {}
    if run_dir and folder.holds_run(run_dir):
        earlier = presets.read_toml(run_dir / "config.toml")
    elif config.init_from:
        earlier = checkpoints.locate(files.expand(config.init_from))[0].config
    if earlier.get("env") == config.env:  # those weights know it as an environment with its own rules
        return config
    chosen = {name: value for name, value in found.items() if name == "env" or not getattr(config, name)}
    note(f"{config.env} is an Atari game, so it is played as {' '.join(f'--{k} {v}' for k, v in chosen.items())}.")
    return dataclasses.replace(config, **chosen)


def parse_trainer(
    cls: type[C],
    algorithm: str,
    presets_folder: Path,
    argv: Sequence[str] | None,
    description: str | None,
    inherit: Inherit | None = None,
) -> tuple[C, Path | None]:
    """The config (defaults, then saved settings, then --config, then flags) and the run folder, if one is named.

    `inherit` gives the settings that the network in an --init-from checkpoint needs. Only flags win over them.
    """
    chosen, rest = _RunFlags().parse_known_args(argv)
    run_dir: Path | None = chosen.run_dir and files.expand(chosen.run_dir)
    values: dict[str, Any] = {}
    if chosen.resume is not None:
        script = sources.script_of(cls, algorithm)
        run_dir = _run_to_resume(chosen.resume, run_dir, algorithm, script)
        values |= cls.former_values() | _resumed_settings(run_dir, algorithm, script)
        if not chosen.allow_import:
            _refuse_imports(values, rest, run_dir)
    preset = {} if chosen.config is None else presets.read_preset(chosen.config, presets_folder)
    choices = values | preset | _typed_bonus(rest)
    cls = cls.extended_for(choices)
    for name in cls.left_behind(values, choices):
        del values[name]
    if chosen.config is not None:
        adapt = released_presets.adapter(cls, run_dir)
        values |= presets.read_preset(chosen.config, presets_folder, cls, chosen=choices, adapt=adapt)
    names = ", ".join(sorted(path.stem for path in presets_folder.glob("*.toml")))
    help_text = (description or "").strip() + _RUN_FLAGS_HELP.format(presets=names or "none")
    config = flags.parse(cls.draft(values), rest, help_text)
    if inherit and config.init_from and chosen.resume is None:
        config = flags.parse(cls.draft(_with_source(values, config.init_from, run_dir, inherit)), rest, None)
    config = with_atari_registration(config, run_dir)
    if run_dir is not None:  # now, rather than after the emulators have started
        folder.check(run_dir, algorithm, folder.with_former_settings(config, run_dir))
    return config, run_dir
