"""Threads stop spinning while the cores are shared, and no result depends on it."""

import itertools
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import train_dqn
from atarilab import launcher
from atarilab.system import contention, machine, spinning
from support import assert_same_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")


def parked():
    return sum("OpenMP" in thread.name for thread in threading.enumerate())


@pytest.fixture
def waits(monkeypatch):
    """Sets the shares that the next looks will find, and makes every call a look."""
    monkeypatch.setattr(spinning, "_WINDOW_SECONDS", 0)
    torch.set_num_threads(2)
    return lambda shares: monkeypatch.setattr(contention.Contention, "share", lambda _: next(shares))


def test_spinning_stops_on_crowded_cores_and_resumes_on_free_ones(waits):
    shares = [0.0, 0.2, 0.5, 0.9, 0.2, 0.05, 0.2, 0.5]
    waits(iter(shares))
    states = []
    with spinning.Spinning(torch.device("cpu")) as threads:
        for _ in shares:
            threads.adjust()
            states.append(parked())
    assert states == [0, 0, 1, 1, 1, 0, 0, 1]
    assert parked() == 0


@pytest.mark.parametrize(("threads", "cpus", "teams"), [(1, 2, 0), (2, 8, 1), (2, 224, 0)])
def test_beside_a_gpu_spinning_stays_off_where_it_would_take_many_cores(waits, threads, cpus, teams, monkeypatch):
    monkeypatch.setattr(machine, "cpus", lambda: cpus)
    waits(itertools.repeat(0.0))
    torch.set_num_threads(threads)
    with spinning.Spinning(torch.device("cuda")) as beside_gpu:
        beside_gpu.adjust()
        assert parked() == teams


def test_the_parked_team_outnumbers_the_cpus_and_leaves_torchs_thread_count_alone(monkeypatch):
    monkeypatch.setattr(machine, "cpus", lambda: 12)
    torch.set_num_threads(3)
    before = {thread.id for thread in psutil.Process().threads()}
    with spinning.Spinning(torch.device("cuda")), ThreadPoolExecutor(1) as new_thread:
        added = {thread.id for thread in psutil.Process().threads()} - before
        assert 3 + (len(added) - 1) > 12  # OpenMP does not count the thread that leads the parked team
        assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == 3


@pytest.mark.slow
def test_a_run_that_stops_and_resumes_spinning_equals_one_that_does_not(waits, monkeypatch):
    settings = {"encoder": "der", "hidden": 32, "replay_size": 100, "learning_starts": 20, "eval_steps": 0}
    config = train_dqn.Config(env="breakout", total_steps=40, threads=2, device="cpu", **settings)
    teams = []
    learn = train_dqn.Learner.learn
    monkeypatch.setattr(train_dqn.Learner, "learn", lambda *args: (teams.append(parked()), learn(*args)))
    for name, shares in [("free", [0.0]), ("shared", [0.9, 0.9, 0.0])]:
        waits(itertools.cycle(shares))
        train_dqn.train(config, Path(name))
    assert set(teams[:40]) == {0}
    assert set(teams[40:]) == {0, 1}
    assert_same_run("free", "shared")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "own", "count"), [("train_dqn", None, "300000"), ("train_rnd", None, "10000"), ("train_dqn", "7", "7")]
)
def test_each_trainer_has_its_spin_count_and_leaves_none_for_its_children(script, own, count):
    environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    environment |= {"OMP_DISPLAY_ENV": "verbose"} | ({"GOMP_SPINCOUNT": own} if own else {})
    command = [sys.executable, "-c", f"import os, {script}; print(os.environ.get('GOMP_SPINCOUNT'))"]
    result = subprocess.run(command, cwd=launcher.scripts_folder(), env=environment, capture_output=True, text=True)
    assert re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr)[0] == count
    assert result.stdout.strip() == str(own)
