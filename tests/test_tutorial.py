"""The commands of docs/tutorial.md, with fewer steps and seeds. `.ci/run` runs them unchanged, from the wheel."""

import csv
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tutorial

from atarilab import launcher
from atarilab.sweeps.job import Job
from support import latest


def start_here(job, log, variables):
    """Trains in this process, which saves each run the import of torch."""
    launcher.main([job.command, "--config", str(job.file(".toml")), "--run-dir", str(job.file(""))])
    return subprocess.Popen([sys.executable, "-S", "-c", ""])


@pytest.mark.slow
def test_the_tutorial_leads_from_a_bonus_file_to_a_figure_a_table_and_a_cluster_job(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["atarilab"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(Job, "_start", start_here)
    tutorial.write_files()
    toy = tutorial.FILES["toy.toml"].replace("seed = [1, 2]", "seed = [1]")
    Path("toy.toml").write_text(toy.replace("[settings]", "[settings]\ntotal_steps = 128\nmax_episode_steps = 20"))
    for command in tutorial.COMMANDS:
        program, *arguments = shlex.split(command)
        assert program == "atarilab"
        if arguments[0] == "train-rnd":
            arguments += ["--total-steps", "128", "--threads", "1", "--env-processes", "1"]
        if arguments[:2] == ["sweep", "toy.toml"]:
            arguments += ["--jobs", "1", "--cores", "1"]
        launcher.main(arguments)

    assert latest("runs/try").config["elliptical_ridge"] == 0.5
    assert [path.read_text() for path in Path("runs/try/code").rglob("elliptical.py")] == [
        tutorial.FILES["elliptical.py"]
    ]
    assert Path("paper/rooms.pdf").read_bytes().startswith(b"%PDF")
    assert r"Game & RND & Ours (0.1) & Ours (1.0) \\" in Path("paper/scores-table.tex").read_text()
    with Path("paper/scores-table.csv").open() as file:
        ridges = {row["group"]: latest(row["run"]).config.get("elliptical_ridge") for row in csv.DictReader(file)}
    assert ridges == {"RND": None, "Ours (0.1)": 0.1, "Ours (1.0)": 1.0}
    assert "#SBATCH --array=0-35\n" in capsys.readouterr().out
