"""Frame skip and stacking outside Atari, and Super Mario Bros."""

import importlib.util
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import envs
import toys
import train_dqn
import train_rnd
from atarilab.analysis.records import Record
from atarilab.environments import layouts, maze
from atarilab.errors import UsageError
from support import assert_same_run, episodes, stopping_at
from test_other_environments import QUICK

PIXELS = envs.EnvConfig(preprocess_pixels=True, frame_size=20, frame_stack=3)
HAS_MARIO = importlib.util.find_spec("gym_super_mario_bros") is not None


def grey(*greens):
    return [round(0.587 * green) for green in greens]


def test_an_action_is_held_until_the_skip_or_the_episode_ends():
    env = envs.make_env("toys:Clock-v0", PIXELS, "rgb_array_list")
    first, _ = env.reset(seed=0)
    obs, reward, *_ = env.step(1)
    assert obs in env.observation_space
    assert obs.shape == (3, 20, 20)
    assert first[:, 0, 0].tolist() == grey(0, 0, 100)
    assert obs[:, 0, 0].tolist() == grey(0, 100, 140)
    assert reward == 8
    assert [screen[0, 0, 1] for screen in env.render()] == [110, 120, 130, 140]
    env.step(0)
    obs, reward, terminated, _, info = env.step(0)
    assert obs[:, 0, 0].tolist() == grey(140, 180, 200)
    assert (reward, terminated, info["game"].score, info["game"].length) == (2, True, 14, 3)
    assert (env.reset()[0] == first).all()


def test_without_the_setting_nothing_is_skipped_or_stacked():
    env = envs.make_env("toys:Clock-v0")
    env.reset(seed=0)
    obs, reward, *_ = env.step(0)
    assert (obs.shape, obs[:, 0, 0].tolist(), reward) == ((3, 30, 40), [0, 110, 0], 1)


def test_vectors_beside_an_image_are_stacked_with_it():
    env = envs.make_env("toys:Signpost-v0", PIXELS)
    (image,), vector = layouts.split(env.layout, env.reset(seed=0)[0][None])
    assert image[0].max((1, 2)).tolist() == [0, 0, 1]
    assert abs(vector[0]).tolist() == [0, 0, 1]


def test_the_mazes_maps_are_made_from_whole_stacks():
    env = envs.make_env("atarilab/Maze-v0", PIXELS)
    assert np.array_equal(env.observe_as_first(maze.observation(maze.START)), env.reset(seed=0)[0])


def test_a_users_own_id_is_not_taken_for_marios():
    gymnasium.register("SuperMarioBrosOfMine-v0", toys.Clock)
    assert envs.make_env("SuperMarioBrosOfMine-v0").action_names == ["0", "1"]


def test_an_environment_without_pixels_is_refused():
    with pytest.raises(UsageError, match="--no-preprocess-pixels"):
        envs.make_env("CartPole-v1", PIXELS)


@pytest.mark.slow
def test_the_preset_trains_and_its_run_counts_frames():
    flags = "--config pixels --env toys:Clock-v0 --num-envs 2 --rollout-steps 4 --total-steps 8 --minibatches 1"
    train_rnd.main(f"{flags} --warmup-steps 2 --threads 1 --env-processes 1 --device cpu --run-dir run".split())
    record = Record(Path("run"))
    assert [int(game["length"]) for game in episodes("run")] == [3, 3]
    assert record.frames_per_step == 4
    assert "4 frames a step" in record.protocol


@pytest.mark.slow
@pytest.mark.parametrize("env", ["toys:Clock-v0", "toys:Signpost-v0"])
def test_dqn_replays_such_stacks_with_a_bonus_and_resumes_exactly(env):
    sizes = {
        "total_steps": 40,
        "learning_starts": 24,
        "replay_size": 100,
        "hidden": 8,
        "batch_size": 4,
        "eval_games": 1,
    }
    networks = {"encoder": "tiny", "bonus": "icm", "bonus_encoder": "tiny"}
    config = train_dqn.Config(env=env, preprocess_pixels=True, frame_size=16, **sizes, **networks, **QUICK)
    with stopping_at(31):
        train_dqn.train(config, Path("broken"))
    assert_same_run(train_dqn.train(config, Path("unbroken")), train_dqn.train(config, Path("broken")))


@pytest.mark.skipif(HAS_MARIO, reason="gym-super-mario-bros is installed")
def test_mario_says_what_to_install():
    with pytest.raises(UsageError, match=r"Python 3\.13.*pip install"):
        envs.make_env("SuperMarioBros-1-1-v0")


@pytest.mark.slow
@pytest.mark.skipif(not HAS_MARIO, reason="needs the extra mario")
def test_mario_plays_on_from_a_saved_state_in_a_later_episode():
    config = envs.EnvConfig(preprocess_pixels=True)
    env, restored = (envs.make_env("SuperMarioBros-1-1-v0", config) for _ in range(2))
    run_right = env.action_names.index("right+B")
    env.reset(seed=0)
    info = {}
    while "game" not in info:  # into the first enemy
        *_, info = env.step(run_right)
    assert info["game"].score > 100
    env.reset()
    env.step(run_right)
    restored.load_state_dict(env.state_dict())
    for action in np.random.default_rng(0).integers(12, size=20):
        ours, theirs = env.step(action), restored.step(action)
        assert ours[0].shape == (4, 84, 84)
        assert (ours[0] == theirs[0]).all()
        assert ours[1:4] == theirs[1:4]
