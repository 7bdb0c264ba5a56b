"""Signals, kills, damaged files, full disks and config files as people save them."""

import dataclasses
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import train_dqn
import train_rnd
from atarilab.environments import shard
from atarilab.learning import frames
from atarilab.logs import writer
from atarilab.runs import command_line
from atarilab.storage import files, store
from benchmarks import faults
from support import ROOT, assert_same_run, has_logged, latest, points, refusal, start_script, stopping_at, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends signals to process groups")

QUICK = "--threads 1 --env-processes 1 --device cpu"
RND = f"{QUICK} --num-envs 4 --rollout-steps 64 --warmup-steps 4 --epochs 1 --bonus-features 8 --heads linear".split()
DQN = f"{QUICK} --env toys:Dots-v0 --encoder tiny --hidden 8 --batch-size 4 --eval-steps 0 --replay-size 100".split()
DQN += ["--learning-starts", "20", "--steps-per-update", "20", "--total-steps", "400", "--log-steps", "50"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["NovelD", "OPIQ"])
def test_kills_at_random_instants_change_nothing(case, tmp_path):
    assert faults.run_case(case, 2, tmp_path, random.Random(4)).total() == 2


@pytest.mark.slow
def test_a_signal_need_not_wait_for_a_long_iteration():
    argv = [*RND, "--env", "toys:Slow-v0", "--total-steps", "512"]
    process = start_script("train_rnd.py", *argv, "--run-dir", "run")
    wait_until(Path("reached").exists)
    process.send_signal(signal.SIGUSR1)
    assert "Saved at step 0" in process.communicate(timeout=45)[0]  # the step that it is in takes a minute
    assert (process.returncode, latest("run").parts["actor"]["warmup_left"]) == (0, 0)
    for name in ("run", "unbroken"):
        train_rnd.main([*argv, "--run-dir", name])
    assert_same_run("unbroken", "run")


@pytest.mark.slow
def test_a_second_ctrl_c_quits_at_once_and_the_checkpoint_stands():
    argv = [*RND, "--env", "toys:Slow-v0", "--warmup-steps", "50", "--run-dir", "run", "--checkpoint-minutes", "0"]
    process = start_script("train_rnd.py", *argv)
    wait_until(Path("reached").exists)
    process.send_signal(signal.SIGINT)
    next(line for line in process.stdout if "Another Ctrl-C" in line)
    process.send_signal(signal.SIGINT)
    assert "Interrupted" in process.communicate(timeout=45)[0]
    assert (process.returncode, latest("run").parts["actor"]["warmup_left"]) == (1, 11)


@pytest.mark.slow
def test_ctrl_c_saves_even_if_it_has_also_ended_the_reader_of_the_output():
    process = start_script("train_dqn.py", *DQN, "--total-steps", "1B", "--run-dir", "run")
    wait_until(lambda: has_logged("run"))
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), latest("run").step >= 50) == (0, True)


@pytest.mark.slow
def test_ctrl_c_while_a3cs_workers_start_is_a_clean_stop():
    argv = ["--env", "toys:Counter-v0", "--workers", "2", "--device", "cpu"]
    process = start_script("train_a3c.py", *argv, start_new_session=True)
    wait_until(lambda: len(psutil.Process(process.pid).children()) >= 3)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert (process.returncode, "Traceback" in output, "Saved at" in output) == (0, False, True)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(frames, "_BYTES_PER_CHUNK", 10 * 44 * 44)


def dqn_until(step, folder="run", *more):
    with stopping_at(step):
        train_dqn.main([*DQN, "--run-dir", folder, *more])


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
def test_a_save_writes_only_new_frames_and_the_disk_holds_only_two_checkpoints_worth(monkeypatch):
    dqn_until(203)
    put, written = store.Store.put, []
    monkeypatch.setattr(store.Store, "put", lambda self, data: written.append(data) or put(self, data))
    Path("run/checkpoints/replay/left by a kill.zst.tmp").touch()
    dqn_until(215)
    assert (len(written), len(latest("run").pieces)) == (2, 10)
    assert len(list(Path("run/checkpoints/replay").iterdir())) == 12
    dqn_until(400)
    assert len(list(Path("run/checkpoints/replay").iterdir())) == 20


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("harm", ["altered piece", "missing piece", "truncated checkpoint"])
def test_damage_falls_back_to_the_previous_checkpoint_and_the_run_is_unchanged(harm, capsys):
    dqn_until(400, "unbroken")
    dqn_until(150)
    before = latest("run").pieces
    dqn_until(180)
    piece = Path("run/checkpoints/replay", min(set(latest("run").pieces) - set(before)) + ".zst")
    file = Path("run/checkpoints/latest.pt") if "checkpoint" in harm else piece
    file.unlink() if "missing" in harm else file.write_bytes(file.read_bytes()[:-9])
    dqn_until(400)
    shown = capsys.readouterr()
    assert "damaged" in shown.err
    assert shown.out.count("continuing from step 150") == 2
    assert_same_run("unbroken", "run")


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name"), [(store.Store, "put"), (writer.Logs, "write_point"), (files.os, "fsync")])
def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(owner, name, capsys, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    dqn_until(400, "unbroken")
    dqn_until(150)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):  # noqa: PT012
        patch.setattr(owner, name, full)
        dqn_until(260)
    assert "No space left" in capsys.readouterr().err
    assert latest("run").step == 150
    dqn_until(400)
    assert_same_run("unbroken", "run")


def test_too_little_shared_memory_is_refused_before_a_folder_is_made(capsys, monkeypatch):
    monkeypatch.setattr(shard.shutil, "disk_usage", lambda _, real=shutil.disk_usage: real(".")._replace(free=999))
    assert "--shm-size" in refusal(train_dqn.main, DQN, capsys)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_opencv_without_its_libraries_is_explained():
    Path("cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    command = [sys.executable, ROOT / "train_rnd.py"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": "."}, capture_output=True, text=True, timeout=60)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 2)
    assert "opencv-python-headless" in result.stderr


def parsed(*argv):
    return command_line.parse_trainer(train_rnd.Config, "rnd", train_rnd.PRESETS, argv, "")[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_as_people_save_it_gives_the_same_run(encoding, newline):
    text = '# déjà vu\nenv = "PONG"\ntotal-steps = 1e6\nnum_envs = "8"\nlr = 1\nclip_rewards = false\n'
    Path("mes réglages.toml").write_text(text, encoding, newline=newline)
    assert parsed("--config", "mes réglages.toml") == train_rnd.Config(
        env="pong", total_steps=10**6, num_envs=8, lr=1.0, clip_rewards="off"
    )


@pytest.mark.parametrize(
    "line",
    [
        "total_steps = 100.000",
        "total_steps = 100,000",
        "lr = 0,5",
        "num-envs = 4",
        "lr = -1",
        "epoch = 3",
        "env = '\udce9'",
    ],
)
def test_an_ambiguous_or_wrong_line_is_named(line, capsys):
    Path("mine.toml").write_text(f"num_envs = 4\n\n{line}\n", errors="surrogateescape")
    assert "line 3" in refusal(train_rnd.main, ["--config", "mine.toml", "--max-minutes", "1e-9"], capsys)


def test_flags_can_mend_a_config_and_a_config_can_extend_another():
    Path("mine.toml").write_text('extends = "laptop"\nnum_envs = 6\npolicy = "gru"')
    expected = dataclasses.replace(parsed("--config", "laptop"), num_envs=6, policy="gru", minibatches=3)
    assert parsed("--config", "mine.toml", "--minibatches", "3") == expected


@pytest.mark.slow
def test_the_slurm_script_saves_and_requeues_when_time_runs_out():
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked')
    Path("scontrol").chmod(0o755)
    environment = {"SLURM_JOB_ID": "7", "PYTHON": sys.executable, "PYTHONPATH": str(ROOT / "tests")}
    environment |= {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    command = ["bash", ROOT / "examples" / "requeue.sbatch", ROOT / "train_dqn.py", *DQN, "--total-steps", "1B"]
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL) as job:
        wait_until(lambda: has_logged("runs/slurm-7") or job.poll() is not None)
        job.send_signal(signal.SIGUSR1)
    assert (job.returncode, Path("asked").read_text()) == (0, "requeue 7\n")
    assert latest("runs/slurm-7").step >= points("runs/slurm-7")[-1]["step"]
