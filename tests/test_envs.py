import cv2
import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import envs
from atarilab.environments import games, scores, shrinking
from atarilab.errors import UsageError

PLAIN = envs.EnvConfig(sticky_prob=0)


def trajectory(env, steps=60, seed=3):
    seen = [env.reset(seed=seed)[0].tobytes()]
    for action in np.random.default_rng(0).integers(env.action_space.n, size=steps):
        obs, reward, terminated, truncated, _ = env.step(action)
        seen.append((obs.tobytes(), reward, terminated, truncated))
        if terminated or truncated:
            env.reset()
    return seen


@pytest.mark.slow
def test_every_spelling_is_one_game_under_one_protocol():
    spellings = ["MontezumaRevengeNoFrameskip-v4", "ALE/MontezumaRevenge-v5", "montezuma_revenge"]
    assert {games.atari_game(name) for name in [*spellings, "MontezumaRevenge-v0", "MONTEZUMA-REVENGE"]} == {
        spellings[2]
    }
    played = []
    for name in spellings:
        env = envs.make_env(name)
        played.append(trajectory(env, 40))
        assert env.ale.getEpisodeFrameNumber() == 40 * 4
    assert played[0] == played[1] == played[2]


@given(st.integers(0, 2**31), st.sampled_from([210, 250]), st.sampled_from([1, 42, 50, 63, 64, 80, 84, 105, 140, 210]))
def test_resizing_only_what_changed_gives_the_same_pixels(seed, height, size):
    random, shrink = np.random.default_rng(seed), shrinking.Shrinker((height, 160), size)
    screen = np.zeros((height, 160), np.uint8)
    for rows in (0, height, 3, 0, 1, 20):
        screen[random.integers(height, size=rows)] = random.integers(256, size=(rows, 160))
        assert (shrink(screen) == cv2.resize(screen, (size, size), interpolation=cv2.INTER_AREA)).all()


class Spy:
    """Notes the action of each emulated frame."""

    def __init__(self, ale):
        self._ale, self.actions = ale, []

    def act(self, action):
        self.actions.append(action)
        return self._ale.act(action)

    def __getattr__(self, name):
        return getattr(self._ale, name)


@pytest.mark.slow
def test_stickiness_is_drawn_on_every_frame():
    env = envs.make_env("freeway")
    assert env.ale.getFloat("repeat_action_probability") == 0
    env.reset(seed=0)
    env.ale = Spy(env.ale)
    minimal = [action.value for action in env.ale.getMinimalActionSet()]
    late = []
    for step in range(1000):
        env.step(step % 3)
        late.append(sum(action != minimal[step % 3] for action in env.ale.actions[-4:]))
    assert np.mean(np.array(late) >= 1) == pytest.approx(0.25, abs=0.04)
    assert np.mean(np.array(late) >= 2) == pytest.approx(0.25**2, abs=0.025)
    assert np.mean(np.array(late) == 4) < 0.015  # drawn per step, this would be 0.25


def test_a_lost_life_ends_the_episode_and_not_the_game():
    env = envs.make_env("breakout", envs.EnvConfig(life_loss_terminal=True))
    env.reset(seed=0)
    lives, points, length, info = [], 0, 0, {}
    random = np.random.default_rng(1)
    while "game" not in info:
        last, reward, terminated, _, info = env.step(random.integers(4))
        points, length = points + reward, length + 1
        if terminated:
            lives.append(info["lives"])
            obs, _ = env.reset()
            assert not obs[:-1].any()
            assert "game" in info or (obs[-1] == last[-1]).all()
    assert lives == [4, 3, 2, 1, 0]
    assert info["game"] == games.Game(points, length, False)


@pytest.mark.slow
def test_frames_equal_gymnasiums_pixel_for_pixel():
    raw = gymnasium.make("ALE/Seaquest-v5", frameskip=1, repeat_action_probability=0.0)
    theirs, ours = gymnasium.wrappers.AtariPreprocessing(raw, noop_max=0), envs.make_env("seaquest", PLAIN)
    frames = [theirs.reset(seed=0)[0]]
    np.testing.assert_array_equal(ours.reset(seed=0)[0], [0 * frames[0]] * 3 + frames)
    for action in np.random.default_rng(0).integers(18, size=200):
        frame, reward, *_ = theirs.step(action)
        obs, our_reward, *_ = ours.step(action)
        frames.append(frame)
        np.testing.assert_array_equal(obs[-len(frames[-4:]) :], frames[-4:])
        assert our_reward == reward


def test_rewards_are_raw_and_a_timed_out_game_is_reported():
    env = envs.make_env("space_invaders", envs.EnvConfig(max_episode_steps=150))
    env.reset(seed=0)
    steps = [env.step(1) for _ in range(150)]
    rewards = [step[1] for step in steps]
    assert max(rewards) > 1
    assert [step[2:4] for step in steps] == [(False, False)] * 149 + [(False, True)]
    assert steps[-1][4]["game"] == games.Game(sum(rewards), 150, True)


def test_no_op_starts_cover_their_range():
    env = envs.make_env("montezuma_revenge", envs.EnvConfig(noop_max=3))
    env.reset(seed=0)
    starts = set()
    for _ in range(15):
        env.reset()
        starts.add(env.ale.getEpisodeFrameNumber())
    assert starts == {1, 2, 3}


def test_frame_settings():
    env = envs.make_env("pong", envs.EnvConfig(frame_size=50, frame_stack=2, frame_skip=1))
    env.reset(seed=0)
    obs = env.step(0)[0]
    assert (obs.shape, obs.dtype, env.ale.getEpisodeFrameNumber()) == ((2, 50, 50), np.uint8, 1)
    assert obs in env.observation_space


def test_rooms_follow_the_player():
    env = envs.make_env("pitfall", envs.EnvConfig(sticky_prob=0, max_episode_steps=40))
    first = env.reset(seed=0)[1]["room"]
    infos = [env.step(env.action_names.index("LEFT"))[4] for _ in range(40)]
    assert infos[-1]["room"] != first
    assert set(infos[-1]["game"].rooms) == {first, infos[-1]["room"]}
    assert envs.make_env("montezuma_revenge").reset(seed=0)[1]["room"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["montezuma_revenge", "qbert", "toys:Dots-v0"])
def test_a_restored_environment_never_diverges(name, tmp_path):
    config = envs.EnvConfig(sticky_prob=0.6, noop_max=5, life_loss_terminal=True, max_episode_steps=70)
    original, copy = envs.make_env(name, config), envs.make_env(name, config)
    original.reset(seed=1)
    for actions in np.random.default_rng(0).integers(original.action_space.n, size=(20, 6)):
        torch.save(original.state_dict(), tmp_path / "state")
        copy.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
        for action in actions:
            expected, found = original.step(action), copy.step(action)
            np.testing.assert_equal(found, expected)
            if any(expected[2:4]):
                np.testing.assert_equal(copy.reset(), original.reset())


def test_a_seed_fixes_the_game_whatever_was_played_before():
    env = envs.make_env("ms_pacman")
    first, other = trajectory(env, 120), trajectory(env, 120, seed=4)
    assert trajectory(env, 120) == first != other


def test_unsupported_environments_are_refused_by_name():
    with pytest.raises(UsageError, match="Did you mean breakout"):
        envs.make_env("brekout")
    with pytest.raises(UsageError, match="not a path"):
        envs.make_env("./game:Id")


def rewards_after(env, ram, steps=150, seed=0):
    """The rewards that are not 0, and the last step's info, once the score counter has been set to `ram`."""
    actions = np.random.default_rng(seed).integers(env.action_space.n, size=30 + steps)
    env.reset(seed=0)
    for action in actions[:30]:
        env.step(action)
    for address, value in ram.items():
        env.ale.setRAM(address, value)
    results = [env.step(action) for action in actions[30:]]
    return [reward for _, reward, *_ in results if reward], results[-1][4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "ram", "full"),
    [
        ("asterix", {0x5E: 0x99, 0x5F: 0x99, 0x60: 0x50}, 1_000_000),
        ("phoenix", {0x49: 0x99, 0x48: 0x99, 0x47: 0x90}, 1_000_000),
        ("carnival", {0x2D: 0x99, 0x2E: 0x99}, 100_000),
        ("wizard_of_wor", {0x08: 0x99, 0x06: 0x99}, 200_000),
        ("frogger", {0x4C: 0x99, 0x4E: 0x99}, 10_000),
        ("atlantis", {0x21: 0x99, 0x23: 0x99, 0x22: 0x99}, 100_000_000),
    ],
)
def test_the_score_counts_on_where_the_games_counter_rolls_over(game, ram, full):
    rewards, info = rewards_after(envs.make_env(game, envs.EnvConfig(sticky_prob=0, max_episode_steps=180)), ram)
    assert min(rewards) > 0
    assert full <= info["game"].score < full * 1.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "ram", "short_by"),
    [("hero", {0x37: 0x99, 0x38: 0x99, 0x39: 0x50}, 50), ("kung_fu_master", {0x18: 0x99, 0x19: 0x99, 0x1A: 0}, 100)],
)
def test_a_counter_that_fills_with_other_signs_stops_at_a_million(game, ram, short_by):
    (_setting_it, *rewards), _ = rewards_after(envs.make_env(game, PLAIN), ram, steps=400, seed=12)
    assert rewards == [short_by]


def test_the_score_counts_on_in_a_users_own_registration_that_is_not_played_as_atari():
    if "AsterixRam-v0" not in gymnasium.registry:
        gymnasium.register("AsterixRam-v0", "ale_py.env:AtariEnv", kwargs={"game": "asterix", "obs_type": "ram"})
    env = envs.make_env("AsterixRam-v0", envs.EnvConfig(max_episode_steps=180))
    env.ale = env._env.unwrapped.ale
    rewards, info = rewards_after(env, {0x5E: 0x99, 0x5F: 0x99, 0x60: 0x50})
    assert min(rewards) > 0
    assert info["game"].score >= 1_000_000


def test_a_rollover_pays_the_same_in_a_restored_game():
    original, copy = envs.make_env("asterix"), envs.make_env("asterix")
    rewards_after(original, {0x5E: 0x99, 0x5F: 0x99, 0x60: 0x50}, steps=1)
    copy.load_state_dict(original.state_dict())
    expected, found = ([env.step(0)[1] for _ in range(150)] for env in (original, copy))
    assert found == expected
    assert set(found) == {0, 50}


@pytest.mark.parametrize("game", ["skiing", "journey_escape"])
def test_real_penalties_stay(game):
    rewards, _ = rewards_after(envs.make_env(game), {}, steps=100)
    assert max(rewards) < 0


def test_every_game_that_rolls_over_is_a_game():
    assert [name for name in scores.WRAPS_AT if games.atari_game(name) != name] == []


@pytest.mark.parametrize("protocol", [envs.EnvConfig, envs.ClassicEnvConfig])
@pytest.mark.parametrize(
    ("name", "limit"), [("noop_max", 10_000), ("frame_skip", 1000), ("frame_stack", 256), ("frame_size", 210)]
)
def test_a_setting_that_would_hang_is_refused_with_its_limit(protocol, name, limit):
    assert getattr(protocol(**{name: limit}), name) == limit
    with pytest.raises(UsageError, match=f"at most {limit:,}"):
        protocol(**{name: limit + 1})


@pytest.mark.parametrize("name", ["ALE/MsPacman-ram-v5", "MsPacman-ramNoFrameskip-v4", "ms_pacman_ram"])
def test_a_ram_id_is_refused_as_one(name):
    with pytest.raises(UsageError, match=r"RAM observations.*--env ms_pacman"):
        envs.make_env(name)


@pytest.mark.slow
def test_a_mode_and_a_difficulty_are_those_of_ale_py_and_outlast_a_reset_and_a_restore():
    raw = gymnasium.make("ALE/Freeway-v5", frameskip=4, repeat_action_probability=0.0, mode=3, difficulty=1)
    raw.reset(seed=0)
    config = envs.EnvConfig(sticky_prob=0, mode=3, difficulty=1)
    ours, copy = envs.make_env("freeway", config), envs.make_env("freeway", config)
    assert trajectory(ours) != trajectory(envs.make_env("freeway", PLAIN))
    ours.reset(seed=0)
    copy.load_state_dict(ours.state_dict())
    for env in (raw, ours, copy):
        for _ in range(100):
            env.step(1)
    assert raw.unwrapped.ale.getRAM().tolist() == ours.ale.getRAM().tolist() == copy.ale.getRAM().tolist()
    copy.reset()
    assert (copy.ale.cloneState().getCurrentMode(), copy.ale.cloneState().getDifficulty()) == (3, 1)
    assert "mode 3, difficulty 1" in envs.describe("freeway", config)


@pytest.mark.parametrize(
    ("name", "variation", "words"),
    [
        ("breakout", {"mode": 1}, "no --mode 1. It has 0, 4, 8"),
        ("freeway", {"difficulty": 2**40}, "It has 0, 1."),
        ("CartPole-v1", {"mode": 1}, "for Atari games"),
    ],
)
def test_an_invalid_variation_is_refused_with_the_valid_ones(name, variation, words):
    with pytest.raises(UsageError, match=words):
        envs.make_env(name, envs.EnvConfig(**variation))
