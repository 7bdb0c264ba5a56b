"""RND keeps what the agent that it starts from knows."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

import models
import train_rnd
from atarilab.environments.vector import Spaces
from atarilab.learning import kickstarting
from atarilab.learning.rollout import Rollout
from atarilab.runs import checkpoints, command_line
from replaying import like_a_gpu
from support import CPU, ROOT, assert_same_run, latest, points, refusal, stopping_at, undocumented


def test_the_loss_is_a_naive_divergence_until_a_game_has_the_teacher_s_points():
    torch.manual_seed(0)
    policy = models.PpoPolicy((3,), 4, "small", recurrent=False, heads="linear", streams=1)
    rollout = Rollout.allocate(4, 2, Spaces((3,), np.float32, list("abcd")), CPU)
    teacher = kickstarting.Teacher(policy, rollout, weight=0.5)
    torch.nn.init.normal_(policy.actor[0].weight, std=0.1)
    teacher.adopt(best_score=400)
    wanted = policy(rollout.obs.all.normal_()[:-1], rollout.first_state, rollout.starts).distribution.log_probs.double()
    torch.nn.init.normal_(policy.actor[0].weight, std=0.1)
    ours = policy(rollout.obs.all[:-1], rollout.first_state, rollout.starts).distribution.log_probs.double()
    rollout.rewards[:] = torch.tensor([[100, 400], [300, 0], [0, 0], [0, 400]])
    rollout.starts[2, 0] = True  # a lost life ends no game
    rollout.game_ends = lambda: {(1, 1)}
    for taught in ([[1, 1], [1, 0], [0, 1], [0, 1]], [[0, 0], [0, 0], [0, 1], [0, 1]]):  # scores carry over
        assert teacher.prepare()["policy/taught_share"] == np.mean(taught)
        (loss,) = teacher.losses(torch.arange(8)[None])
        expected = ((wanted.exp() * (wanted - ours)).sum(-1) * torch.tensor(taught)).mean()
        assert (loss.value.item(), loss.weight) == (pytest.approx(expected.item(), rel=1e-4), 0.5)


@pytest.mark.slow
def test_rnd_is_taught_by_a_route_agent_with_no_other_flag_and_resumes_exactly(capsys):
    source = ROOT / "pretrained" / "montezuma-tiles.pt"
    flags = "--num-envs 2 --rollout-steps 4 --warmup-steps 2 --bonus-encoder der --bonus-features 8 --total-steps 16"
    flags = f"{flags} --epochs 1 --minibatches 1 --max-episode-steps 110 --threads 1 --env-processes 1".split()
    flags = ["--init-from", str(source), *flags, "--run-dir"]
    with stopping_at(8):
        train_rnd.main([*flags, "run"])
    for folder in ("run", "unbroken"):
        train_rnd.main([*flags, folder])
    assert_same_run(Path("run"), Path("unbroken"))
    printed = capsys.readouterr()
    assert "scored up to 100 in 880 uncounted steps" in printed.out
    assert "reads only even rows" in printed.out
    other_game = ["--init-from", str(source), "--env", "pong"]
    assert "knows the screens of montezuma_revenge only" in refusal(train_rnd.main, other_game, capsys)
    teacher = latest("run").parts["teacher"]
    assert teacher["best_score"] == 100  # the first key
    assert teacher["network"]["actor.0.weight"].equal(checkpoints.read(source).parts["policy"]["actor.0.weight"])
    assert points("run")[-1]["loss/kickstart"] > 0
    assert undocumented(set(points("run")[-1])) == []


@pytest.mark.slow
def test_an_agent_on_tiles_learns_the_same_when_compiled_and_announces_no_graphs(capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    flags = "--num-envs 2 --rollout-steps 4 --warmup-steps 0 --bonus none --kickstart-weight 0 --total-steps 8"
    flags = f"{flags} --epochs 1 --minibatches 1 --threads 1 --env-processes 1 --device cpu".split()
    flags = ["--init-from", str(ROOT / "pretrained" / "montezuma-tiles.pt"), *flags]
    with like_a_gpu():
        train_rnd.main([*flags, "--run-dir", "plain"])
        train_rnd.main([*flags, "--run-dir", "compiled", "--compile"])
    assert "CUDA graphs" not in capsys.readouterr().out
    torch.testing.assert_close(latest("compiled").parts["policy"], latest("plain").parts["policy"])


@pytest.mark.parametrize("preset", ["laptop", "ppo", "smoke"])
@pytest.mark.parametrize(("agent", "whitens"), [("montezuma-route", False), ("pong-ppo", True)])
def test_the_policy_whitens_its_input_only_if_the_one_that_it_starts_from_did(preset, agent, whitens):
    flags = ["--config", preset, "--init-from", str(ROOT / "pretrained" / f"{agent}.pt")]
    config, _ = command_line.parse_trainer(
        train_rnd.Config, "rnd", train_rnd.PRESETS, flags, "", train_rnd.network_settings
    )
    assert config.whiten_obs == whitens


@pytest.mark.parametrize("flags", ["--kickstart-weight 1", "--encoder tiles"])
def test_what_needs_an_agent_to_start_from_is_refused_without_one(flags, capsys):
    assert "needs --init-from" in refusal(train_rnd.main, flags.split(), capsys)
