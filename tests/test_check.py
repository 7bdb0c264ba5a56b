"""`atarilab check` passes on a sound machine, and names each fault of an unsound one."""

import json
import sys
from unittest import mock

import pytest

from atarilab.checks import agreement, check, part, replays, resuming, speeds
from atarilab.kernels import convolutions
from atarilab.learning.replay import Replay
from replaying import like_a_gpu
from support import CPU, refusal


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.slow
def test_the_command_prints_one_object_with_the_speed_and_its_shares(capsys):
    check.main(["--only", "speed-dqn", "--seconds", "0", "--device", "cpu", "--json"])
    shown = capsys.readouterr()
    result = json.loads(shown.out)
    assert result["ok"]
    assert result["steps_per_s"].keys() == {"rnd", "dqn", "a3c"}
    assert result["steps_per_s"]["dqn"] > 0
    shares = result["checks"][0]["measured"]["shares"]
    assert all(shares[phase] > 0 for phase in speeds.PHASES)
    assert sum(shares.values()) == pytest.approx(1)
    assert all(word in shown.err for word in ("torch", "Driver", "Cores", "Memory", "All 1 checks passed"))


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["rnd", "dqn", "a3c"])
def test_the_fast_paths_agree_with_the_plain_one(trainer):
    outcomes = list(agreement.check(trainer, CPU))
    assert outcomes
    assert [outcome for outcome in outcomes if not outcome.ok] == []


@pytest.mark.slow
def test_a_wrong_kernel_fails_and_so_does_a_graph_that_is_not_captured(monkeypatch):
    with like_a_gpu():
        assert next(agreement.check("dqn", CPU)).ok
        monkeypatch.setattr("atarilab.learning.tracing._READ_BACKS", {"convolution"})
        assert "no CUDA graph was captured" in next(agreement.check("dqn", CPU)).detail
    monkeypatch.setattr(convolutions, "activation", lambda _: abs)
    assert [outcome.ok for outcome in agreement.check("a3c", CPU)] == [False]


@pytest.mark.slow
def test_graphs_are_tried_in_real_training(monkeypatch):
    monkeypatch.setattr(replays, "_SMALL", replays._SMALL | {"frame_size": 36, "hidden": 8, "batch_size": 2})
    monkeypatch.setattr(replays, "_UPDATES", 6)
    assert list(replays.check(CPU)) == []
    with like_a_gpu():
        assert [(outcome.ok, outcome.detail) for outcome in replays.check(CPU)] == [(True, mock.ANY)] * 4


@pytest.mark.slow
def test_a_resume_that_loses_state_fails(monkeypatch):
    monkeypatch.setitem(resuming._SHORTER, "dqn", resuming._SHORTER["dqn"] | {"threads": 1, "eval_steps": 0})
    assert [outcome.ok for outcome in resuming.check("dqn", CPU)] == [True]
    load = Replay.load_state_dict
    monkeypatch.setattr(Replay, "load_state_dict", lambda replay, state: load(replay, state | {"top_weight": 99.0}))
    (outcome,) = resuming.check("dqn", CPU)
    assert not outcome.ok
    assert "other weights" in outcome.detail


@pytest.mark.slow
def test_a_part_that_crashes_or_hangs_fails_alone(monkeypatch, capsys):
    code = "import json, os, sys, time\n"
    code += "if 'rnd' in sys.argv[1]: print('lost the GPU', flush=True); os._exit(3)\n"
    code += "if 'dqn' in sys.argv[1]: time.sleep(99)\n"
    code += "open(sys.argv[4], 'w').write(json.dumps({'name': 'a3c, fast kernels', 'ok': False, 'detail': 'wrong'}))"
    monkeypatch.setattr(part, "_CODE", code)
    monkeypatch.setattr(part, "PATIENCE", 2)
    with pytest.raises(SystemExit, match="1"):
        check.main(["--only", "agreement", "--seconds", "0", "--device", "cuda:99"])
    shown = capsys.readouterr().out
    for words in ("checked on the CPU", "status 3. lost the GPU", "did not end", "4 of 4", "--no-fast-kernels"):
        assert words in shown


def test_bad_input(capsys):
    assert "speed-rnd" in refusal(check.main, ["--only", "ppo"], capsys)
    assert "cuda:N" in refusal(check.main, ["--device", "gpu"], capsys)
