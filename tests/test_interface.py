"""Environments as people write them: what is accepted, and what is refused by name."""

import fractions
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import envs
import train_a3c
import train_rnd
from atarilab.analysis import curves, records
from atarilab.environments import conversion
from atarilab.environments.vector import VectorEnv
from atarilab.errors import UsageError
from atarilab.runs import command_line
from support import refusal, scores

OBS = np.zeros(2, np.float32)
OLD_STEP = """
import gymnasium

class Old(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, {}

gymnasium.register("OldStep-v0", Old, max_episode_steps=5)
"""

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")


def written(base=gymnasium.Env, **members):
    """Registers a small environment with `members` in place of its own, and returns its id."""
    usual = {
        "observation_space": spaces.Box(-1, 1, (2,)),
        "action_space": spaces.Box(-1, 1, (1,)),
        "reset": lambda self, *, seed=None, options=None: (OBS, {}),
        "step": lambda self, action: (OBS, 0.0, False, False, {}),
    }
    kept = {name: member for name, member in (usual | members).items() if member is not None}
    gymnasium.registry.pop("Written-v0", None)
    gymnasium.register("Written-v0", type("Written", (base,), kept), max_episode_steps=3)
    return "Written-v0"


def returning(*values):
    return lambda self, *args, **options: values


def first_step(env_id):
    env = envs.make_env(env_id)
    env.reset(seed=0)
    return env.step([0.5])


@pytest.mark.parametrize(
    "reward", [2, np.int8(2), np.array(2.0), np.array([2.0]), [[2]], (2,), torch.tensor([2.0]), fractions.Fraction(2)]
)
def test_any_single_number_is_a_reward(reward):
    step = returning(OBS, reward, np.array([False]), None, {"state_id": (1, 2)})
    assert repr(first_step(written(step=step))[1:4]) == "(2.0, False, False)"


@pytest.mark.slow
def test_a_reward_computed_from_the_action_trains():
    name = written(step=lambda self, action: (OBS, -(action**2), False, False, {}))
    sizes = {"num_envs": 1, "rollout_steps": 4, "total_steps": 4, "epochs": 1, "minibatches": 1, "bonus": "none"}
    (score,) = scores(train_rnd.train(train_rnd.Config(env=name, threads=1, env_processes=1, device="cpu", **sizes)))
    assert -3 <= score < 0


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"step": returning(OBS, np.zeros(2), False, False, {})}, r"shape \(2,\) as its reward"),
        ({"step": returning(OBS, torch.zeros(2), False, False, {})}, r"shape \(2,\) as its reward"),
        ({"step": returning(OBS, None, False, False, {})}, "None as its reward"),
        ({"step": returning(OBS, "1", False, False, {})}, "'1' as its reward"),
        ({"step": returning(OBS, {"a": 1}, False, False, {})}, "as its reward"),
        ({"step": returning(OBS, 0, OBS > 0, False, {})}, "as its terminated"),
        ({"step": returning(OBS, 0, False, False, None)}, "None as its info"),
        ({"step": returning(OBS, 0, False, {})}, r"(?s)step returned 4 values.*terminated, truncated, info\)"),
        ({"step": lambda self, action: None}, "step returned None"),
        ({"step": returning(np.zeros(3), 0, False, False, {})}, r"shape \(3,\) as an observation"),
        ({"reset": lambda self: OBS}, r"(?s)does not take seed.*reset\(self, \*, seed=None, options=None\)"),
        ({"reset": lambda self, seed=None: (OBS, {})}, "does not take seed and options"),
        ({"reset": lambda self, **options: OBS}, r"reset returned an array of shape \(2,\)"),
        ({"base": object}, "must inherit from gymnasium.Env"),
        ({"action_space": None}, "set observation_space and action_space"),
    ],
)
def test_a_departure_from_gymnasium_is_refused_by_name(members, words):
    with pytest.raises(UsageError, match=words):
        first_step(written(**members))


@pytest.mark.slow
def test_a_worker_passes_a_refusal_on_without_a_traceback(capsys, monkeypatch):
    Path("old_step.py").write_text(OLD_STEP)
    monkeypatch.syspath_prepend(Path.cwd())
    with VectorEnv(envs.factory("old_step:OldStep-v0", envs.EnvConfig()), 2, 1, overlap=True) as vector_env:
        vector_env.reset([0, 1])
        with pytest.raises(UsageError, match="step returned 4 values"):
            vector_env.step(np.zeros(2, int))
    flags = ["--env", "old_step:OldStep-v0", "--workers", "1", "--device", "cpu"]
    assert "step returned 4 values" in refusal(train_a3c.main, flags, capsys)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_bounds_that_stand_for_none_leave_actions_unchanged(dtype):
    outputs = [0, 0.001, -0.5]
    largest = np.finfo(dtype).max
    for bound in (np.inf, largest, min(float(largest), 2.0**31)):
        effector = conversion.Effector("", spaces.Box(-dtype(bound), dtype(bound), (3,), dtype))
        np.testing.assert_array_equal(effector(outputs), np.array(outputs, dtype), strict=True)
    one_sided = conversion.Effector("", spaces.Box(dtype(0), largest, (3,), dtype))
    np.testing.assert_array_equal(one_sided(outputs), np.array([0, 0.001, 0], dtype))


@pytest.mark.parametrize(("low", "high", "dtype"), [(-128, 127, np.int8), (0, 1, np.bool_)])
def test_an_image_of_any_type_spans_the_bytes(low, high, dtype):
    image = np.full((16, 16), low, dtype)
    image[0, 0] = high
    assert set(conversion.Observer("", spaces.Box(low, high, (16, 16), dtype), 84)(image).flat) == {0, 255}


REGISTRATIONS = """
import gymnasium

for name, options in {"Rush": {"mode": 3}, "Ram": {"obs_type": "ram"}, "Full": {"full_action_space": True}}.items():
    gymnasium.register(f"{name}-v0", "ale_py.env:AtariEnv", kwargs={"game": "freeway", **options})
"""


@pytest.fixture
def parse(monkeypatch):
    Path("my_atari.py").write_text(REGISTRATIONS)
    monkeypatch.syspath_prepend(Path.cwd())
    return lambda *argv: command_line.parse_trainer(train_rnd.Config, "rnd", train_rnd.PRESETS, argv, "")[0]


@pytest.mark.slow
def test_a_users_registration_of_an_atari_game_is_that_game(parse, capsys):
    assert parse("--env", "my_atari:Rush-v0") == parse("--env", "freeway", "--mode", "3")
    assert "played as --env freeway --mode 3" in capsys.readouterr().err
    assert parse("--env", "my_atari:Rush-v0", "--mode", "5").mode == 5
    for name in ("my_atari:Ram-v0", "my_atari:Full-v0", "my_atari:Other-v0", "no_such_module:Rush-v0"):
        assert parse("--env", name).env == name
    assert envs.make_env("my_atari:Ram-v0").reset(seed=0)[0].shape == (128,)


@pytest.mark.slow
def test_variations_are_kept_apart_and_a_run_on_a_registrations_own_rules_keeps_them(parse):
    sizes = {"num_envs": 1, "rollout_steps": 4, "total_steps": 4, "epochs": 1, "minibatches": 1, "bonus": "none"}
    sizes |= {"threads": 1, "env_processes": 1, "device": "cpu", "encoder": "tiny", "heads": "linear"}
    cases = {
        "default": {"env": "freeway"},
        "mode": {"env": "freeway", "mode": 3},
        "own": {"env": "my_atari:Rush-v0"},
    }
    for name, settings in cases.items():
        train_rnd.train(train_rnd.Config(**sizes, **settings), Path(name))
    assert parse("--resume", "own", "--allow-import").env == "my_atari:Rush-v0"
    default, mode = records.Record(Path("default")), records.Record(Path("mode"))
    assert mode.protocol == f"mode 3, {default.protocol}"
    assert [len(runs) for runs in curves.group([default, mode]).values()] == [1, 1]
    older = records.Record(Path("default"))
    del older.config["mode"], older.config["difficulty"]
    assert len(curves.group([default, older])) == 1
