"""Run folders, checkpoints and stopping."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch

import evaluate
import train_rnd
from atarilab.analysis import records
from atarilab.errors import RunError, UsageError
from atarilab.runs import checkpoints
from atarilab.runs.config import RunConfig
from atarilab.runs.run import Run
from atarilab.system import machine
from support import assert_same_run, has_logged, latest, points, refusal, same, start_script, wait_until

TOY = ["--env", "toys:Counter-v0", "--num-envs", "4", "--rollout-steps", "8", "--warmup-steps", "4", "--epochs", "1"]
TOY += ["--bonus-features", "8", "--heads", "linear", "--threads", "1", "--env-processes", "1", "--device", "cpu"]


def train(folder, steps, *more):
    train_rnd.main([*TOY, "--run-dir", folder, "--total-steps", str(steps), *more])


@pytest.mark.slow
def test_a_run_folder_holds_what_is_needed_to_repeat_it():
    train("first", 96)
    assert json.loads(Path("first/run.json").read_text())["versions"]["torch"] == torch.__version__
    assert Path("first/episodes.csv").read_text().startswith("step,seconds,score,length,rooms")
    assert sorted(path.name for path in Path("first/checkpoints").iterdir()) == ["best.pt", "latest.pt", "previous.pt"]
    train_rnd.main(["--config", "first/config.toml", "--run-dir", "second"])
    assert_same_run("first", "second")


@pytest.mark.slow
def test_resume_finds_the_latest_run_and_a_finished_one_says_so(capsys):
    train_rnd.main([*TOY, "--total-steps", "32"])
    train_rnd.main(["--resume", "--allow-import"])
    assert "already finished" in capsys.readouterr().out
    train_rnd.main(["--resume", "--env", "toys:Counter-v0", "--total-steps", "64"])
    (run,) = Path("runs").iterdir()
    assert [point["step"] for point in points(run)] == [32, 64]


@pytest.mark.slow
def test_other_settings_are_refused_and_nothing_is_lost(capsys):
    train("run", 32)
    saved = Path("run/config.toml").read_text()
    assert "--lr was 0.0001, now 0.5" in refusal(train_rnd.main, [*TOY, "--resume", "run", "--lr", "0.5"], capsys)
    assert Path("run/config.toml").read_text() == saved


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_loudly_and_never_to_step_zero(capsys):
    train("unbroken", 160)
    train("run", 96, "--checkpoint-minutes", "0")
    file = Path("run/checkpoints/latest.pt")
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.write_bytes(contents)
    train("run", 160)
    shown = capsys.readouterr()
    assert "damaged" in shown.err
    assert "continuing from step 64" in shown.out
    assert_same_run("unbroken", "run")
    for name in ("latest.pt", "previous.pt"):
        Path("run/checkpoints", name).write_bytes(b"")
    with pytest.raises(SystemExit, match="2"):
        train("run", 320)
    assert len(points("run")) == 5


def test_a_missing_latest_checkpoint_falls_back_loudly_and_the_later_games_are_kept(capsys):
    train("run", 96)
    games = Path("run/episodes.csv").read_text().splitlines()
    Path("run/checkpoints/latest.pt").unlink()
    train("run", 96, "--max-minutes", "1e-9")
    assert "latest.pt is missing" in capsys.readouterr().err
    assert len(Path("run/episodes.csv").read_text().splitlines()) == 1
    kept = "".join(file.read_text() for file in Path("run").rglob("*episodes*") if file.is_file())
    assert all(game in kept for game in games)
    (best,) = Path("run/set-aside").glob("best-*.pt")
    assert checkpoints.read(best).step == 96


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"script": "x"}, {"script": {"name": 3, "stock": 1}}, {"adjustable": None}])
def test_an_odd_description_keeps_no_other_run_from_resuming_or_being_compared(change, capsys):
    train("runs/good", 32)
    shutil.copytree("runs/good", "runs/odd", copy_function=shutil.copy)
    Path("runs/odd/run.json").write_text(json.dumps(json.loads(Path("runs/odd/run.json").read_text()) | change))
    train_rnd.main(["--resume", "--allow-import", "--total-steps", "64"])
    assert latest("runs/good").step == 64
    assert "runs/odd is passed over" in capsys.readouterr().err
    with pytest.raises(UsageError, match="does not describe"):
        records.Record(Path("runs/odd"))


def test_games_that_were_pasted_in_twice_are_noticed():
    train("run", 64)
    assert records.Record(Path("run")).surplus_games == 0
    rows = Path("run/episodes.csv").read_text().splitlines(keepends=True)
    Path("run/episodes.csv").write_text("".join(rows + rows[1:4]))
    assert records.Record(Path("run")).surplus_games == 3


def test_a_run_that_has_lost_checkpoints_is_not_told_to_train_first(capsys):
    train("run", 96)
    for name in ("latest.pt", "previous.pt"):
        Path("run/checkpoints", name).unlink()
    assert "Add --best" in refusal(evaluate.main, ["run"], capsys)
    Path("run/checkpoints/best.pt").unlink()
    assert "checkpoints are gone" in refusal(evaluate.main, ["run"], capsys)


@pytest.mark.slow
@pytest.mark.parametrize("left", ["", "# nothing\n", 'env = "CartPole-v1"\n'])
def test_a_config_that_has_lost_its_settings_is_refused_and_left_as_it_is(left, capsys):
    train("run", 32, "--env", "CartPole-v1")
    Path("run/config.toml").write_text(left)
    assert "config.toml" in refusal(train_rnd.main, ["--resume", "run", "--env-processes", "1"], capsys)
    assert Path("run/config.toml").read_text() == left


@pytest.mark.slow
def test_the_first_command_mends_an_empty_config():
    train("run", 32)
    Path("run/config.toml").write_text("")
    train("run", 64)
    train_rnd.main(["--resume", "run", "--allow-import", "--total-steps", "96"])
    assert [point["step"] for point in points("run")] == [32, 64, 96]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["-x", "--resume", "a b'$(c)"])
def test_the_resume_command_that_is_printed_works(name, capsys):
    train_rnd.main([*TOY, f"--run-dir={name}", "--total-steps", "32", "--max-minutes", "1e-9"])
    _, _, *arguments = shlex.split(capsys.readouterr().out.partition("Go on: ")[2])
    train_rnd.main([*arguments, "--max-minutes", "0"])
    assert latest(name).step == 32


def test_a_folder_name_that_is_not_text_is_refused(capsys):
    assert "not UTF-8" in refusal(train_rnd.main, [*TOY, "--run-dir", os.fsdecode(b"caf\xe9")], capsys)
    assert list(Path().iterdir()) == []


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="signals a process group")
def test_a_signal_to_the_group_saves_and_the_run_goes_on_unchanged():
    argv = [*TOY, "--env-processes", "2", "--run-dir", "run", "--total-steps", "1B"]
    process = start_script("train_rnd.py", *argv, start_new_session=True)
    wait_until(lambda: has_logged("run"))
    os.killpg(process.pid, signal.SIGINT)
    assert "Saved at step" in process.communicate(timeout=60)[0]
    assert process.returncode == 0
    steps = latest("run").step + 64
    train("run", steps)
    train("unbroken", steps)
    assert_same_run("unbroken", "run")


def test_a_nan_ends_the_run_and_keeps_the_last_good_checkpoint(capsys):
    with pytest.raises(SystemExit, match="1"):
        train("run", 1000, "--env", "toys:Poisoned-v0", "--checkpoint-minutes", "0")
    assert "diverged" in capsys.readouterr().err
    assert latest("run").step == 160
    assert all(weight.isfinite().all() for weight in latest("run").parts["policy"].values())


@pytest.mark.slow
def test_init_from_starts_a_new_run_with_those_weights(capsys):
    train("first", 64)
    train("second", 64, "--init-from", "first", "--max-minutes", "1e-9", "--seed", "5")
    assert latest("second").step == 0
    assert same(latest("second").parts["policy"], latest("first").parts["policy"])
    assert "recurrent is False" in refusal(train_rnd.main, [*TOY, "--init-from", "first", "--policy", "gru"], capsys)


def opened(folder="run"):
    return Run("rnd", RunConfig(), Path(folder), {"net": torch.nn.Linear(1, 1)}, {"net": {}}, "cpu")


def test_a_negative_score_can_be_best_and_any_full_mean_beats_a_provisional_one():
    with opened() as run:
        for run.step, score, provisional in ((1, 5, True), (2, -21, False), (3, -18, False), (4, -20, False)):
            run.save_if_best(score, provisional)
    assert checkpoints.locate(run.dir, best=True)[0].step == 3


def test_two_runs_cannot_share_a_folder():
    with opened(), pytest.raises(UsageError, match="another process"), opened():
        pass


def test_a_failed_write_leaves_the_last_checkpoint(monkeypatch):
    def full_disk(_, file):
        file.write(b"a part")
        raise OSError(28, "No space left on device")

    with opened() as run:
        run.step = 7
    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(RunError, match="No space left"), opened() as run:
        run.step = 8
    assert latest("run").step == 7
    assert list(Path("run").rglob("*.tmp")) == []


def test_a_checkpoint_from_a_newer_format_or_with_code_in_it_is_refused():
    torch.save({"format_version": checkpoints.FORMAT_VERSION + 1}, "newer.pt")
    with pytest.raises(UsageError, match="newer"):
        checkpoints.read(Path("newer.pt"))
    torch.save({"format_version": 1, "parts": RunConfig()}, "pickled.pt")
    with pytest.raises(UsageError, match="not an atarilab checkpoint"):
        checkpoints.read(Path("pickled.pt"))


def test_a_containers_limits_are_respected(tmp_path, monkeypatch):
    (tmp_path / "job" / "task").mkdir(parents=True)
    files = {"self": "0::/job/task\n", "job/memory.max": "5000", "job/memory.stat": "anon 1000\nfile 3000\n"}
    for name, text in (files | {"job/task/memory.max": "max", "job/cpu.max": "50000 100000"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "self")
    assert (machine.available_memory(), machine.cores()) == (4000, 1)
