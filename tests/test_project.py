"""The layout, the packaging and the presets."""

import ast
import importlib
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import torch
from packaging.requirements import Requirement

import evaluate
import models
from atarilab import launcher
from atarilab.compat import names
from atarilab.config import presets
from atarilab.errors import UsageError
from atarilab.runs import checkpoints
from support import PRESETS, ROOT, has_logged, refusal, start_script, wait_until

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]
TESTED_EXTRAS = ["minigrid", "optuna", "peers", "ray", "wandb"]
SCRIPTS = {command.replace("-", "_") for command in launcher.COMMANDS.keys() - launcher.IN_PACKAGE.keys()}
SHARED = ["utils", "envs", "models"]
TOP_LEVEL = {*SCRIPTS, *SHARED}
"""The project's own. A user's scripts may lie beside them."""
LAYERS = [
    *("errors", "opencv", "launcher", "storage", "system", "config", "environments", "kernels", "learning"),
    *("exploration", "routes", "logs", "runs", "playing", "analysis", "sweeps", "checks", "api"),
]


def imports(path):
    """Every module that a file names in an import, at any depth, and for `from a import b` also a.b."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def layers_imported_by(path):
    return {name.split(".")[1] for name in imports(path) if name.startswith("atarilab.")} & {*LAYERS, "compat"}


@pytest.mark.parametrize(
    ("file", "ranges"),
    [
        ("requirements.txt", PROJECT["project"]["dependencies"]),
        ("requirements-dev.txt", PROJECT["project"]["optional-dependencies"]["dev"]),
        ("requirements-extras.txt", [entry for name in TESTED_EXTRAS for entry in EXTRAS[name]]),
    ],
)
def test_the_pins_are_within_the_ranges(file, ranges):
    pins = dict(line.split("==") for line in (ROOT / file).read_text().splitlines() if line[0] not in "#-")
    allowed = {requirement.name: requirement.specifier for requirement in map(Requirement, ranges)}
    assert pins.keys() == allowed.keys()
    assert [name for name, version in pins.items() if version not in allowed[name]] == []


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(("target", "installs_extras"), [("demo", False), ("test", False), ("test-all", True)])
def test_only_make_test_all_installs_an_extra(target, installs_extras):
    commands = subprocess.check_output(["make", "--dry-run", "--always-make", "-C", ROOT, target], text=True)
    files = re.findall(r"pip install -r (\S+)", commands)
    installed = set()
    while files:
        text = (ROOT / files.pop()).read_text()
        files += re.findall(r"(?m)^-r (\S+)", text)
        installed.update(re.findall(r"(?m)^([\w-]+)==", text))
    extras = {Requirement(entry).name for name in EXTRAS.keys() - {"dev"} for entry in EXTRAS[name]}
    assert "torch" in installed
    assert bool(installed & extras) == installs_extras


def test_the_wheel_and_the_launcher_know_every_script():
    carried = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert carried == {
        name: f"atarilab/scripts/{name}" for name in ["configs", "pretrained", *(f"{stem}.py" for stem in TOP_LEVEL)]
    }
    assert [name for name in carried if not (ROOT / name).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(ROOT.glob("pretrained/*.pt")), ids=lambda path: path.stem)
def test_a_pretrained_agent_is_small_documented_and_scores(file):
    assert file.stat().st_size < 5e6
    assert file.name in (file.parent / "README.md").read_text()
    games, cap, least = (
        (6, 400, 2000) if "montezuma" in file.name else (2, 0, 1)
    )  # it dithers long after its last points
    options = evaluate.Options(str(file), games, max_episode_steps=cap, device="cpu", env_processes=1)
    assert evaluate.evaluate(options)["mean"] >= least


def test_only_a_checkpoint_that_is_not_shipped_is_said_to_be_from_another_models_py(capsys):
    shipped = ROOT / "pretrained" / "pong-ppo-sticky.pt"
    models.load_network(checkpoints.read(shipped), torch.device("cpu"))
    assert not capsys.readouterr().err
    models.load_network(checkpoints.read(Path(shutil.copy(shipped, "mine.pt"))), torch.device("cpu"))
    assert "models.py has changed" in capsys.readouterr().err


def test_a_pretrained_agent_is_found_from_any_folder_unless_the_user_has_that_file():
    name = Path("pretrained/pong-ppo.pt")
    assert checkpoints.locate(name)[1] == ROOT / name
    name.parent.mkdir()
    shutil.copy(ROOT / "pretrained" / "pong-a3c.pt", name)
    assert checkpoints.locate(name)[0].algorithm == "a3c"
    with pytest.raises(UsageError, match="does not exist"):
        checkpoints.locate(Path("pretrained/none.pt"))


def test_every_link_in_the_docs_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "pretrained" / "README.md"):
        for name, _, anchor in (link.partition("#") for link in re.findall(r"\]\((\S+?)\)", page.read_text())):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                page,
                anchor,
            )


@pytest.mark.slow
def test_imports_point_one_way():
    """Scripts, then models, envs and utils, then the package's layers from the highest down."""
    package = ROOT / "atarilab"
    assert {path.stem for path in package.iterdir() if path.name[0] not in "_."} == {*LAYERS, "compat"}
    for path in package.rglob("*.py"):
        assert not imports(path) & TOP_LEVEL, path
        assert not imports(path) & names.MODULES.keys(), path
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        if layer in LAYERS:
            assert not layers_imported_by(path) & set(LAYERS[LAYERS.index(layer) + 1 :]), path
    for name in TOP_LEVEL:
        assert not imports(ROOT / f"{name}.py") & (SCRIPTS if name in SCRIPTS else TOP_LEVEL), name
    assert not layers_imported_by(ROOT / "models.py") & {"analysis", "sweeps"}
    assert layers_imported_by(ROOT / "envs.py") <= set(LAYERS[: LAYERS.index("environments") + 1])


def test_a_trainer_never_mentions_a_rank():
    for name in SCRIPTS:
        words = {node.id if isinstance(node, ast.Name) else node.attr for node in names_in(ROOT / f"{name}.py")}
        assert not words & {"rank", "ranks", "world_size", "memory", "maze_maps"}, name


def names_in(path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Name | ast.Attribute)]


def has_torch(pid):
    return any("libtorch" in mapping.path for mapping in psutil.Process(pid).memory_maps())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the libraries that a process has mapped")
@pytest.mark.parametrize("script", ["train_rnd.py", "train_route.py"])
def test_an_emulator_worker_never_loads_torch(script):
    """In a real run, where a spawned process would import the script again, after its workers have played."""
    arguments = ["--config", "smoke", "--env-processes", "2", "--total-steps", "1M", "--run-dir", "run"]
    trainer = start_script(script, *arguments)
    wait_until(lambda: has_logged("run"))
    workers = [child for child in psutil.Process(trainer.pid).children() if "spawn_main" in " ".join(child.cmdline())]
    assert has_torch(trainer.pid)
    assert [has_torch(worker.pid) for worker in workers] == [False]


@pytest.mark.parametrize("preset", PRESETS, ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_a_preset_is_valid_and_holds_only_differences(preset):
    config_class = importlib.import_module(f"train_{preset.parent.name}").Config
    values = presets.read_toml(preset)
    inherited = presets.read_preset(values.pop("extends"), preset.parent) if "extends" in values else {}
    config_class = config_class.extended_for(inherited | values)  # with the own settings of the preset's bonus
    defaults = config_class.draft(inherited).values()
    resolved = config_class.from_values(inherited | values).values()
    assert [name for name in values if resolved[name] == defaults[name]] == []


def test_the_launcher_runs_a_script_and_spells_its_hints_its_own_way(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["atarilab"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert "Did you mean train-rnd" in refusal(launcher.main, ["train_rnd"], capsys)
    assert "atarilab train-rnd --config laptop" in refusal(launcher.main, ["evaluate"], capsys)
    with pytest.raises(SystemExit, match="0"):
        launcher.main(["train-rnd", "--help"])
    assert "--predictor-share" in capsys.readouterr().out
