"""From a trainer's command line to its config and run folder."""

import argparse
import contextlib
import dataclasses
import io
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from atarilab.errors import UsageError, suggest
from atarilab.runs import checkpoints, files, folder, settings
from atarilab.runs import config as config_files
from atarilab.worlds import games

T = TypeVar("T")
C = TypeVar("C", bound=config_files.RunConfig)
Inherit = Callable[[checkpoints.Checkpoint], dict[str, Any]]

_RUN_FLAGS_HELP = """

--config NAME_OR_PATH: a preset ({presets}) or your own TOML file. Flags win over it.

--run-dir DIR: where the run is kept (default: a new folder under runs/). If DIR holds this run, it continues.

--resume [DIR]: continue DIR (default: the latest run) with its saved settings.

--allow-import: with --resume, import the environment's module or the bonus's file that the run names.
"""

_COUNTS = ConstructorRegistry()


@_COUNTS.primitive_rule
def _count_rule(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[int] | None:
    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="N",
        instance_from_str=lambda words: settings.parse_count(words[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )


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


def _program_name() -> str:
    return Path(sys.argv[0]).name


def parse(default: T, argv: Sequence[str] | None, description: str | None) -> T:
    """The dataclass `default` with the flags in `argv` on top."""
    fields: Any = default
    boxed = io.StringIO()
    try:
        with _COUNTS, contextlib.redirect_stderr(boxed):
            parsed, unknown = tyro.cli(
                type(default),
                args=argv,
                default=default,
                prog=_program_name(),
                description=description,
                return_unknown_args=True,
            )
    except SystemExit as stop:
        if not stop.code:
            raise
        # tyro prints a title, then sections between rules, of which the first is the cause.
        plain = re.sub(r"\x1b\[[0-9;]*m|[│|]", "", boxed.getvalue()).partition("\n")[2]
        cause = next((" ".join(part.split()) for part in re.split("─+|-{5,}", plain) if part.strip()), "bad arguments")
        raise UsageError(f"{cause.rstrip('.')}. See --help.") from None
    if unknown:
        known = [settings.flag(field.name) for field in dataclasses.fields(fields)]
        hint = suggest(unknown[0], known) if unknown[0].startswith("-") else " Switches take no value: --x or --no-x."
        raise UsageError(f"unknown argument {unknown[0]}.{hint} See --help.")
    return parsed


def _with_source(values: dict[str, Any], init_from: str, run_dir: Path | None, inherit: Inherit) -> dict[str, Any]:
    """`values`, with the network and the privileges of the checkpoint `init_from`, and by default its Atari game."""
    begun = run_dir if run_dir and checkpoints.present(run_dir) else None  # it no longer needs the other file
    source, _ = checkpoints.locate(begun or files.expand(init_from))
    note = source.config.get("init_note", "")
    if not begun and (used := config_files.privileges(source.config)):
        note = f"began with weights of {source.step:,} steps, whose training {used}"
    game = games.atari_game(str(source.config.get("env")))
    return ({"env": game} if game else {}) | values | inherit(source) | ({"init_note": note} if note else {})


def parse_trainer(
    cls: type[C],
    algorithm: str,
    presets: Path,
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
        named = files.expand(chosen.resume) if chosen.resume else None
        if named and run_dir and named.resolve() != run_dir.resolve():
            raise UsageError("--resume and --run-dir name different folders. To branch off a run, use --init-from.")
        run_dir = named or run_dir or folder.latest(algorithm)
        if run_dir is None or not folder.holds_run(run_dir):
            raise UsageError(f"no {algorithm} run to resume in {run_dir or folder.RUNS}. Drop --resume to start one.")
        values |= folder.saved_settings(run_dir, algorithm)
        for name in [] if chosen.allow_import else config_files.imports_code(values):
            if not {values[name], f"--{name}={values[name]}"} & set(rest):
                raise UsageError(
                    f"{run_dir} runs code: its {name} is {values[name]!r}. If you trust it: --allow-import."
                )
    if chosen.config is not None:
        values |= config_files.read_preset(chosen.config, presets, cls)
    names = ", ".join(sorted(path.stem for path in presets.glob("*.toml")))
    config = parse(cls.draft(values), rest, (description or "").strip() + _RUN_FLAGS_HELP.format(presets=names))
    if inherit and config.init_from and chosen.resume is None:
        config = parse(cls.draft(_with_source(values, config.init_from, run_dir, inherit)), rest, None)
    if run_dir is not None:
        folder.check(run_dir, algorithm, config)  # now, rather than after the emulators have started
    return config, run_dir
