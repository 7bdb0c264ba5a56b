"""A user's bonus: its own settings, its episodic memory, and the run's copy of its file."""

import copy
import dataclasses
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import enjoy
import envs
import evaluate
import models
import train_dqn
import train_rnd
from atarilab import launcher
from atarilab.analysis import curves, records
from atarilab.config import presets
from atarilab.errors import UsageError
from atarilab.exploration import catalogue
from atarilab.exploration.bonus import Bonus, checked
from atarilab.exploration.settings import prefix
from atarilab.runs import command_line, folder, sources
from atarilab.sweeps import plan, sweep
from support import CPU, ROOT, assert_same_run, latest, points, refusal, stopping_at

MINE = '''
from __future__ import annotations
import dataclasses
from typing import Literal
import torch
from atarilab.exploration.bonus import Bonus

class E3B(Bonus):
    @dataclasses.dataclass
    class Settings:
        ridge: float = 0.1
        """What every step is paid."""
        kind: Literal["a", "b"] = "a"
        loud: bool = False

        def __post_init__(self):
            if self.ridge < 0:
                raise ValueError("ridge is negative")

    def reward(self, steps):
        return torch.full([len(steps.actions)], self.settings.ridge)
'''
BONUS = ["--bonus", "mine.py:E3B"]
COMMON = {"env": "CartPole-v1", "num_envs": 2, "total_steps": 16, "threads": 1, "env_processes": 1, "device": "cpu"}
SMALL = {
    train_rnd: COMMON | {"rollout_steps": 4, "epochs": 1, "minibatches": 1, "warmup_steps": 1, "heads": "linear"},
    train_dqn: COMMON
    | {"hidden": 8, "learning_starts": 8, "batch_size": 4, "replay_size": 60, "bonus_batch": 2, "eval_steps": 0},
}
either_trainer = pytest.mark.parametrize("script", SMALL, ids=["rnd", "dqn"])


@pytest.fixture(autouse=True)
def mine(isolated, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MINE)


def edit(old, new, file="mine.py"):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def flags(script, *more):
    return [*(f"--{name}={value}" for name, value in SMALL[script].items()), *more]


def parse(*argv):
    return command_line.parse_trainer(train_rnd.Config, "rnd", train_rnd.PRESETS, argv, None)[0]


def train(script=train_rnd, run_dir="run", **settings):
    return script.train(script.Config(**SMALL[script] | {"bonus": "mine.py:E3B"} | settings), Path(run_dir))


def watched(run_dir, observations, starts):
    """The bonus that enjoy.py shows for each of the observations."""
    player = models.load_player(latest(run_dir), CPU, allow_import=True)
    random = np.random.default_rng(0)
    decisions = [
        player.act(np.float32([obs]), np.array([start]), random)
        for obs, start in zip(observations, starts, strict=True)
    ]
    return [decision.traces["raw bonus"].item() for decision in decisions]


def paid(run_dir):
    return watched(run_dir, [[0, 0, 0, 0]], [True])[0]


def test_the_prefix_is_the_class_in_snake_case():
    names = ["e3b", "a/b.py:E3B", "x.py:MyBonus", "x.py:ICMPlus", "x.py:E3BBonus", "x.py:E3b"]
    assert list(map(prefix, names)) == ["e3b_", "e3b_", "my_bonus_", "icm_plus_", "e3b_bonus_", "e3b_"]


@pytest.mark.slow
def test_settings_are_flags_and_toml_keys_and_leave_with_their_bonus(capsys):
    Path("base.toml").write_text('bonus = "mine.py:E3B"\ne3b-ridge = 2')
    Path("top.toml").write_text('extends = "base.toml"\ne3b_kind = "b"')
    config = parse("--e3b-loud", "--config", "top.toml")
    assert (config.e3b_ridge, config.e3b_kind, config.e3b_loud) == (2.0, "b", True)
    assert parse("--config", "top.toml", "--bonus", "rnd") == train_rnd.Config()
    with pytest.raises(SystemExit, match="0"):
        parse("--help", *BONUS)
    shown = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "--e3b-ridge FLOAT What every step is paid. (default: 0.1)" in shown
    assert "Passes over each rollout." in shown


def test_settings_can_be_set_from_python():
    config = train_rnd.Config(bonus="mine.py:E3B", e3b_ridge=0.5)
    assert config == train_rnd.Config.from_values({"bonus": "mine.py:E3B", "e3b_ridge": "0.5"})
    assert config == pickle.loads(pickle.dumps(config))
    assert sources.script_of(type(config), "rnd").path == str(ROOT / "train_rnd.py")
    assert dataclasses.replace(config, seed=2).e3b_ridge == 0.5
    assert dataclasses.replace(config, bonus="icm", icm_hidden=3) == train_rnd.Config(bonus="icm", icm_hidden=3)
    assert dataclasses.replace(config, bonus="rnd").extended() == train_rnd.Config()
    assert train_rnd.Config(bonus="mine.py:E3B").extended().values()["e3b_ridge"] == 0.1


@pytest.mark.parametrize(
    ("old", "new", "arguments", "words"),
    [
        ("", "", "--e3b-ridge x", "--e3b-ridge: 'x' is not a finite number"),
        ("", "", "--e3b-rige 1", "Did you mean --e3b-ridge"),
        ("", "", "--e3b-ridge -1", "E3B.Settings refuses these settings: ridge is negative"),
        ("", "", "--bonus rnd --e3b-ridge 1", "It needs --bonus e3b"),
        ("", "", "--bonus e3b --e3b-ridge 0", "--e3b-ridge must be above 0"),
        ("", "", "--config typo.toml", "typo.toml, line 1: unknown setting 'e3b_rige'"),
        ("@dataclasses.dataclass", "", "", "is not a dataclass"),
        ("ridge: float = 0.1", "ridge: float", "", "ridge has no default"),
        ("ridge: float = 0.1", "ridge = 0.1", "", "ridge has no type"),
        ("loud: bool = False", "sizes: tuple = (1, 2)", "", "sizes cannot be a flag"),
        ("def reward", "def rewards", "", "must define reward() or episodic()"),
    ],
)
def test_bad_settings_are_named(old, new, arguments, words, capsys):
    edit(old, new)
    Path("typo.toml").write_text("e3b_rige = 1")
    assert words in refusal(train_rnd.main, [*BONUS, *arguments.split()], capsys)


def test_a_setting_may_not_hide_one_of_the_trainer():
    edit("E3B", "Dora")
    edit("loud: bool = False", "lr: float = 1")
    with pytest.raises(UsageError, match="would be --dora-lr, which the trainer has"):
        train_rnd.Config.from_values({"bonus": "mine.py:Dora"})


@pytest.mark.slow
@either_trainer
def test_settings_reach_the_bonus_are_saved_and_are_checked_on_resume(script, capsys):
    script.main(flags(script, *BONUS, "--e3b-ridge", "0.5", "--run-dir", "run"))
    assert points("run")[-1]["bonus/raw"] == paid("run") == 0.5
    assert presets.read_toml(Path("run/config.toml"))["e3b_ridge"] == 0.5
    assert folder.script_of(folder.description(Path("run"))).stock
    script.main(["--config", "run/config.toml", "--run-dir", "again"])
    assert_same_run("run", "again")
    train(script, "default")
    labels = curves.group(records.find([Path("run"), Path("again"), Path("default")]))
    assert {label.split()[-1]: len(runs) for label, runs in labels.items()} == {"e3b_ridge=0.5": 2, "e3b_ridge=0.1": 1}
    capsys.readouterr()
    resume = ["--resume", "run", "--allow-import"]
    assert "--e3b-ridge was 0.5, now 0.2" in refusal(script.main, [*resume, "--e3b-ridge", "0.2"], capsys)
    edit("e3b_ridge = 0.5", "e3b_ridge = 0.2", "run/config.toml")
    assert "was trained with e3b_ridge = 0.5" in refusal(script.main, resume, capsys)
    edit("ridge", "renamed")
    assert "e3b_ridge" in refusal(script.main, resume, capsys)
    again = flags(script, *BONUS, "--run-dir", "again")
    assert "trained with e3b_ridge = 0.5, which its bonus no longer has" in refusal(script.main, again, capsys)


@pytest.mark.slow
def test_somebody_elses_run_runs_no_file_without_consent(capsys):
    train(e3b_ridge=0.5)
    Path("mine.py").write_text("open('ran', 'w').close()" + MINE.replace("from __future__ import annotations", ""))
    capsys.readouterr()
    for arguments in (["--resume", "run"], ["--resume", "run", "--help"], ["--resume", "run", "--bonus", "rnd"]):
        assert "--allow-import" in refusal(train_rnd.main, arguments, capsys)
    assert "--bonus was mine.py:E3B, now rnd" in refusal(train_rnd.main, flags(train_rnd, "--run-dir", "run"), capsys)
    shutil.copy("mine.py", "run/code/from-step-0")
    train(run_dir="next", bonus="none", init_from="run")
    evaluate.evaluate(evaluate.Options("run", 1, max_episode_steps=2, env_processes=1))
    models.load_player(latest("run"), CPU)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_field_of_a_copied_script_reaches_the_bonus():
    shutil.copy(ROOT / "train_rnd.py", "train_mine.py")
    edit("    num_envs: Pos", "    wage: float = 1.0\n    num_envs: Pos", "train_mine.py")
    edit("self.settings.ridge)", "self.settings.ridge * self.setup.config.wage)")
    script = launcher.import_file(Path("train_mine.py"))
    script.main(flags(train_rnd, *BONUS, "--e3b-ridge", "0.5", "--wage", "6", "--run-dir", "run"))
    assert points("run")[-1]["bonus/raw"] == paid("run") == 3
    assert latest("run").trained_by.name == "train_mine.py"


def test_a_bonus_can_be_copied_without_its_file():
    bonus = catalogue.build((3,), 2, False, {"bonus": "mine.py:E3B", "e3b_ridge": 2}, run_settings={"wage": 3})
    Path("mine.py").unlink()
    twin = copy.deepcopy(bonus)
    assert (twin.settings.ridge, twin.setup.config.wage) == (2, 3)


def test_a_bonus_may_use_the_names_settings_and_episodic_for_its_own_ends():
    class Plain(Bonus):
        episodic = True

    bonus = Plain(None)
    bonus.settings = {"decay": 0.5}
    assert not bonus.defines("episodic")
    assert "settings" in bonus.state_dict()["_extra_state"]


def test_a_bonus_may_not_change_its_settings():
    bonus = catalogue.build((3,), 2, False, {"bonus": "mine.py:E3B"})
    assert bonus.state_dict()["_extra_state"] == {"obs_normaliser": None}
    bonus.settings.ridge *= 2
    with pytest.raises(UsageError, match="E3B has changed its settings"):
        bonus.state_dict()


@pytest.mark.slow
def test_init_from_takes_a_bonus_whose_own_settings_are_the_same(capsys):
    small = {"bonus": "e3b", "e3b_features": 2, "e3b_hidden": 2}
    train(**small)
    for index, (changes, afresh) in enumerate(
        [({"seed": 2}, False), ({"e3b_ridge": 3}, True), ({"num_envs": 1}, True)]
    ):
        train(run_dir=str(index), init_from="run", **small | changes)
        assert ("starts afresh" in capsys.readouterr().err) == afresh


def jobs_of(text):
    Path("s.toml").write_text(f'trainer = "rnd"\n{text}')
    return plan.read(Path("s.toml"), Path("runs/s"))


def test_a_grid_varies_a_setting_for_the_bonus_that_has_it():
    jobs = jobs_of('[settings]\ne3b_kind = "b"\n[grid]\nbonus = ["rnd", "mine.py:E3B"]\ne3b-ridge = [1, 2]')
    assert jobs[0].name == "bonus=rnd"
    assert [job.settings for job in jobs] == [
        {"bonus": "rnd"},
        *({"bonus": "mine.py:E3B", "e3b_kind": "b", "e3b_ridge": ridge} for ridge in (1, 2)),
    ]
    Path("base.toml").write_text('bonus = "e3b"\ne3b_ridge = 2')
    jobs = jobs_of('config = "base.toml"\n[grid]\nbonus = ["none", "e3b"]')
    assert [job.settings for job in jobs] == [{"bonus": "none"}, {"bonus": "e3b", "e3b_ridge": 2}]
    for grid in ('bonus = ["rnd", "mine.py:E3B"]\ne3b_rige = [1]', 'bonus = ["rnd"]\ne3b_ridge = [1]'):
        with pytest.raises(UsageError, match="unknown setting 'e3b_ri"):
            jobs_of(f"[grid]\n{grid}")


@pytest.mark.slow
def test_a_changed_file_is_said_and_the_runs_copy_plays_from_any_folder(capsys, monkeypatch):
    Path("wages.py").write_text("WAGE = 2")
    edit("import torch", "import torch\nimport wages")
    edit("self.settings.ridge)", "1.0 * wages.WAGE)")
    job = jobs_of('[settings]\nbonus = "mine.py:E3B"')[0]
    run = train(run_dir=job.file(""), env="atarilab/Chain-v0")
    job.file(".done").write_text(job.receipt)
    sweep.main(["s.toml"])
    assert "changed" not in capsys.readouterr().err

    edit("1.0 *", "3.0 *")
    edit("2", "50", "wages.py")
    sweep.main(["s.toml"])
    shown = capsys.readouterr()
    assert "Finished: 1." in shown.out
    assert all(f"{name} has changed since it trained 1 of the runs" in shown.err for name in ("mine.py", "wages.py"))
    train(run_dir=run, env="atarilab/Chain-v0")
    assert "mine.py and wages.py changed since this run finished" in capsys.readouterr().err
    shutil.copytree(run, "elsewhere/run")
    train(run_dir=run, env="atarilab/Chain-v0", total_steps=24)
    assert "mine.py and wages.py changed since this run stopped" in capsys.readouterr().err

    del sys.modules["wages"]
    monkeypatch.chdir("elsewhere")
    obs, _ = envs.make_env("atarilab/Chain-v0").reset()
    assert watched("run", [obs], [True]) == [2]
    del sys.modules["wages"]
    for name in ("mine.py", "wages.py"):
        Path("..", name).unlink()
    enjoy.main(["run", "--allow-import", "--record", "film.mp4", "--max-seconds", "0.1"])
    assert Path("film.mp4").exists()
    del sys.modules["wages"]
    shutil.rmtree("run/code")
    assert "Put it beside the checkpoint" in refusal(enjoy.main, ["run", "--allow-import"], capsys)


class Clock(Bonus):
    """In toys:Counter-v0, whose observations count an episode's steps, it does the same by its memory alone."""

    def __init__(self, setup):
        super().__init__(setup)
        self.clock = torch.zeros(setup.num_envs)
        self.first_steps = 0

    def episodic(self, steps):
        self.first_steps += int(steps.starts.sum())
        self.clock[steps.starts] = 0.25
        self.clock += 1
        return self.clock

    def reward(self, steps):
        if self.training:
            assert torch.equal(steps.episodic, steps.next_state.obs[:, 0] + 0.25)
            assert torch.equal(steps.starts, steps.state.obs[:, 0] == 0)
        return 2 * steps.episodic


@pytest.mark.slow
@either_trainer
def test_an_episodic_float_stays_with_its_step_across_a_resume(script, monkeypatch):
    monkeypatch.setitem(catalogue.BUILT_IN, "clock", Clock)
    settings = {"bonus": "clock", "env": "toys:Counter-v0", "max_episode_steps": 6, "total_steps": 80}
    train(script, "unbroken", **settings)
    with stopping_at(22):
        train(script, "broken", **settings)
    assert latest("broken").step < 80
    train(script, "broken", **settings)
    assert_same_run("unbroken", "broken")
    assert latest("broken").parts["bonus"]["_extra_state"]["first_steps"] >= 80 / 6
    assert points("broken")[-1]["bonus/raw"] >= 2.5
    assert watched("broken", [[0, 0]] * 5, [True, False, False, True, False]) == [0, 2.5, 4.5, 0, 2.5]


@pytest.mark.slow
@either_trainer
def test_a_bonus_sees_the_stacks_that_the_game_gave(script, monkeypatch):
    seen = []
    keyed = []

    class Witness(Bonus):
        def key(self, states):
            keyed.append(states.obs[0].numpy().copy())
            return super().key(states)

        def episodic(self, steps):
            assert steps.state.obs.shape[1:] == self.setup.obs_shape == (4, 22, 22)
            seen.append((steps.state.obs[0].numpy().copy(), int(steps.actions), steps.next_state.obs[0].numpy().copy()))
            return [0.5]

    monkeypatch.setitem(catalogue.BUILT_IN, "witness", Witness)
    protocol = {"frame_size": 22, "max_episode_steps": 6, "sticky_prob": 0, "noop_max": 0}
    train(script, bonus="witness", env="freeway", num_envs=1, encoder="tiny", **protocol)
    env = envs.make_env("freeway", envs.EnvConfig(**protocol))
    expected = [env.reset(seed=0)[0].copy()]
    for obs, action, next_obs in seen:
        assert np.array_equal(obs, expected[-1])
        led_to, _, _, truncated, _ = env.step(action)
        assert np.array_equal(next_obs, led_to)
        expected.append(led_to.copy())
        if truncated:
            expected.append(env.reset()[0].copy())
    assert len(seen) == 16
    assert np.array_equal(keyed, expected)


@pytest.mark.slow
@either_trainer
def test_a_float_from_key_is_refused(script, capsys):
    edit("    def reward", "    def key(self, states): return [0.5] * len(states.envs)\n    def reward")
    message = refusal(script.main, flags(script, *BONUS), capsys)
    assert "key() gave the float 0.5" in message
    assert "episodic()" in message


def test_a_whole_float_is_a_key_as_nothing_is_lost():
    assert checked(torch.tensor([3.0, -1.0]), 2, dtype=torch.long).tolist() == [3, -1]
    for value in (torch.nan, torch.inf, 1e30):
        with pytest.raises(UsageError, match="a key is an integer"):
            checked([value], 1, dtype=torch.long)


@pytest.mark.slow
def test_the_episodic_example_is_in_the_docs_and_pays_what_it_says():
    example = ROOT / "examples" / "episodic_bonus.py"
    assert example.read_text() in (ROOT / "docs" / "own-bonus.md").read_text()
    train(bonus=f"{example}:Distance", distance_rate=0.5)
    observations = [[x, 0, 0, 0] for x in (0, 4, 4, 9, 8)]
    assert watched("run", observations, [True, False, False, True, False]) == [0, 4, 2, 0, 1]
