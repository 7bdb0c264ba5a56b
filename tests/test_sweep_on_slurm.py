"""atarilab sweep --slurm, against stand-in commands that run the tasks."""

import os
import signal
import sys
from pathlib import Path

import fake_slurm
import pytest

from atarilab.sweeps import sweep
from support import ROOT, STARTED, has_logged, points, refusal, wait_until

pytestmark = pytest.mark.skipif(os.name != "posix", reason="SLURM's scripts need a POSIX shell")


@pytest.fixture
def cluster(monkeypatch):
    cluster = fake_slurm.Cluster(Path.cwd() / "cluster")
    monkeypatch.setenv("PATH", f"{cluster.folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return cluster


def write_sweep(text):
    Path("s.toml").write_text(f"trainer = '{ROOT / 'tests' / 'toy_trainer.py'}'\n{text}")


def signal_halfway(cluster, task_id, run_dir, number):
    """The task's exit status."""
    Path("hold-all").touch()
    task = cluster.start(task_id)
    STARTED.append(task)
    wait_until(lambda: has_logged(run_dir, 2) or task.poll() is not None)
    task.send_signal(number)
    status = task.wait(60)
    Path("hold-all").unlink()
    return status


@pytest.mark.slow
def test_a_task_out_of_time_requeues_and_goes_on_and_submitting_again_adds_only_what_is_missing(cluster, capsys):
    write_sweep("[grid]\nseed = [1, 2]")
    command = ["s.toml", "--slurm", "--cores", "3"]
    sweep.main(command)
    assert signal_halfway(cluster, "100_0", "runs/s/seed=1", signal.SIGUSR1) == 0
    assert cluster.pending() == ["100_0", "100_1"]
    assert signal_halfway(cluster, "100_1", "runs/s/seed=2", signal.SIGTERM) == 0
    assert cluster.pending() == ["100_0"]

    sweep.main(command)
    assert capsys.readouterr().out.splitlines()[-3:-1] == ["queued    seed=1", "submitted seed=2: 101_0"]
    assert [cluster.start(task_id).wait(60) for task_id in cluster.pending()] == [0, 0]
    for seed in (1, 2):
        assert [point["step"] for point in points(f"runs/s/seed={seed}")] == [1, 2, 3, 4]
    assert Path("runs/s/slurm/1/0.log").read_text() == "stopped seed=1\nfinished seed=1\n"
    assert "threads = 3" in Path("runs/s/seed=1.toml").read_text()

    sweep.main(command)
    assert capsys.readouterr().out == "Runs in runs/s: 2. Finished: 2.\n"
    assert cluster.pending() == []


@pytest.mark.slow
def test_a_task_that_fails_or_saves_nothing_is_not_requeued(cluster):
    write_sweep('[grid]\nflavour = ["broken", "forgetful"]')
    sweep.main(["s.toml", "--slurm"])
    assert cluster.start("100_0").wait(60) == 1
    assert signal_halfway(cluster, "100_1", "runs/s/flavour=forgetful", signal.SIGUSR1) == 1
    assert cluster.pending() == []
    assert "this flavour is broken" in Path("runs/s/slurm/1/0.log").read_text()
    assert "Raise time" in Path("runs/s/slurm/1/1.log").read_text()


@pytest.mark.slow
def test_options_and_paths_stay_text(cluster):
    comment = 'a "b" \\ #c $(touch made)'
    out = Path("it's 100%a; $(touch made)")
    write_sweep(f"[slurm]\ncomment = '{comment}'\nmem_per_cpu = '2G'\nexclusive = true\ncontiguous = false")
    sweep.main(["s.toml", "--slurm", "--out", str(out), "--gpus", "1", "--jobs", "5"])
    options = cluster.array(100)["options"]
    expected = {"comment": comment, "mem-per-cpu": "2G", "exclusive": "", "gres": "gpu:1", "array": "0-0%5"}
    assert options.items() >= expected.items()
    assert "contiguous" not in options
    sweep.main(["s.toml", "--slurm", "--out", str(out)])
    assert cluster.pending() == ["100_0"]
    assert cluster.start("100_0").wait(60) == 0
    assert (out / "slurm/1/0.log").read_text() == "finished run\n"
    assert not Path("made").exists()


@pytest.mark.slow
def test_a_refused_sweep_can_be_submitted_again_and_a_large_one_is_split(cluster, capsys):
    grid = "[grid]\nseed = [1, 2, 3, 4]\n"
    write_sweep(grid + '[slurm]\npartition = "missing"')
    with pytest.raises(SystemExit, match="1"):
        sweep.main(["s.toml", "--slurm"])
    assert "invalid partition" in capsys.readouterr().err
    write_sweep(grid)
    sweep.main(["s.toml", "--slurm"])
    write_sweep(grid + "[settings]\ntotal_steps = 6")
    sweep.main(["s.toml", "--slurm"])
    assert "4 of the runs, such as seed=1, are in the queue with their former settings" in capsys.readouterr().err
    assert cluster.pending() == ["100_0", "100_1", "100_2", "101_0"]
    assert cluster.start("101_0").wait(60) == 0
    assert len(points("runs/s/seed=4")) == 4


def test_a_dry_run_shows_the_script_and_needs_no_cluster(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    write_sweep("[grid]\nseed = [1, 2]")
    sweep.main(["s.toml", "--slurm", "--dry-run"])
    assert "#SBATCH --array=0-1\n" in capsys.readouterr().out
    assert "no sbatch here" in refusal(sweep.main, ["s.toml", "--slurm"], capsys)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("table", "flags", "words"),
    [
        ('comment = "a\\ntouch made"', [], "one line of text"),
        ('"--time" = 5', [], "without --"),
        ('array = "0-9"', [], "decides array itself"),
        ('signal = "TERM@60"', [], "B:USR1@300"),
        ("", ["--gpus", "0.5"], "whole GPUs"),
        ("", ["--ray", "auto"], "Choose one"),
        ("", ["--out", "a\nb", "--dry-run"], "plainer --out"),
    ],
)
def test_bad_input_is_refused_before_anything_is_submitted(table, flags, words, cluster, capsys):
    write_sweep(f"[slurm]\n{table}")
    assert words in refusal(sweep.main, ["s.toml", "--slurm", *flags], capsys)
    assert cluster.pending() == []
