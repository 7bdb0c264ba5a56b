"""--wandb, with the real package in offline mode. What it would upload is read back from its transaction log."""

import json
import struct
import sys
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest

import train_rnd
from atarilab.logs import recorder
from atarilab.runs.run import Run
from support import assert_same_run, points, refusal, stopping_at

pytestmark = pytest.mark.slow

TOY = ["--env", "CartPole-v1", "--bonus", "none", "--num-envs", "4", "--rollout-steps", "4", "--heads", "linear"]
TOY += ["--epochs", "1", "--threads", "1", "--env-processes", "1", "--device", "cpu", "--total-steps", "64"]
NO_VIDEO = ["--wandb-video-minutes", "0"]
BLOCK = 32768


@pytest.fixture(scope="module", autouse=True)
def wandb(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("wandb"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", home)
        module = pytest.importorskip("wandb")
        yield module
        module.teardown()


def records(file):
    """The file is a LevelDB log behind a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    place = 7
    pending = b""
    while place + 7 <= len(data):
        if -place % BLOCK in range(1, 7):
            place += -place % BLOCK
        _, size, kind = struct.unpack_from("<IHB", data, place)
        pending += data[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def sent(run):
    """The ids of the W&B runs, the last config, and the rows of history."""
    found = [record for file in sorted(Path(run).glob("wandb/offline-*/*.wandb")) for record in records(file)]
    ids = {(record.run.project, record.run.run_id) for record in found if record.HasField("run")}
    config = as_dict(item for record in found for item in record.config.update)
    return ids, config, [as_dict(record.history.item) for record in found if record.HasField("history")]


def test_one_wandb_run_gets_every_point_over_resumes_and_training_is_unchanged(monkeypatch):
    train_rnd.main([*TOY, "--run-dir", "plain"])
    with stopping_at(16):
        train_rnd.main([*TOY, *NO_VIDEO, "--run-dir", "run"])
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    with stopping_at(32):
        train_rnd.main(["--resume", "run", "--wandb", "--total-steps", "48"])
    monkeypatch.delenv("WANDB_PROJECT")
    train_rnd.main(["--resume", "run", "--total-steps", "64"])
    assert_same_run("plain", "run")
    ids, config, history = sent("run")
    assert ids == {("mine", json.loads(Path("run/wandb.json").read_text())["id"])}
    assert (config["algorithm"], config["env"], config["total_steps"]) == ("rnd", "CartPole-v1", 64)
    assert [(row["step"], row["loss/total"]) for row in history] == [
        (point["step"], point["loss/total"]) for point in points("run")
    ]


def test_the_last_checkpoint_is_sent_as_a_video():
    train_rnd.main([*TOY, "--env", "toys:Dots-v0", "--max-episode-steps", "5", "--wandb", "--run-dir", "run"])
    (row,) = [row for row in sent("run")[2] if "video.path" in row]
    (copy,) = Path("run/wandb").glob(f"offline-*/files/{row['video.path']}")
    assert row["step"] == 64
    assert copy.read_bytes() == Path("run/videos/step-64.mp4").read_bytes()


def test_pictures_are_sent_and_a_failed_recording_costs_only_the_videos(capsys, monkeypatch):
    config = train_rnd.Config(wandb=True, wandb_video_minutes=1e-9)
    failing = mock.Mock(**{"poll.side_effect": recorder.RunError("no screen")})
    monkeypatch.setattr(recorder, "Recording", mock.Mock(return_value=failing))
    with Run("rnd", config, Path("run"), {}, {}, "cpu") as run:
        for _ in range(2):
            run.advance(10)
            run.save()
            run.log({})
        run.logs.write_image("maps/pyramid", cv2.imencode(".png", np.zeros((4, 6, 3), np.uint8))[1].tobytes(), 20)
    assert recorder.Recording.call_count == 1
    assert capsys.readouterr().err.count("no screen") == 1
    history = sent("run")[2]
    assert [row["step"] for row in history] == [10, 20, 20]
    assert history[-1]["maps/pyramid.width"] == 6


@pytest.mark.parametrize("failing", ["wandb.init", "wandb.Run.log"])
def test_a_failure_never_ends_training_and_a_resume_sends_what_was_missed(failing, capsys):
    with mock.patch(failing, side_effect=OSError("no route")):
        train_rnd.main([*TOY, *NO_VIDEO, "--wandb", "--run-dir", "run"])
    assert capsys.readouterr().err.count("W&B has failed (no route)") == 1
    train_rnd.main(["--resume", "run"])
    assert [row["step"] for row in sent("run")[2]] == [16, 32, 48, 64]


def test_without_the_package_nothing_is_started(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal(train_rnd.main, [*TOY, "--wandb"], capsys)
    assert not Path("runs").exists()
