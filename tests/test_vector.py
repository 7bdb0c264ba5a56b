import multiprocessing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import envs
from atarilab.environments.vector import EVALUATION, TRAINING, WARM_UP, VectorEnv, env_seeds
from atarilab.errors import RunError
from atarilab.playing import evaluation
from atarilab.playing.players import Decision

COUNTER = envs.factory("toys:Counter-v0", envs.EnvConfig(max_episode_steps=6))


def play(vector_env, steps, seed=0):
    seen = []
    for actions in np.random.default_rng(seed).integers(vector_env.num_actions, size=(steps, vector_env.num_envs)):
        for group in vector_env.groups:
            vector_env.send(actions[group], group)
        parts = [vector_env.receive(group) for group in vector_env.groups]
        seen.append((vector_env.obs.tobytes(), [game for part in parts for game in part.games]))
    return seen


@pytest.mark.slow
@given(st.integers(0, 2**40), st.integers(1, 5))
def test_no_two_environments_share_a_seed(seed, gap):
    seeds = [
        s for run in (seed, seed + gap) for use in (TRAINING, EVALUATION, WARM_UP) for s in env_seeds(run, 128, use)
    ]
    assert len(set(seeds)) == 2 * 3 * 128
    assert env_seeds(seed, 64) + env_seeds(seed, 64, first=64) == env_seeds(seed, 128)


@pytest.mark.slow
def test_results_and_saved_state_do_not_depend_on_the_processes():
    factory = envs.factory("breakout", envs.EnvConfig(max_episode_steps=25, noop_max=10))
    with (
        VectorEnv(factory, 3, 1) as alone,
        VectorEnv(factory, 3, 2) as two,
        VectorEnv(factory, 3, 2, overlap=True) as overlapped,
    ):
        for vector_env in (alone, two):
            vector_env.reset(env_seeds(1, 3))
        assert play(alone, 40) == play(two, 40)
        overlapped.load_state_dict(two.state_dict())
        later = play(alone, 30, seed=1)
        assert play(overlapped, 30, seed=1) == later
        assert sum(len(games) for _, games in later) == 3
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize("num_envs", [1, 5])
def test_no_step_joins_two_episodes(num_envs):
    with VectorEnv(COUNTER, num_envs, 1) as vector_env:
        before = vector_env.reset(env_seeds(0, num_envs)).copy()
        for _ in range(60):
            steps = vector_env.step(np.zeros(num_envs, int))
            ended = steps.terminated | steps.truncated
            after = np.where(ended[:, None], steps.final_obs, steps.obs)
            np.testing.assert_array_equal(after, before + np.array([1, 0]))
            np.testing.assert_array_equal(steps.obs[:, 0] == 0, ended)
            np.testing.assert_array_equal(steps.terminated, after[:, 0] == after[:, 1])
            np.testing.assert_array_equal(steps.truncated, (after[:, 0] == 6) & (after[:, 1] > 6))
            assert [(i, game.score) for i, game in steps.games] == [(i, 2.5 * after[i, 0]) for i in ended.nonzero()[0]]
            before = steps.obs.copy()


@pytest.mark.slow
def test_a_failing_or_killed_worker_is_reported_with_its_cause():
    with VectorEnv(envs.factory("toys:Broken-v0", envs.EnvConfig()), 2, 2, overlap=True) as vector_env:
        vector_env.reset(env_seeds(0, 2))
        with pytest.raises(RunError, match="the toy broke"):
            play(vector_env, 3)
    with VectorEnv(COUNTER, 2, 2) as vector_env:
        vector_env.reset(env_seeds(0, 2))
        multiprocessing.active_children()[0].kill()
        with pytest.raises(RunError, match="SIGKILL"):
            play(vector_env, 1)


class Idler:
    def act(self, obs, starts, random):
        return Decision(np.zeros(len(obs), int), "", np.zeros((len(obs), 2)), {})


def test_evaluation_plays_a_fixed_quota_in_each_environment():
    factory = envs.factory("toys:Counter-v0", envs.EnvConfig())
    expected = []
    for index, seed in enumerate(env_seeds(7, 16, EVALUATION)):
        env = factory()
        expected += [env.reset(seed=seed if game == 0 else None)[0][1] for game in range(3 if index < 8 else 2)]
    assert [game.length for game in evaluation.play(Idler(), factory, 40, seed=7, processes=1)] == expected
    assert evaluation.play(Idler(), factory, 2, seed=7, processes=1, go_on=lambda: False) is None
