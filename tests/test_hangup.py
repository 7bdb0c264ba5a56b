"""A terminal that goes away, and SLURM's warning to a job of several ranks."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import support
from atarilab.system import signals
from support import ROOT, has_logged, latest, points, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs terminals and process groups")

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))}
SETTINGS = {
    "env": "toys:Counter-v0",
    "total_steps": "1B",
    "num_envs": 2,
    "rollout_steps": 8,
    "minibatches": 1,
    "bonus": "none",
    "threads": 1,
    "device": "cpu",
}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]


def hang_up_on(command, run):
    """Runs `command` in a terminal, which is closed once `run` is under way. Returns the exit status."""
    window, terminal = os.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", sys.executable, *command],
        env=ENVIRONMENT | {"TERM": "xterm"},
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    )
    support.STARTED.append(process)
    os.close(terminal)
    wait_until(lambda: has_logged(run) or process.poll() is not None)
    os.close(window)
    return process.wait(60)


@pytest.mark.slow
def test_a_trainer_saves_when_its_terminal_closes():
    assert hang_up_on([ROOT / "train_rnd.py", *FLAGS, "--run-dir", "run"], "run") == 0
    assert latest("run").step == points("run")[-1]["step"] > 0


@pytest.mark.slow
def test_a_sweep_has_its_runs_save_when_its_terminal_closes():
    Path("s.toml").write_text('trainer = "rnd"\n[settings]\n' + "\n".join(f"{k} = {v!r}" for k, v in SETTINGS.items()))
    assert hang_up_on(["-m", "atarilab", "sweep", "s.toml", "--cores", "1"], "runs/s/run") == 0
    assert latest("runs/s/run").step == points("runs/s/run")[-1]["step"] > 0


@pytest.mark.slow
def test_workers_outlive_a_hangup_of_the_whole_group():
    code = """
import os, signal, envs
from atarilab.environments.vector import VectorEnv
from atarilab.system import signals
with signals.StopRequest() as stop, VectorEnv(envs.factory("toys:Counter-v0", envs.EnvConfig()), 2, 2) as vector_env:
    vector_env.reset([0, 1])
    os.killpg(0, signal.SIGHUP)
    print(vector_env.step([0, 0]).rewards.tolist(), stop.received)
"""
    options = {"env": ENVIRONMENT, "text": True, "start_new_session": True, "stdin": subprocess.DEVNULL}
    assert subprocess.check_output([sys.executable, "-c", code], **options) == "[2.5, 2.5] True\n"
    assert subprocess.check_output(["nohup", sys.executable, "-c", code], **options) == "[2.5, 2.5] False\n"


def test_output_to_a_reader_that_has_gone_is_dropped(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering=1) as broken, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", broken)
        with signals.StopRequest():
            print("unheard", file=sys.stderr)
        assert sys.stderr is broken
        assert os.path.samestat(os.fstat(writer), Path(os.devnull).stat())


def start_slurm_job(*command):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked')
    Path("scontrol").chmod(0o755)
    variables = {"SLURM_JOB_ID": "7", "PYTHON": sys.executable, "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    environment = ENVIRONMENT | variables | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(["bash", ROOT / "examples" / "requeue.sbatch", *command], env=environment)


@pytest.mark.slow
def test_the_slurm_script_saves_and_requeues_a_torchrun_job():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with start_slurm_job(*torchrun, ROOT / "train_rnd.py", *FLAGS, "--env-processes=1") as job:
        try:
            wait_until(lambda: has_logged("runs/slurm-7") or job.poll() is not None)
        finally:
            job.send_signal(signal.SIGUSR1)
    assert (job.returncode, Path("asked").read_text()) == (0, "requeue 7\n")
    assert latest("runs/slurm-7").step == points("runs/slurm-7")[-1]["step"] > 0


def test_the_slurm_script_does_not_requeue_a_run_that_fails():
    assert start_slurm_job("-c", "raise SystemExit(3)").wait() == 3
    assert not Path("asked").exists()
