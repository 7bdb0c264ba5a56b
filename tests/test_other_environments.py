"""The chain, the maze, and environments that users bring."""

import statistics
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import enjoy
import envs
import toys
import train_a3c
import train_rnd
from atarilab.environments import conversion, maze
from atarilab.errors import UsageError
from atarilab.learning import distributions
from support import assert_same_run, scores, stopping_at

QUICK = {"threads": 1, "env_processes": 1, "device": "cpu"}


@pytest.mark.parametrize("name", ["atarilab/Chain-v0", "atarilab/Maze-v0"])
def test_gymnasiums_checker_passes(name):
    check_env(env := gymnasium.make(name).unwrapped)
    assert env.reset(seed=0)[0] in env.observation_space


@pytest.mark.parametrize(("rightwards", "total"), [(1, 11), (0, 0.108)])
def test_the_chains_best_return_and_its_decoy(rightwards, total):
    env = gymnasium.make("atarilab/Chain-v0")
    assert env.reset()[0].tolist() == [1, 1] + [0] * 98
    chain = env.unwrapped
    steps = [env.step((rightwards + chain.flips[chain.state]) % 2)[1:4] for _ in range(109)]
    assert sum(reward for reward, *_ in steps) == pytest.approx(total)
    assert [step[1:] for step in steps] == [(False, False)] * 108 + [(False, True)]
    assert 30 < chain.flips.sum() < 70


def test_the_maze_has_340_cells_and_its_goal_is_125_steps_away():
    env, routes = maze.Maze(), {maze.START: []}
    for cell in (queue := [maze.START]):
        for action in range(4):
            env.player = cell
            env.step(action)
            if env.player not in routes:
                routes[env.player] = [*routes[cell], action]
                queue.append(env.player)
    assert (len(routes), len(routes[maze.GOAL])) == (340, 125)
    assert maze.actions_by_move(1, 1) == [1, 2, 0, 3]  # the mix runs 9, 124, 34
    adapted = envs.make_env("atarilab/Maze-v0")
    assert set(adapted.reset(seed=0)[0].flat) == {0, 85, 170, 255}
    *way, last = (adapted.step(action) for action in routes[maze.GOAL])
    assert (sum(step[1] for step in way), last[1:3], len(set(last[4]["game"].trail.places))) == (0, (10, True), 126)


def shaped(observations, actions=None):
    gymnasium.registry.pop("Shaped-v0", None)
    gymnasium.register("Shaped-v0", lambda: toys.Shaped(observations, actions), disable_env_checker=True)
    return "Shaped-v0"


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (image(50, 60), (1, 50, 60)),
        (image(20, 31, 3), (3, 20, 31)),
        (image(4, 48, 48), (4, 48, 48)),
        (image(400, 600, 3), (3, 84, 84)),
        (spaces.Box(-1, 1, (32, 32, 2)), (2, 32, 32)),
        (image(2, 20, 24, 3), (6, 20, 24)),
        (spaces.Box(-1e6, 1e6, (20, 20)), (400,)),
        (image(7, 7, 3), (147,)),
        (spaces.Discrete(5), (5,)),
        (spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (3,))]), b=spaces.Text(4)), (5,)),
    ],
)
def test_any_observation_trains_with_the_default_networks(space, shape):
    assert envs.make_env(name := shaped(space)).reset(seed=0)[0].shape == shape
    sizes = {"num_envs": 1, "rollout_steps": 4, "total_steps": 4, "epochs": 1, "minibatches": 1, "warmup_steps": 2}
    assert scores(
        train_rnd.train(train_rnd.Config(env=name, max_episode_steps=3, bonus_features=8, **sizes, **QUICK))
    ) == [0.75]


def test_channels_and_bounds_are_converted_exactly():
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    assert (conversion.Observer("", spaces.Box(0, 1, (20, 30, 3)), 84)(pixels / 255) == pixels.transpose(2, 0, 1)).all()
    effect = conversion.Effector("", spaces.Box(np.float32([2, 0, -np.inf]), np.float32([6, 1, np.inf])))
    assert effect([0.5, -7, -7]).tolist() == [5, 0, -7]


@pytest.mark.parametrize(
    ("observations", "actions", "words"),
    [
        (spaces.Sequence(spaces.Discrete(2)), None, "Sequence observations"),
        (spaces.Text(5), None, "Text observations"),
        (image(3), spaces.MultiBinary(2), "MultiBinary actions"),
    ],
)
def test_an_unsupported_space_is_refused_by_name(observations, actions, words):
    with pytest.raises(UsageError, match=words):
        envs.make_env(shaped(observations, actions))


def test_minigrid_needs_no_prefix():
    pytest.importorskip("minigrid")
    assert envs.make_env("MiniGrid-DoorKey-8x8-v0").reset(seed=0)[0].shape == (4 + 147,)


def test_rewards_are_clipped_in_atari_alone_unless_asked():
    choices = [(env, choice) for env in ("pong", "CartPole-v1") for choice in ("auto", "on", "off")]
    assert [envs.clips(*choice) for choice in choices] == [True, True, False, False, True, False]


def test_the_gaussian_equals_torchs():
    ours = distributions.Gaussian(torch.randn(4, 3), torch.randn(3))
    theirs, uniform = torch.distributions.Normal(ours.mean, ours.log_std.exp()), torch.rand(4, 3)
    torch.testing.assert_close(actions := ours.sample(uniform), theirs.icdf(uniform))
    torch.testing.assert_close(ours.log_prob(actions), theirs.log_prob(actions).sum(1))
    torch.testing.assert_close(ours.entropy(), theirs.entropy().sum(1))


@pytest.mark.slow
def test_ppo_learns_continuous_actions_resumes_exactly_and_can_be_watched(capsys):
    task = {
        "env": "toys:Aim-v0",
        "num_envs": 16,
        "rollout_steps": 8,
        "total_steps": 2560,
        "heads": "linear",
        "lr": 1e-2,
    }
    config = train_rnd.Config(**task, **QUICK, bonus="none", minibatches=1, clip_range=0.2, normalise_advantages=True)
    earned = scores(train_rnd.train(config, Path("unbroken")))
    assert statistics.mean(earned[:128]) < -0.2 < 0.1 < statistics.mean(earned[-128:])
    with stopping_at(2000):
        train_rnd.train(config, Path("broken"))
    assert_same_run("unbroken", train_rnd.train(config, Path("broken")))
    enjoy.main(["broken", "--allow-import", "--record", "film.mp4"])
    assert "Game 1" in capsys.readouterr().out


@pytest.mark.slow
def test_a3c_learns_continuous_actions():
    task = {
        "env": "toys:Aim-v0",
        "workers": 1,
        "envs_per_worker": 16,
        "t_max": 2,
        "total_steps": 6000,
        "eval_games": 32,
    }
    run = train_a3c.train(
        train_a3c.Config(**task, **QUICK, optimiser="adam", lr=1e-2, whiten_obs=True, warmup_steps=50)
    )
    assert statistics.mean(scores(run)[-200:]) > 0
