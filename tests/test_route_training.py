"""train_route.py from end to end, on the real emulator."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import envs
import evaluate
import train_rnd
import train_route
from atarilab.analysis import compare, report
from atarilab.environments.vector import Spaces, probe
from atarilab.errors import RunError
from support import (
    CPU,
    StrictDevice,
    assert_same_run,
    episodes,
    hyperparameters,
    latest,
    needs_cuda,
    points,
    refusal,
    same,
    stopping_at,
    undocumented,
)

BASE = {
    "total_steps": 2200,
    "search_steps": 900,
    "shorten_steps": 900,
    "num_envs": 2,
    "rollout_steps": 32,
    "imitation_updates": 3,
}
BASE |= {"epochs": 1, "minibatches": 2, "log_steps": 300, "eval_games": 1, "max_episode_steps": 60, "frame_size": 42}
BASE |= {"threads": 1, "env_processes": 1, "device": "cpu"}


def train(folder, **changes):
    return train_route.train(train_route.Config(**BASE | changes), Path(folder))


@pytest.mark.slow
def test_a_run_stopped_in_every_phase_equals_an_unbroken_one_on_any_number_of_processes():
    phases = set()
    for step in (1, 900, 1100, 1900):
        with stopping_at(step):
            finder = latest(train("run")).parts["finder"]
        phases.add("practice" if finder["phase"] is None else "shortening" if finder["actions"] else "search")
    assert phases == {"search", "shortening", "practice"}
    assert_same_run(train("run"), train("unbroken", env_processes=2))


@pytest.mark.slow
def test_it_learns_freeway_from_its_own_search():
    settings = {"env": "freeway", "enough_points": 1, "search_steps": 5000, "total_steps": 7000, "frame_size": 84}
    run = train("run", **settings, num_envs=4, imitation_updates=60, max_episode_steps=300, eval_games=2)
    assert points(run)[-1]["route/points"] >= 1
    assert latest(run).parts["finder"]["counts"][1] < 5000
    assert points(run)[-1]["eval/min"] >= 1  # random play never crosses


@pytest.mark.slow
def test_only_whole_games_are_scored_and_every_table_says_what_training_used(capsys):
    run = train("run", cells="ram", eval_games=2)
    assert [row["length"] for row in episodes(run)] == ["60", "60"]
    assert episodes(run) == episodes(run, "evaluations.csv")
    assert undocumented({name for point in points(run) for name in point}) == []
    for main, argv in ((evaluate.main, ["--episodes", "1"]), (compare.main, []), (report.main, [])):
        capsys.readouterr()
        main(["run", *argv])
        shown = capsys.readouterr().out
        assert "emulator restores and RAM" in (Path("run/report.html").read_text() if main is report.main else shown)
    assert "The search found nothing" in shown
    evaluate.main(["run", "--episodes", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["protocol"]["sticky_prob"] == 0.25


@pytest.mark.slow
def test_every_emulated_step_of_training_is_counted(monkeypatch):
    calls, play = [], envs.AtariEnv.play
    monkeypatch.setattr(envs.AtariEnv, "play", lambda *args: calls.append(1) or play(*args))
    run = train("run")
    assert latest(run).step == len(calls) - sum(int(row["length"]) for row in episodes(run))


@pytest.mark.slow
def test_rnd_starts_from_its_policy_with_no_other_flag(capsys):
    source = latest(train("route")).parts["policy"]
    assert "Training    used emulator restores" in capsys.readouterr().out
    flags = "--init-from route --run-dir rnd --num-envs 2 --rollout-steps 4 --warmup-steps 2 --bonus-encoder small"
    flags = f"{flags} --total-steps 8 --threads 1 --env-processes 1".split()
    train_rnd.main([*flags, "--max-minutes", "1e-9"])
    assert "Training    began with weights" in capsys.readouterr().out
    assert "2,2" in latest("rnd").config["init_note"]
    assert "emulator restores" in evaluate.evaluate(evaluate.Options("rnd", 1, max_episode_steps=2))["training"]
    taken = latest("rnd").parts["policy"]
    assert [name for name in source if not same(source[name], taken[name])] == ["critic.0.weight", "critic.0.bias"]
    Path("route").rename("moved")
    train_rnd.main(flags)
    assert latest("rnd").step == 8


def test_the_update_has_the_gradient_of_a_naive_float64_loss():
    torch.manual_seed(0)
    config = train_route.Config(
        **BASE | {"rollout_steps": 5, "minibatches": 1, "imitation_weight": 0.3, "max_grad_norm": 0}
    )
    agent = train_route.Agent(config, probe(envs.factory(config.env, config)), CPU)
    rollout, shown = agent.rollout, np.full((1, 4, 42, 42), 99, np.uint8)
    agent.show(shown, bytes([7]))
    rollout.obs.all.random_(255), rollout.actions.random_(18), rollout.rewards.normal_(), rollout.values.normal_()
    rollout.log_probs.normal_(-2.9, 0.3)
    rollout.starts[2, 0] = rollout.starts[4, 1] = True
    rollout.final_values[3, 1] = 0.7
    rollout.rewards[0, 0] = rollout.rewards[3, 1] = 0.01  # it makes no way
    forced = agent.forced
    forced[3:, 0] = forced[1, 1] = True
    rollout.actions[forced] = 0
    found = []
    agent.optimiser.step = lambda: found.extend(weight.grad.double() for weight in agent.policy.parameters())
    train_route.update(agent, 0.5)

    advantages, values = torch.zeros(5, 2).double(), rollout.values[..., 0].double()
    for env in range(2):
        later = 0.0
        for t in reversed(range(5)):
            ended = rollout.starts[t + 1, env]
            future = rollout.final_values[t, env] if ended else values[t + 1, env]
            gamma = config.gamma_waiting if abs(rollout.rewards[t, env]) < 0.0125 else config.gamma
            error = rollout.rewards[t, env] + gamma * future - values[t, env]
            overruled = t < 4 and forced[t + 1, env] and not forced[t, env]
            advantages[t, env] = later = error + (0.0 if ended or overruled else gamma * config.gae_lambda * later)
    own = torch.where(forced, 0, advantages)
    gains = torch.where(forced & (advantages > 0), advantages / own.std(correction=0), 0).flatten()
    assert 0 < gains.count_nonzero() < forced.sum()
    targets = (own + values[:-1]).flatten()
    advantages = torch.where(forced, 0, (own - own.mean()) / own.std(correction=0)).flatten()
    agent.policy.double().zero_grad()
    output = agent.forward(torch.cat([rollout.obs.all[:-1].flatten(0, 1), torch.from_numpy(shown)]))
    log_probs, on_route = output.distribution.log_probs[0].double().split([10, 1])
    ratio = (log_probs[range(10), rollout.actions.flatten()] - rollout.log_probs.flatten()).exp()
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    loss += config.value_weight * (output.values[0, :10, 0] - targets).square().mean()
    loss += 0.5 * config.entropy_weight * (log_probs.exp() * log_probs).sum(1).mean()
    loss -= train_route._PAUSE_WEIGHT * (gains * log_probs[:, 0]).mean()
    (loss - 0.5 * 0.3 * (0.9 * on_route[0, 7] + 0.1 * on_route.mean())).backward()
    for ours, weight in zip(found, agent.policy.parameters(), strict=True):
        torch.testing.assert_close(ours, weight.grad, rtol=1e-3, atol=1e-5)


def test_an_update_waits_for_the_device_once_whatever_its_minibatches():
    config = train_route.Config(**BASE | {"rollout_steps": 4, "epochs": 2})
    with StrictDevice() as device:
        agent = train_route.Agent(config, probe(envs.factory(config.env, config)), torch.device("meta"))
        agent.show(np.zeros((1, 4, 42, 42), np.uint8), bytes([7]))
        device.waits = 0
        assert train_route.update(agent, 0.5)["loss/pauses"].is_meta
    assert device.waits == 1


IN_A_RUN = {"seed": 2, "cell_size": 2, "search_steps": 150, "trip_steps": 30, "keep_action": 0.5}
IN_A_RUN |= {"imitation_updates": 1}
IN_AN_UPDATE = {"encoder": "nature", "imitation_weight": 0, "epochs": 2, "minibatches": 1, "lr": 1e-2, "gamma": 0.5}
IN_AN_UPDATE |= {"max_grad_norm": 0, "clip_range": 1e-4, "entropy_weight": 1, "value_weight": 2, "gae_lambda": 0.5}
IN_AN_UPDATE |= {"num_envs": 4, "rollout_steps": 16, "pad_frames": "off", "gamma_waiting": 0.5}
IN_OTHER_TESTS = {"env", "cells", "enough_points", "shorten_steps", "init_from", "clip_rewards", "points_reward"}
IN_OTHER_TESTS |= {"attempt_steps", "patience", "progress_reward", "recovery", "own_starts"}
IN_OTHER_TESTS |= {"spare_lives", "failure_cost", "pauses", "exact_points"}


@pytest.mark.slow
def test_every_hyperparameter_changes_what_is_learned():
    def trained(**change):
        quick = {"cells": "ram", "total_steps": 350, "search_steps": 1, "shorten_steps": 0, "num_envs": 1}
        return latest(train("-".join(["run", *change]), **quick | change)).parts["policy"]

    def updated(**change):
        torch.manual_seed(0)
        agent = train_route.Agent(train_route.Config(**BASE | change), Spaces((4, 42, 42), np.uint8, ["A", "B"]), CPU)
        agent.show(np.ones((1, 4, 42, 42), np.uint8), bytes(1))
        agent.rollout.obs.all.random_(255), agent.rollout.rewards.normal_(), agent.rollout.values.normal_()
        agent.rollout.log_probs.fill_(-0.69), agent.rollout.rewards[0].zero_()
        train_route.update(agent, 1.0)
        return agent.policy.state_dict()

    assert {*IN_A_RUN, *IN_AN_UPDATE, *IN_OTHER_TESTS} == hyperparameters(train_route.Config, envs.EnvConfig)
    for learned, changes in ((trained, IN_A_RUN), (updated, IN_AN_UPDATE)):
        base = learned()
        assert [name for name, value in changes.items() if same(learned(**{name: value}), base)] == []


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--env CartPole-v1", "no Atari game"),
        ("--env pitfall --cells ram", "--cells screen"),
        ("--env montezuma", "montezuma_revenge"),
        ("--total-steps 100k", "Raise --total-steps"),
        ("--life-loss-terminal", "Drop it"),
        ("--minibatches 7", "does not divide"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(argv, words, capsys):
    assert words in refusal(train_route.main, argv.split(), capsys)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_game_that_loses_points_at_every_step_is_given_up_early():
    with pytest.raises(RunError, match="neither points nor a life"):
        train("run", env="skiing", search_steps=10**8, total_steps=10**9, num_envs=8)


@needs_cuda
@pytest.mark.parametrize("settings", [{}, {"encoder": "tiles", "frame_size": 0}])
def test_a_run_moves_between_gpu_and_cpu(settings):
    for steps, device in ((2200, "cuda"), (2400, "cpu"), (2600, "cuda")):
        train("run", total_steps=steps, device=device, **settings)
    assert latest("run").step >= 2600
