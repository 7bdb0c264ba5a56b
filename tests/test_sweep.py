"""atarilab sweep, with local processes."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch

from atarilab import launcher
from atarilab.environments import game_sets, games
from atarilab.errors import UsageError
from atarilab.learning import memory
from atarilab.sweeps import job, plan, sharing, sweep
from atarilab.system import machine
from support import ROOT, has_logged, latest, points, refusal, start_script, wait_until

SWEEP = """
trainer = "dqn"
config = "smoke"
[settings]
total-steps = {steps}
eval_steps = 0
device = "cpu"
[grid]
env = [{envs}]
"""

OWN_SETTING = """
@dataclasses.dataclass(frozen=True)
class Config(Config):
    flavour: str = "plain"

if __name__ =="""
OWN_SWEEP = """
trainer = "train_dqn.py"
config = "smoke"
[settings]
total-steps = {steps}
eval_steps = 0
device = "cpu"
env = "CartPole-v1"
[grid]
flavour = ["sharp"]
"""


@pytest.fixture(autouse=True)
def own_imports_end_with_the_test(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(launcher, "_own_script_runner", "")


def jobs_of(text):
    Path("s.toml").write_text(text)
    return plan.read(Path("s.toml"), Path("runs/s"))


@pytest.mark.slow
def test_a_sweep_outlives_a_failure_and_an_interruption_and_skips_what_is_done(capsys):
    Path("my sweep.toml").write_text(SWEEP.format(steps='"1B"', envs='"nonsense; touch x", "CartPole-v1"'))
    run = Path("runs/my sweep/env=CartPole-v1")
    process = start_script("atarilab/__main__.py", "sweep", "my sweep.toml", "--jobs", "1")
    wait_until(lambda: has_logged(run) or process.poll() is not None)
    process.send_signal(signal.SIGTERM)
    output = process.communicate(timeout=60)[0]
    assert all(words in output for words in ("unknown environment", "0 finished, 1 stopped, 1 failed"))
    assert (process.returncode, Path("x").exists()) == (1, False)
    steps = latest(run).step // 100 * 100 + 200
    Path("my sweep.toml").write_text(SWEEP.format(steps=steps, envs='"CartPole-v1"'))
    for _ in range(2):
        sweep.main(["my sweep.toml"])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "1 finished, 0 stopped, 0 failed.",
        "Runs in runs/my sweep: 1. Finished: 1.",
    ]
    assert [point["step"] for point in points(run)] == list(range(100, steps + 1, 100))
    assert Path(f"{run}.log").read_text().count("Run folder") == 2


def test_the_example_is_a_grid_on_top_of_its_preset():
    jobs = plan.read(ROOT / "examples" / "sweep.toml", Path("out"))
    assert len({job.name for job in jobs}) == 12
    assert (jobs[1].name, jobs[1].command) == ("env=pong,lr=0.001,seed=1", "train-rnd")
    assert jobs[1].settings.items() >= {"bonus": "none", "total_steps": "500k", "lr": 0.001}.items()


def test_names_stay_distinct_and_inside_the_folder():
    Path("s.toml").write_text('[grid]\ntrainer = ["rnd"]\nenv = ["../a", "..:a", "Pong", "pong"]')
    names = [job.name for job in plan.read(Path("s.toml"), Path("out"))]
    assert (len(set(names)), any("/" in name for name in names)) == (3, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[grid]\nseed = [1]", "must name its trainer"),
        ('trainer = "mine/train_rnd.py"', "there is no script mine/train_rnd.py"),
        ('trainer = "helper.py"', "helper.py is not a training script"),
        ('trainer = "torn.py"', "torn.py cannot be loaded"),
        ('trainer = "rnd"\n[settings]\nenv = "atari5"', "under [grid]"),
        ('trainer = "rnd"\nseed = [1]', "unknown key 'seed'"),
        ('trainer = "rnd"\n[grid]\nseed = 1', "must be a list"),
        ('trainer = "rnd"\nconfig = "labtop"', "laptop"),
        ('trainer = "rnd"\n[grid]\nepoch = [1]', "Did you mean epochs"),
        ('trainer = "rnd"\n[settings]\nseed = 1\n[grid]\nseed = [2]', "both"),
    ],
)
def test_a_bad_sweep_file_is_refused(text, words, capsys):
    Path("helper.py").write_text("class Config: pass")
    Path("torn.py").write_text("def main(")
    Path("s.toml").write_text(text)
    assert words in refusal(sweep.main, ["s.toml"], capsys)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_users_copy_of_a_script_is_swept_and_stopped_as_on_windows_and_a_torn_log_loses_nothing(capsys, monkeypatch):
    Path("my lab").mkdir()
    Path("my lab/train_dqn.py").write_text((ROOT / "train_dqn.py").read_text().replace("if __name__ ==", OWN_SETTING))
    file, run = Path("my lab/s.toml"), Path("runs/s/flavour=sharp")
    file.write_text(OWN_SWEEP.format(steps='"1B"'))
    (endless,) = plan.read(file, Path("runs/s"))
    monkeypatch.setattr(job, "_STOP_BY_FILE", True)
    assert endless.run(1, should_stop=lambda: has_logged(run)) == job.Outcome(job.STOPPED)
    assert latest(run).step >= points(run)[-1]["step"]
    assert latest(run).config["flavour"] == "sharp"
    assert list(Path("runs/s").glob("*.stop")) == []

    file.write_text(OWN_SWEEP.format(steps=latest(run).step + 100))
    sweep.main([str(file), "--cores", "1"])
    assert capsys.readouterr().out.endswith("1 finished, 0 stopped, 0 failed.\n")
    log = (run / "metrics.jsonl").read_bytes()
    for damaged in (log[:-9], log + b"\0\xff", b"[]", b""):
        (run / "metrics.jsonl").write_bytes(damaged)
        sweep.main([str(file)])
        assert capsys.readouterr().out.endswith("Finished: 1.\n")

    file.write_text(file.read_text().replace("[settings]", "[settings]\ngamma = 0.5"))
    assert "holds a run with another --gamma" in refusal(sweep.main, [file, "--dry-run"], capsys)


def test_a_built_in_script_is_one_trainer_by_any_name():
    names = ["rnd", "train-rnd", "train_rnd.py", str(ROOT / "train_rnd.py")]
    assert {each.command for each in jobs_of(f"[grid]\ntrainer = {json.dumps(names)}")} == {"train-rnd"}


def test_a_script_that_never_calls_its_main_has_failed():
    Path("idle.py").write_text("from atarilab.runs.config import RunConfig as Config\ndef main(argv=None): pass")
    (idle,) = jobs_of('trainer = "idle.py"')
    outcome = idle.run(1)
    assert outcome.state == job.FAILED
    assert "made no run folder" in outcome.detail


def test_the_launcher_runs_a_users_script_and_spells_a_command_for_it(capsys):
    Path("my script.py").write_text(
        "import pathlib, sys, envs\nfrom atarilab import launcher\n"
        "print(__name__, sys.argv[1:], launcher.spell_file(pathlib.Path(__file__).resolve()))"
    )
    launcher.main(["my script.py", "--seed", "2"])
    assert capsys.readouterr().out == "__main__ ['--seed', '2'] atarilab 'my script.py'\n"
    assert "there is no file other.py" in refusal(launcher.main, ["other.py"], capsys)


def test_a_script_is_imported_once_until_it_changes():
    Path("beside_it.py").write_text("SIZE = 1")
    script = Path("mine.py")
    script.write_text("from beside_it import SIZE\nif __name__ == '__main__': raise SystemExit")
    first = launcher.import_file(script)
    assert (first.SIZE, launcher.import_file(script)) == (1, first)
    script.write_text("SIZE = 2")
    assert launcher.import_file(script).SIZE == 2


def test_a_set_of_games_stands_for_its_members():
    sizes = {name: len({games.atari_game(game) for game in each} - {None}) for name, each in game_sets.SETS.items()}
    assert sizes == {"atari57": 57, "atari100k": 26, "atari5": 5, "hard-exploration": 6}
    assert len(jobs_of('trainer = "rnd"\n[grid]\nenv = "Atari57"')) == 57
    mixed = jobs_of('trainer = "rnd"\n[grid]\nenv = ["atari5", "ALE/Qbert-v5", "pong"]')
    assert [each.settings["env"] for each in mixed] == [*game_sets.SETS["atari5"], "pong"]


def test_a_grid_too_large_to_list_is_refused():
    with pytest.raises(UsageError, match="160,000 points"):
        jobs_of(f'trainer = "rnd"\n[grid]\nseed = {list(range(400))}\nepochs = {list(range(1, 401))}')


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ('env = ["pong", "montezuma_revnge"]', "Did you mean montezuma_revenge"),
        ('bonus = ["none", "mine.py:Bonus"]', "there is no file mine.py"),
        ('init_from = ["", "lost.pt"]', "lost.pt does not exist"),
        ("minibatches = [4, 1_000_000]", "--minibatches"),
        ('device = ["cpu", "gpu"]', "cuda:N"),
        ('bonus = ["none", "e3b"]\n[settings]\nenv = "Pendulum-v1"', "iscrete"),
    ],
)
def test_a_dry_run_finds_what_would_fail(grid, words, capsys):
    Path("s.toml").write_text(f'trainer = "rnd"\n[grid]\n{grid}')
    with pytest.raises(SystemExit, match="2"):
        sweep.main(["s.toml", "--dry-run"])
    _, good, bad = capsys.readouterr().out.splitlines()
    assert good.startswith("to run")
    assert bad.startswith("would fail")
    assert words in bad
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ('env = "Pendulum-v1"', "continuous"),
        ('env = "CartPole-v1"\nbonus = "rnd"\noptimism_action = 1', "visit counts"),
        ('env = "CartPole-v1"\nbonus = "mine.py:Mine"', "ZeroDivisionError"),
    ],
)
def test_a_dry_run_builds_the_bonus_and_knows_what_q_learning_needs(lines, words, capsys):
    source = "from atarilab.exploration.rnd import Rnd\nclass Mine(Rnd):\n    def __init__(self, setup): 1 / 0"
    Path("mine.py").write_text(source)
    Path("s.toml").write_text(f'trainer = "dqn"\n[settings]\n{lines}')
    with pytest.raises(SystemExit, match="2"):
        sweep.main(["s.toml", "--dry-run"])
    assert words in capsys.readouterr().out


def test_the_replays_of_runs_at_once_fit_together(monkeypatch):
    """On a GPU of 24 GB and a host with 8, where each run starts while all of both is free."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (24 * 10**9, 24 * 10**9))
    monkeypatch.setattr(machine, "_control_groups", lambda _: [])
    host = machine.psutil.virtual_memory()._replace(available=8 * 10**9)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: host)

    def rooms(total_steps, at_once, device):
        jobs = jobs_of(f'trainer = "dqn"\n[settings]\ntotal_steps = {total_steps}\n[grid]\nseed = [1, 2, 3, 4]')
        with monkeypatch.context() as patch:
            for name, value in sharing.on_this_machine(jobs, at_once)[jobs[0].name].items():
                patch.setenv(name, value)
            return at_once * memory.room(1, torch.device(device))

    assert 20e9 < rooms(10**7, 4, "cuda") < rooms(10**7, 1, "cuda") < 24e9
    assert 6e9 < rooms(10**7, 4, "cpu") < rooms(10**7, 1, "cpu") < 8e9
    assert rooms(10**5, 4, "cpu") > 4 * 7e9  # a short run never fills its replay of a million


def test_runs_with_a_bonuss_own_settings_share_the_memory():
    jobs = jobs_of('trainer = "dqn"\n[settings]\nbonus = "e3b"\n[grid]\ne3b_ridge = [0.1, 1.0]')
    shares = sharing.on_this_machine(jobs, at_once=2)
    assert [share[machine.GPU_SHARE] for share in shares.values()] == ["0.5", "0.5"]
