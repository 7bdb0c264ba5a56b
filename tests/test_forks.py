"""A copy of a script is a method of its own, and docs/change-something.md tells the truth about changing it."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import evaluate
import models
import train_rnd
from atarilab import launcher
from atarilab.analysis import compare, curves, records, report
from atarilab.runs import checkpoints, sources
from support import CPU, ROOT, latest, points, refusal, same

TOY = ["--env", "CartPole-v1", "--num-envs", "2", "--rollout-steps", "32", "--epochs", "1", "--minibatches", "1"]
TOY += ["--bonus", "none", "--heads", "linear", "--total-steps", "64", "--threads", "1", "--env-processes", "1"]
OWN_CLASS = """
class Stubborn(models.PpoPolicy):
    def forward(self, obs, state, starts):
        self.actor[-1].bias.data[0] = 1000
        return super().forward(obs, state, starts)


class Agent:"""


@pytest.fixture(autouse=True)
def nothing_that_a_fork_adds_outlives_its_test(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(models.ENCODERS):
        yield


def fork(path="train_mine.py", *edits):
    text = (ROOT / "train_rnd.py").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return launcher.import_file(Path(path))


def scored(run, **options):
    return evaluate.evaluate(evaluate.Options(str(run), 4, env_processes=1, **options))


@pytest.mark.slow
def test_compare_and_the_report_keep_a_copy_apart_from_the_baseline_and_name_it():
    mine, namesake = fork(), fork("elsewhere/train_rnd.py")
    for seed, script in enumerate([train_rnd, train_rnd, mine, mine, namesake]):
        script.main([*TOY, "--seed", str(seed), "--run-dir", f"runs/{seed}"])
    compare.main([])
    rows = csv.DictReader(Path("comparison.csv").read_text().splitlines())
    expected = {("rnd", "2"), ("train_mine.py", "2"), ("elsewhere/train_rnd.py", "1")}
    assert {(row["group"], row["runs"]) for row in rows} == expected
    report.main(["runs/2"])
    assert "train_mine.py on CartPole-v1" in Path("runs/2/report.html").read_text()


@pytest.mark.slow
def test_two_scripts_of_one_name_are_two_methods_and_a_moved_one_is_one():
    scripts = fork("a/train.py"), fork("moved/train.py"), fork("b/train.py", ("Train PPO", "Train my PPO"))
    for seed, script in enumerate(scripts):
        script.main([*TOY, "--seed", str(seed), "--run-dir", f"runs/{seed}"])
    groups = curves.group(records.find(["runs"]))
    assert {Path(label).parent.name: len(runs) for label, runs in groups.items()} == {"a": 2, "b": 1}


@pytest.mark.slow
def test_resume_finds_and_accepts_only_the_runs_of_its_own_script(capsys):
    mine = fork()
    train_rnd.main([*TOY, "--run-dir", "runs/baseline"])
    assert "no train_mine.py run" in refusal(mine.main, ["--resume"], capsys)
    for arguments in (["--resume", "runs/baseline"], [*TOY, "--run-dir", "runs/baseline"]):
        assert "a run of train_rnd.py" in refusal(mine.main, arguments, capsys)
    mine.main([*TOY, "--max-minutes", "1e-9"])
    (own,) = Path("runs").glob("mine-CartPole*")
    assert f"Go on: python train_mine.py --resume {own}" in capsys.readouterr().out
    assert "a run of train_mine.py" in refusal(train_rnd.main, ["--resume", own], capsys)
    train_rnd.main(["--resume", "--total-steps", "192"])
    mine.main(["--resume", "--max-minutes", "0"])
    assert (latest("runs/baseline").step, latest(own).step) == (192, 64)
    mine.main([*TOY, "--init-from", "runs/baseline", "--run-dir", "started", "--max-minutes", "1e-9"])
    assert same(latest("started").parts["policy"], latest("runs/baseline").parts["policy"])


def test_a_copy_with_its_own_algorithm_name_is_scored():
    fork("train_mine.py", ('Launch("rnd"', 'Launch("mine"'), ('Config, "rnd"', 'Config, "mine"')).main(TOY)
    result = scored("")
    assert (result["algorithm"], result["script"], result["episodes"]) == ("mine", "train_mine.py", 4)


def test_an_own_class_is_loaded_only_when_allowed_and_as_it_was_trained(capsys):
    edits = ("\nclass Agent:", OWN_CLASS), ("policy = models.PpoPolicy(", "policy = Stubborn(")
    fork("train_mine.py", *edits).main([*TOY, "--run-dir", "run"])
    assert "enjoy.py run --allow-import" in capsys.readouterr().out
    assert "Stubborn from train_mine.py" in refusal(evaluate.main, ["run"], capsys)
    shutil.copy("run/checkpoints/latest.pt", "alone.pt")
    assert max(scored("alone.pt", allow_import=True)["scores"]) <= 11  # it always pushes left
    Path("train_mine.py").write_text("raise SystemExit('edited since')")
    assert max(scored("run", allow_import=True)["scores"]) <= 11
    Path("train_mine.py").unlink()
    assert "needs train_mine.py" in refusal(evaluate.main, ["alone.pt", "--allow-import"], capsys)


def test_a_subclass_is_rebuilt_with_its_own_arguments():
    own = "\nclass Scaled(models.PpoPolicy):\n    def __init__(self, *args, scale=1.0, **kwargs):\n"
    own += "        super().__init__(*args, **kwargs)\n        self.scale = scale\n\n\nclass Agent:"
    edits = (
        ("\nclass Agent:", own),
        ("policy = models.PpoPolicy(", "policy = Scaled("),
        ("heads=con", "scale=-3, heads=con"),
    )
    fork("train_mine.py", *edits).main([*TOY, "--run-dir", "run"])
    assert models.load_network(latest("run"), CPU, allow_import=True).scale == -3


@pytest.mark.slow
def test_each_run_is_played_with_its_own_encoder_whatever_was_loaded_before():
    images = [*TOY, "--env", "toys:Dots-v0", "--encoder", "small"]
    train_rnd.main([*images, "--run-dir", "stock"])
    for slope in ("0.1", "0.9"):
        entry = f"models.ENCODERS['small'] = lambda n: models.small(n)[:1].append(torch.nn.LeakyReLU({slope}))"
        fork(f"train_{slope[-1]}.py", ("\nSTREAMS =", f"\n{entry}\nSTREAMS =")).main([*images, "--run-dir", slope])
    layers = [models.load_network(latest(run), CPU, True).encoder.layers for run in ("0.1", "stock", "0.9")]
    assert [getattr(stack[1], "negative_slope", None) for stack in layers] == [0.1, None, 0.9]


def test_an_edit_of_models_py_is_said_and_the_runs_copy_is_used_if_allowed(capsys):
    train_rnd.main([*TOY, "--run-dir", "run"])
    kept = Path("run/code/from-step-0/models.py")
    kept.write_text(
        kept.read_text().replace("class PpoPolicy(ActorCritic):\n", "class PpoPolicy(ActorCritic):\n    old = 1\n")
    )
    checkpoint = latest("run")
    checkpoint.classes["policy"]["source"]["digest"] = sources.Source.of(kept).digest
    assert not hasattr(models.load_network(checkpoint, CPU), "old")
    assert "models.py has changed" in capsys.readouterr().err
    assert models.load_network(checkpoint, CPU, allow_import=True).old


def test_own_settings_of_any_kind_tell_runs_apart_and_so_do_the_files_that_a_script_imports(capsys):
    fields = "    widths: tuple[int, ...] = (1, 2)\n    weight: Annotated[float, ADJUSTABLE] = 0\n    epochs:"
    Path("my_losses.py").write_text("RATE = 1")
    mine = fork("train_mine.py", ("    epochs:", fields), ("import envs\n", "import envs\nimport my_losses\n"))
    mine.main([*TOY, "--widths", "3", "4", "--run-dir", "runs/a"])
    mine.main([*TOY, "--widths", "3", "4", "--weight", "5", "--run-dir", "runs/b"])
    Path("my_losses.py").write_text("RATE = 2")
    mine.main(["--config", "runs/a/config.toml", "--seed", "2", "--run-dir", "runs/c"])
    assert list(curves.group(records.find(["runs"]))) == ["train_mine.py weight=0.0", "train_mine.py weight=5.0"]
    assert sources.changed_between([Path("runs/a"), Path("runs/c")]) == ["my_losses.py"]
    optional = fork("train_none.py", ("    epochs:", "    limit: float | None = None\n    epochs:"))
    capsys.readouterr()
    assert "TOML has no None" in refusal(optional.main, TOY, capsys)


def test_a_saved_score_is_not_reused_for_other_weights_at_the_same_step():
    train_rnd.main([*TOY, "--run-dir", "run"])
    first = scored("run", save=True)
    checkpoint = latest("run")
    checkpoint.parts["policy"]["actor.0.bias"][0] = 1000
    checkpoints.write(checkpoint, checkpoint.file)
    assert scored("run", save=True)["scores"] == scored("run")["scores"] != first["scores"]


def test_a_layer_that_only_the_script_adds_is_not_dropped_in_silence(capsys):
    added = "        policy.trunk.append(torch.nn.Tanh())\n        self.policy = models.place"
    fork("train_mine.py", ("        self.policy = models.place", added)).main(TOY)
    scored("")
    assert "trained with other layers" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_keeps_its_code_with_what_was_not_committed_and_says_when_it_changes(capsys):
    fork("project/train_mine.py")
    Path("project/helper.py").write_text("RATE = 1\n")
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    for command in (["init"], ["add", "*.py"], [*identity, "commit", "-m", "Start"]):
        subprocess.run(["git", *command], cwd="project", check=True, capture_output=True)
    Path("project/helper.py").write_text("RATE = 2\n")
    mine = fork("project/train_mine.py")
    mine.main([*TOY, "--run-dir", "run"])
    assert json.loads(Path("run/run.json").read_text())["script"]["name"] == "train_mine.py"
    assert Path("run/code/from-step-0/train_mine.py").read_text() == Path("project/train_mine.py").read_text()
    assert "-RATE = 1\n+RATE = 2" in Path("run/code/from-step-0/uncommitted.diff").read_text()
    mine.main(["--resume", "run", "--total-steps", "128"])
    assert "changed" not in capsys.readouterr().err
    fork("project/train_mine.py", ("Train PPO", "Train my PPO")).main(["--resume", "run", "--total-steps", "192"])
    assert "train_mine.py changed since this run stopped" in capsys.readouterr().err
    assert sorted(folder.name for folder in Path("run/code").iterdir()) == ["from-step-0", "from-step-128"]
    compare.main(["run"])
    assert "several versions of train_mine.py" in capsys.readouterr().err


def apply_the_pages_edits():
    shutil.copy(ROOT / "train_rnd.py", "train_mine.py")
    shutil.copy(ROOT / "models.py", "models.py")
    blocks = re.findall(r"(?s)```diff\n--- (\S+)\n(.*?)```", (ROOT / "docs" / "change-something.md").read_text())
    assert len(blocks) == 5
    for name, block in blocks:
        lines = block.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        assert Path(name).read_text().count(old) == 1
        Path(name).write_text(Path(name).read_text().replace(old, "".join(line[1:] for line in lines)))


@pytest.mark.slow
def test_the_edits_of_the_page_do_what_it_says(capsys):
    apply_the_pages_edits()
    arguments = ["--config", "smoke", "--total-steps", "128", "--warmup-steps", "2", "--threads", "1"]
    arguments += ["--env-processes", "1", "--bonus-encoder", "normed"]
    code = "import train_mine\nfor weight in '01':\n"
    code += f"    train_mine.main({arguments} + ['--value-penalty', weight, '--run-dir', weight])"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    shown = subprocess.run([sys.executable, "-c", code], env=environment, check=True, capture_output=True, text=True)
    assert "fast convolutions (1 of 2 in the policy)" in shown.stdout
    parts = latest("1").parts
    assert parts["policy"]["encoder.layers.2.weight"].ne(1).all()  # the norm is in the network, and it learns
    assert parts["bonus"]["predictor.encoder.layers.1.weight"].ne(1).any()
    assert not same(parts["policy"], latest("0").parts["policy"])
    assert "value/largest" in points("1")[-1]
    assert "--allow-import" in refusal(evaluate.main, ["1"], capsys)
    assert scored("1", allow_import=True, max_episode_steps=3)["lengths"] == [3] * 4
