"""atarilab sweep with [ranges]: a search with Optuna."""

import csv
import os
import signal
import sys
import tomllib
from pathlib import Path

import fake_slurm
import pytest

import atarilab.sweeps
from atarilab.sweeps import space, sweep
from support import ROOT, STARTED, has_logged, points, refusal, start_script, wait_until

X = "[ranges]\nx = { low = 0, high = 1 }\n"


@pytest.fixture(autouse=True)
def own_imports_end_with_the_test(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def optuna():
    return pytest.importorskip("optuna")


def write_sweep(text):
    Path("s.toml").write_text(f"trainer = '{ROOT / 'tests' / 'toy_trainer.py'}'\n{text}")


def trials(out="runs/s"):
    with Path(out, "trials.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_killed_search_goes_on_from_its_checkpoints_and_finds_the_best(optuna, capsys):
    ranges = X + 'depth = { low = 1, high = "1k", log = true }\nflavour = ["a", "b"]\n'
    write_sweep(ranges + "[grid]\nseed = [1, 2]\n[search]\ntrials = 3")
    held = Path("runs/s/seed=2,trial=1")
    Path(f"hold-{held.name}").touch()
    process = start_script("atarilab/__main__.py", "sweep", "s.toml", "--jobs", "1")
    wait_until(lambda: has_logged(held, 2) or process.poll() is not None)
    assert "another process is searching" in refusal(sweep.main, ["s.toml"], capsys)
    process.kill()
    wait_until((held / "checkpoints/latest.pt").exists)
    Path(f"hold-{held.name}").unlink()
    before = Path(f"{held}.toml").read_text()

    sweep.main(["s.toml", "--jobs", "1"])
    rows = trials()
    assert [row["state"] for row in rows] == ["complete"] * 3
    assert Path(f"{held}.toml").read_text() == before
    assert Path(f"{held}.log").read_text().splitlines()[-1] == "from step 2"
    assert Path("runs/s/seed=1,trial=1.log").read_text() == "from step 0\n"
    assert len({row["x"] for row in rows}) == 3
    assert [float(row["value"]) for row in rows] == pytest.approx([1.5 - abs(float(row["x"]) - 0.3) for row in rows])
    best = max(rows, key=lambda row: float(row["value"]))
    settings = {"x": float(best["x"]), "depth": int(best["depth"]), "flavour": best["flavour"]}
    assert tomllib.loads(Path("runs/s/best.toml").read_text()) == settings
    assert optuna.load_study(study_name="atarilab", storage="sqlite:///runs/s/study.db").best_params == settings

    write_sweep(ranges + "[grid]\nseed = [1, 3]\n[search]\ntrials = 4")
    assert "differs in its settings" in refusal(sweep.main, ["s.toml"], capsys)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Inconsistent parameter values")
def test_a_poor_trial_is_pruned_halfway_and_its_other_seeds_never_start(optuna):
    from atarilab.sweeps import study

    out = Path("what? 100%41")
    write_sweep(X + "[grid]\nseed = [1, 2]\n[search]\ntrials = 2\nstartup_trials = 1")
    with study.claim(space.read(Path("s.toml"), out)) as begun:
        for x in (0.3, 0.9):  # as a kill leaves them
            begun.ask().suggest_float("x", x, x)
    Path("hold-seed=1,trial=1").touch()
    sweep.main(["s.toml", "--jobs", "1", "--out", str(out)])
    assert [(row["x"], row["state"]) for row in trials(out)] == [("0.3", "complete"), ("0.9", "pruned")]
    assert len(points(out / "seed=1,trial=1")) <= 2
    assert not (out / "seed=2,trial=1").exists()


@pytest.mark.slow
def test_a_search_gives_up_on_a_metric_that_is_never_logged_and_goes_on_once_that_is_mended(optuna, capsys):
    write_sweep(X + '[search]\ntrials = 1\nmetric = "score/man"')
    with pytest.raises(SystemExit, match="1"):
        sweep.main(["s.toml"])
    assert "Did you mean score/mean" in capsys.readouterr().err
    write_sweep(X + "[search]\ntrials = 2")
    sweep.main(["s.toml", "--jobs", "2"])
    assert [row["state"] for row in trials()] == ["fail"] * 3 + ["complete"] * 2


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="SLURM's scripts need a POSIX shell")
def test_a_search_on_slurm_is_one_task_that_requeues(optuna, monkeypatch):
    cluster = fake_slurm.Cluster(Path.cwd() / "cluster")
    monkeypatch.setenv("PATH", f"{cluster.folder}{os.pathsep}{os.environ['PATH']}")
    write_sweep(X + "[search]\ntrials = 1")
    for _ in range(2):
        sweep.main(["s.toml", "--slurm", "--jobs", "2", "--cores", "3"])
    assert cluster.pending() == ["100_0"]
    assert cluster.array(100)["options"]["cpus-per-task"] == "6"
    Path("hold-all").touch()
    task = cluster.start("100_0")
    STARTED.append(task)
    wait_until(lambda: has_logged("runs/s/trial=0", 2) or task.poll() is not None)
    task.send_signal(signal.SIGUSR1)
    assert task.wait(60) == 0
    assert cluster.pending() == ["100_0"]
    assert [row["state"] for row in trials()] == ["running"]
    assert "threads = 3" in Path("runs/s/trial=0.toml").read_text()


@pytest.mark.slow
def test_a_dry_run_tries_the_example_and_each_choice_and_writes_nothing(optuna, capsys):
    sweep.main([str(ROOT / "examples" / "search.toml"), "--dry-run"])
    assert "Runs in each trial: 2." in capsys.readouterr().out
    write_sweep('[ranges]\nenv = ["CartPole-v1", "CartPool-v1"]')
    assert "env=CartPool-v1 would fail" in refusal(sweep.main, ["s.toml", "--dry-run"], capsys)
    assert not Path("runs").exists()


def test_a_range_of_a_bonuss_own_setting_reaches_only_that_bonus():
    Path("s.toml").write_text(
        'trainer = "rnd"\n[grid]\nbonus = ["rnd", "e3b"]\n[ranges]\ne3b-ridge = { low = 1, high = 2 }'
    )
    found = space.read(Path("s.toml"), Path("out"))
    assert isinstance(found.ranges["e3b_ridge"].low, float)
    assert [job.settings.get("e3b_ridge") for job in found.jobs(0, {"e3b_ridge": 1.5})] == [None, 1.5]


def test_without_optuna_a_search_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    for name in ("search", "study"):
        monkeypatch.delitem(sys.modules, f"atarilab.sweeps.{name}", raising=False)
        monkeypatch.delattr(atarilab.sweeps, name, raising=False)
    write_sweep(X)
    assert "pip install optuna" in refusal(sweep.main, ["s.toml"], capsys)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[search]\ntrials = 3", "needs [ranges]"),
        (X + "[search]\ntrails = 3", "Did you mean trials"),
        (X + "[search]\ntrials = 0", "in [search], trials must be at least 1"),
        (X + "[grid]\nx = [1]", "Keep one"),
        ("[ranges]\nx = 1", "a list of choices"),
        ("[ranges]\nx = { low = 0, hi = 1 }", "a list of choices"),
        ("[ranges]\nx = { low = 1, high = 0 }", "below its high"),
        ("[ranges]\nx = { low = 0, high = 1, log = true }", "above 0"),
        ("[ranges]\ndepth = { low = 1, high = 2.5 }", "not a whole number"),
        ('[ranges]\nflavour = { low = "a", high = "b" }', "not a number"),
        ("[ranges]\ndept = [1, 2]", "Did you mean depth"),
    ],
)
def test_a_bad_search_is_refused(text, words, capsys):
    write_sweep(text)
    assert words in refusal(sweep.main, ["s.toml"], capsys)
    assert not Path("runs").exists()
