"""The layout, the packaging and the presets."""

import ast
import importlib
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import evaluate
from atarilab import launcher
from atarilab.config import presets
from atarilab.errors import UsageError
from atarilab.runs import checkpoints
from support import ROOT, refusal

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TOP_LEVEL = {path.stem for path in ROOT.glob("*.py")}
SCRIPTS = TOP_LEVEL - {"envs", "models", "utils"}


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.split(".")[0] for name in names + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]}


@pytest.mark.parametrize(
    ("file", "ranges"),
    [
        ("requirements.txt", PROJECT["project"]["dependencies"]),
        ("requirements-dev.txt", PROJECT["project"]["optional-dependencies"]["dev"]),
    ],
)
def test_the_pins_are_within_the_ranges(file, ranges):
    pins = dict(line.split("==") for line in (ROOT / file).read_text().splitlines() if line[0] not in "#-")
    allowed = {requirement.name: requirement.specifier for requirement in map(Requirement, ranges)}
    assert pins.keys() == allowed.keys()
    assert [name for name, version in pins.items() if version not in allowed[name]] == []


def test_the_wheel_and_the_launcher_know_every_script():
    carried = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert carried == {
        name: f"atarilab/scripts/{name}" for name in ["configs", "pretrained", *(f"{stem}.py" for stem in TOP_LEVEL)]
    }
    assert {command.replace("-", "_") for command in launcher.COMMANDS.keys() - launcher.IN_PACKAGE.keys()} == SCRIPTS


@pytest.mark.parametrize("file", sorted(ROOT.glob("pretrained/*.pt")), ids=lambda path: path.stem)
def test_a_pretrained_agent_is_small_documented_and_scores(file):
    assert file.stat().st_size < 5e6
    assert file.name in (file.parent / "README.md").read_text()
    games, cap, least = (6, 400, 2000) if "route" in file.name else (2, 0, 1)  # it dithers long after its last points
    options = evaluate.Options(str(file), games, max_episode_steps=cap, device="cpu", env_processes=1)
    assert evaluate.evaluate(options)["mean"] >= least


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


def test_imports_point_one_way():
    assert [path for path in (ROOT / "atarilab").rglob("*.py") if imports(path) & TOP_LEVEL] == []
    assert [path for path in ROOT.glob("*.py") if imports(path) & SCRIPTS] == []


def test_an_emulator_worker_never_loads_torch():
    code = "import sys, envs, atarilab.environments.shard; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("preset", sorted(ROOT.glob("configs/*/*.toml")), ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_a_preset_is_valid_and_holds_only_differences(preset):
    config_class = importlib.import_module(f"train_{preset.parent.name}").Config
    values = presets.read_toml(preset)
    inherited = presets.read_preset(values.pop("extends"), preset.parent) if "extends" in values else {}
    defaults, resolved = (config_class.from_values(inherited | own).values() for own in ({}, values))
    assert [name for name in values if resolved[name] == defaults[name]] == []


def test_the_launcher_runs_a_script_and_spells_its_hints_its_own_way(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["atarilab"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert "Did you mean train-rnd" in refusal(launcher.main, ["train_rnd"], capsys)
    assert "atarilab train-rnd --config laptop" in refusal(launcher.main, ["evaluate"], capsys)
    with pytest.raises(SystemExit, match="0"):
        launcher.main(["train-rnd", "--help"])
    assert "--predictor-share" in capsys.readouterr().out
