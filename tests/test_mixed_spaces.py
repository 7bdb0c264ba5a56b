"""Observations that mix images with vectors, and MultiDiscrete actions."""

import itertools
import statistics
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import atarilab
import enjoy
import envs
import evaluate
import models
import train_a3c
import train_dqn
import train_rnd
from atarilab.environments import conversion, layouts
from atarilab.environments.vector import probe
from atarilab.learning import distributions
from atarilab.playing import panel, players
from support import assert_same_run, latest, refusal, scores, stopping_at
from test_other_environments import QUICK, image

PPO = {"num_envs": 16, "rollout_steps": 4, "heads": "linear", "lr": 3e-3, "minibatches": 1, "encoder": "tiny"}
PPO |= {"clip_range": 0.2, "normalise_advantages": True, **QUICK}
A3C = {"workers": 1, "envs_per_worker": 16, "t_max": 1, "optimiser": "adam", "lr": 3e-3, "encoder": "tiny", **QUICK}
BRIEF = {"num_envs": 2, "rollout_steps": 4, "total_steps": 8, "epochs": 1, "minibatches": 1, "warmup_steps": 2}
BRIEF |= {"bonus_features": 8, "max_episode_steps": 3, "heads": "linear", **QUICK}


def test_every_part_of_a_stack_comes_out_as_it_went_in():
    space = spaces.Dict(a=spaces.Box(-np.inf, np.inf, (2,)), b=image(20, 24, 3), c=spaces.Discrete(3), d=image(16, 16))
    observe = conversion.Observer("", space, 84)
    frames = [space.sample() for _ in range(2)]
    obs = np.concatenate([observe(frame) for frame in frames])
    (colour, grey), vector = layouts.split(observe.layout, obs[None])
    assert ((255 * colour[0]).round() == np.concatenate([frame["b"].transpose(2, 0, 1) for frame in frames])).all()
    assert ((255 * grey[0]).round() == [frame["d"] for frame in frames]).all()
    assert vector[0].tolist() == [x for frame in frames for x in (*frame["a"], *np.eye(3)[frame["c"]])]


def test_images_with_no_vector_are_encoded_as_each_would_be_alone():
    space = spaces.Tuple([image(16, 16), image(20, 20)])
    observe = conversion.Observer("", space, 84)
    encoder = models.make_encoder("tiny", observe.space.shape, layout=observe.layout)
    parts = space.sample()
    alone = [each(torch.tensor(part)[None, None]) for each, part in zip(encoder.images, parts, strict=True)]
    torch.testing.assert_close(encoder(torch.tensor(observe(parts))[None]), torch.cat(alone, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "shape", "bonus"),
    [("FullyObsWrapper", [3, 16, 16], "rnd"), ("RGBImgPartialObsWrapper", [3, 56, 56], "icm")],
)
def test_minigrids_wrappers_train_with_convolutions_in_the_policy_and_the_bonus(wrapper, shape, bonus):
    wrap = getattr(pytest.importorskip("minigrid.wrappers"), wrapper)
    gymnasium.register(f"{wrapper}-v0", lambda: wrap(gymnasium.make("MiniGrid-Empty-16x16-v0")))
    saved = latest(train_rnd.train(train_rnd.Config(env=f"{wrapper}-v0", bonus=bonus, whiten_obs=True, **BRIEF)))
    for network in ("policy", "bonus"):
        assert saved.init_kwargs[network]["layout"] == {"image_shapes": [shape], "vector_size": 4}
        assert any(weight.dim() == 4 for weight in saved.parts[network].values() if torch.is_tensor(weight))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (train_rnd, PPO | {"bonus": "none", "total_steps": 1024}),
        (
            train_dqn,
            {"total_steps": 600, "learning_starts": 100, "replay_size": 600, "encoder": "tiny", "hidden": 32}
            | {"head": "q", "noisy": False, "lr": 3e-3, "eval_games": 1, **QUICK},
        ),
    ],
    ids=["ppo", "dqn"],
)
def test_an_agent_learns_what_neither_the_image_nor_the_vector_tells_alone(script, settings):
    agent = atarilab.load(script.train(script.Config(env="toys:Signpost-v0", **settings)), allow_import=True)
    env = agent.make_env()
    rewards = [env.step(agent.act(env.reset(seed=seed)[0], deterministic=True))[1] for seed in range(30)]
    assert rewards == [1] * 30


def test_the_multi_categorical_equals_a_table_of_all_joint_actions():
    sizes = (3, 1, 2)
    logits = 3 * torch.randn(2, 1, sum(sizes), generator=torch.Generator().manual_seed(0))
    ours = distributions.read(logits, None, sizes).first(1)
    weights = np.split(np.exp(logits[0, 0].double().numpy()), [3, 4])
    joint = list(itertools.product(*map(range, sizes)))
    table = np.array([np.prod([weights[d][choice] for d, choice in enumerate(action)]) for action in joint])
    table /= table.sum()
    log_probs = [ours.log_prob(torch.tensor([[action]])).item() for action in joint]
    assert log_probs == pytest.approx(np.log(table), abs=1e-5)
    assert ours.entropy().item() == pytest.approx(-(table * np.log(table)).sum(), abs=1e-5)
    grid = (torch.arange(200) + 0.5) / 200
    drawn = ours.sample(torch.cartesian_prod(grid, torch.zeros(1), grid)[None])[0]
    assert [(drawn == torch.tensor(action)).all(1).float().mean() for action in joint] == pytest.approx(table, abs=0.01)


def test_multi_discrete_actions_regain_their_shape_start_and_type():
    space = spaces.MultiDiscrete([[2, 3], [4, 5]], np.int8, start=[[0, -1], [10, 0]])
    action = conversion.Effector("", space)([1, 0, 3, 4])
    assert action.tolist() == [[1, -1], [13, 4]]
    assert action.dtype == np.int8


def test_random_actions_reach_every_choice():
    drawn = probe(envs.factory("toys:Both-v0", envs.EnvConfig())).random_actions(100, np.random.default_rng(0))
    assert set(map(tuple, drawn.tolist())) == set(itertools.product(range(3), range(2)))


def test_a_decision_and_the_panel_keep_the_entries_apart():
    probs = np.array([[0.2, 0.5, 0.3, 0.9, 0.1]])
    decision = players.Decision(np.array([[2, 1]]), "", probs, {}, action_sizes=(3, 2))
    assert decision.most_preferred().tolist() == [[1, 0]]
    assert decision.chosen_columns().tolist() == [[2, 4]]
    env = envs.make_env("toys:Both-v0")
    drawn = panel.Panel(env.action_names, env.layout).draw("", env.reset(seed=0)[0], decision)
    assert {drawn[100, 30, 0], drawn[100, 90, 0]} == {0, 255}  # the image's two halves


@pytest.mark.slow
def test_ppo_learns_multi_discrete_actions_and_they_are_scored_watched_and_loaded(capsys):
    run = train_rnd.train(train_rnd.Config(env="toys:Both-v0", bonus="none", total_steps=768, **PPO))
    assert statistics.mean(scores(run)[:64]) < 0.4
    options = evaluate.Options(str(run), 32, device="cpu", env_processes=1, allow_import=True)
    assert evaluate.evaluate(options)["mean"] > 0.8
    enjoy.main([str(run), "--allow-import", "--record", "film.mp4"])
    assert "Game 1" in capsys.readouterr().out
    agent = atarilab.load(run, allow_import=True)
    env = agent.make_env()
    obs, _ = env.reset(seed=0)
    assert agent.act(np.stack([obs] * 3)).shape == (3, 2)
    assert env.step(agent.act(obs, deterministic=True))[1] == 1


@pytest.mark.slow
def test_a3c_learns_multi_discrete_actions_from_both_parts():
    """Without the image or without the vector, it could earn 0.5."""
    settings = A3C | {"total_steps": 1200, "eval_games": 1, "whiten_obs": True, "warmup_steps": 50}
    assert statistics.mean(scores(train_a3c.train(train_a3c.Config(env="toys:Both-v0", **settings)))[-200:]) > 0.8


@pytest.mark.slow
def test_such_a_run_resumes_exactly():
    config = train_rnd.Config(env="toys:Both-v0", **BRIEF | {"total_steps": 24})
    with stopping_at(8):
        train_rnd.train(config, Path("broken"))
    assert_same_run(train_rnd.train(config, Path("unbroken")), train_rnd.train(config, Path("broken")))


@pytest.mark.slow
@pytest.mark.parametrize(("script", "flags"), [(train_dqn, []), (train_rnd, ["--bonus", "dora", "--encoder", "tiny"])])
def test_what_needs_a_value_for_each_action_refuses_multi_discrete_by_name(script, flags, capsys):
    assert "MultiDiscrete" in refusal(script.main, ["--config", "smoke", "--env", "toys:Both-v0", *flags], capsys)
