"""What release 0.1.0 offered and wrote keeps working.

data/release-0.1.0.zip holds its public names, its four trainers, and a small run folder that each of them wrote.
"""

import dataclasses
import importlib
import inspect
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tomli_w
import torch

import evaluate
import models
import train_rnd
from atarilab import launcher
from atarilab.analysis import curves, records
from atarilab.compat import names
from atarilab.config import presets
from atarilab.environments.vector import Spaces
from atarilab.errors import UsageError
from atarilab.runs import command_line
from atarilab.sweeps import plan
from support import CPU, ROOT, assert_same_run, episodes, latest, points, same

ARCHIVE = zipfile.ZipFile(ROOT / "tests" / "data" / "release-0.1.0.zip")
NAMES = json.loads(ARCHIVE.read("names.json"))
ADAPTED = {"train_rnd": {"policy_loss", "Agent.__init__"}, "train_route": {"policy_loss"}}  # each has its own test


def unpack(name, to):
    for entry in ARCHIVE.namelist():
        if entry.startswith(name) and not entry.endswith("/"):
            target = Path(to + entry.removeprefix(name))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(ARCHIVE.read(entry))
    return Path(to)


def is_field(cls, name):
    """Whether instances have it: as a class attribute, a declared field, or one that some method assigns."""
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in ("builtins", "typing", "torch")]
    declared = any(name in getattr(base, "__annotations__", {}) for base in own)
    return hasattr(cls, name) or declared or any(f"self.{name}" in inspect.getsource(base) for base in own)


@pytest.mark.slow
@pytest.mark.parametrize("old_module", NAMES)
def test_every_released_name_is_there_and_takes_its_arguments(old_module):
    module = importlib.import_module(old_module)
    for name, arguments in NAMES[old_module].items():
        if ":" in name:
            owner, field = name.split(":")
            assert is_field(getattr(module, owner), field), name
            continue
        found = module
        for part in name.split("."):
            found = getattr(found, part)
        if arguments and name not in ADAPTED.get(old_module, ()):
            function = inspect.unwrap(found)
            renamed = names.ARGUMENTS.get(function.__module__, {}).get(function.__qualname__, {})
            today = [word for word in inspect.signature(function).parameters if word not in ("self", "cls", "args")]
            assert today[: len(arguments)] == [renamed.get(word, word) for word in arguments], name


@pytest.mark.slow
def test_an_old_module_can_be_the_first_import_and_is_the_new_one():
    code = "from atarilab.worlds import pool, processes; from atarilab.runs.metrics import *; import atarilab as a\n"
    code += "assert pool is a.environments.vector and pool.Pool is pool.VectorEnv and Means and Logs and Scoreboard"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_bonus_written_in_the_old_words_is_heard_in_the_new():
    from atarilab.exploration.bonus import Bonus, Transitions
    from atarilab.learning.normalisers import Whitener

    class Old(Bonus):
        def __init__(self):
            super().__init__(None)
            self.whitener = Whitener((3,), 5)

        def figures(self):
            return super().figures() | {"mine": 1.0}

    class Newer(Old):
        def metrics(self):
            return super().metrics() | {"more": 2.0}

    assert Old().metrics() == {"mine": 1}
    assert Newer().figures() == {"mine": 1, "more": 2}
    assert isinstance(Old().obs_normaliser, Whitener)
    steps = Transitions(now=1, next=lambda: 2)
    assert (steps.now, steps.state, steps.next, steps.next_state) == (1, 1, 2, 2)


def test_an_encoder_can_be_changed_through_its_old_attributes(monkeypatch):
    from atarilab.learning import encoders

    encoder = encoders.build("small", (1, 84, 84), slope=0.2)
    assert isinstance(encoder, encoders.ConvEncoder)
    assert (len(encoder.convs), encoder.slope) == (2, 0.2)
    encoder.convs.insert(1, torch.nn.LayerNorm(20))
    kinds = [type(layer).__name__ for layer in encoder.layers]
    assert kinds == ["Conv2d", "LeakyReLU", "LayerNorm", "Conv2d", "LeakyReLU"]
    monkeypatch.setattr(encoders.CONVOLUTIONS, "added", {})
    monkeypatch.setitem(models.ENCODERS, "mine", None)  # so that it is taken out again
    monkeypatch.setitem(encoders.CONVOLUTIONS, "mine", ((3, 4, 4),))
    assert models.A3cPolicy((1, 8, 8), 2, "mine", False, None).encoder.num_features == 3 * 2 * 2


def test_the_old_calls_of_train_rnd_give_sums():
    from atarilab.learning.ranks import SOLO

    config = train_rnd.Config(env="CartPole-v1", num_envs=4, rollout_steps=3, bonus="none")
    agent = train_rnd.Agent(config, Spaces((4,), None, ["left", "right"]), CPU, ranks=SOLO)
    sums = train_rnd.policy_loss(agent, torch.arange(6)[None], torch.zeros(1, 6), value_targets=torch.ones(1, 6, 1))
    assert sums["loss/value_ext"].item() == pytest.approx(6)  # an observation of zeros has the value 0
    assert agent.blueprints["policy"] is agent.policy.blueprint
    assert "of which the rollout" in train_rnd.expected_memory(config, (4,), 4, CPU)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("rnd", 128), ("dqn", 128), ("route", 3300)])
def test_a_released_run_goes_on_as_its_own_script_would_take_it(name, steps, capsys):
    before = unpack(f"runs/{name}", "before")
    released = launcher.import_file(unpack(f"scripts/train_{name}.py", f"mine/train_{name}.py"))
    for script, folder in ((released, "old"), (launcher.load(f"train-{name}"), "new")):
        shutil.copytree(before, folder)
        script.main(["--resume", folder, "--total-steps", str(steps)])
    assert latest("new").step >= steps
    assert points("new")[: len(points(before))] == points(before)
    assert episodes("new")[: len(episodes(before))] == episodes(before)
    assert episodes("new") == episodes("old")
    assert same(*({key: latest(run).parts[key] for key in latest(run).init_kwargs} for run in ("old", "new")))
    assert not same(*(next(iter(latest(run).parts.values())) for run in (before, "new")))
    assert [records.Record(Path(run)).method for run in ("old", "new")] == [f"mine/train_{name}.py", name]
    assert "of its 22x22 frames" in capsys.readouterr().out  # it is not padded now, and that is said


@pytest.mark.slow
def test_a_released_a3c_run_goes_on_under_either_script():
    run = unpack("runs/a3c", "run")
    statistics = latest(run).parts["policy"]["whitener.mean"]
    launcher.load("train-a3c").main(["--resume", "run", "--total-steps", "120"])
    assert latest(run).step >= 120
    assert latest(run).parts["policy"]["obs_normaliser.mean"].equal(statistics)
    script = unpack("scripts/train_a3c.py", "my_a3c.py")
    arguments = ["--resume", unpack("runs/a3c", "theirs"), "--total-steps", "120"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", "atarilab", script.resolve(), *arguments], env=environment, check=True)
    assert latest("theirs").step >= 120


@pytest.mark.parametrize("name", ["rnd", "dqn", "a3c", "route"])
def test_a_released_checkpoint_plays_with_all_its_weights(name):
    checkpoint = latest(unpack(f"runs/{name}", "run"))
    player = models.load_player(checkpoint, CPU, show_bonus=False)
    network = getattr(player, "network", None) or player._policy
    saved = checkpoint.parts[next(iter(checkpoint.init_kwargs))]
    assert same(list(network.state_dict().values()), list(saved.values()))
    assert evaluate.evaluate(evaluate.Options("run", 1, max_episode_steps=5, env_processes=1))["lengths"] == [5]


@pytest.mark.slow
def test_the_first_command_and_init_from_keep_a_released_network_unpadded():
    old = unpack("runs/rnd", "runs/old")
    config = dataclasses.replace(train_rnd.Config(**latest(old).config), total_steps=96)
    assert config.pad_frames == "auto"
    shutil.copytree(old, "copy")
    train_rnd.train(config, Path("copy"))
    train_rnd.main(["--resume", "--total-steps", "96"])
    assert_same_run(old, "copy")
    started = train_rnd.train(dataclasses.replace(config, init_from=str(old), seed=2))
    assert latest(started).config["pad_frames"] == "off"
    padded = train_rnd.train(dataclasses.replace(config, seed=3))
    assert list(curves.group(records.find([old, padded]))) == ["rnd pad_frames=off", "rnd pad_frames=on"]


def parse(name, flags):
    script = launcher.load(f"train-{name}")
    return command_line.parse_trainer(script.Config, name, script.PRESETS, flags.split(), "")[0]


def released_run(name, config):
    """The folder `run`, with those of the config's settings that the release wrote."""
    run = unpack(f"runs/{name}", "run")
    released_keys = presets.read_toml(run / "config.toml").keys()
    (run / "config.toml").write_text(tomli_w.dumps({key: config.values()[key] for key in released_keys}))
    return run


@pytest.mark.parametrize(
    ("name", "preset", "as_released"),
    [
        ("rnd", "laptop", "laptop --predictor-share 0.25 --no-whiten-obs --no-normalise-advantages"),
        ("rnd", "ppo", "ppo --frame-size 42"),
        ("a3c", "fast", "fast --frame-size 42"),
        ("dqn", "der", "der-n10"),
    ],
)
def test_the_first_command_continues_a_run_whose_preset_has_changed(name, preset, as_released):
    script = launcher.load(f"train-{name}")
    then = parse(name, f"--config {as_released}")
    run = released_run(name, then)
    Path("mine.toml").write_text(f'extends = "{preset}"')
    for spelling in (preset, script.PRESETS / f"{preset}.toml", "mine.toml"):
        assert parse(name, f"--config {spelling} --run-dir run") == then
    Path("sweep.toml").write_text(f'trainer = "{name}"\nconfig = "{preset}"')
    assert script.Config.from_values(plan.read(Path("sweep.toml"), Path())[0].settings) == then
    assert parse(name, f"--config {preset} --run-dir new") != then
    (run / "config.toml").write_text(tomli_w.dumps(then.values()))  # as a run of today's has it
    with pytest.raises(UsageError, match="holds a run with other settings"):
        parse(name, f"--config {preset} --run-dir run")


def test_resuming_with_a_changed_preset_keeps_what_a_flag_had_set():
    flags = "--predictor-share 0.5 --no-whiten-obs --no-normalise-advantages --pad-frames off"
    then = parse("rnd", f"--config laptop {flags}")
    released_run("rnd", then)
    assert parse("rnd", "--resume run --config laptop") == then


@pytest.mark.parametrize("name", ["rnd", "dqn", "a3c", "route"])
def test_a_released_script_takes_the_presets(name):
    script = launcher.import_file(unpack(f"scripts/train_{name}.py", f"mine/train_{name}.py"))
    folder = launcher.load(f"train-{name}").PRESETS
    configs = {
        preset.stem: command_line.parse_trainer(script.Config, name, folder, ["--config", preset.stem], "")[0]
        for preset in folder.glob("*.toml")
        if preset.stem != "levels"  # it is newer, and needs tiles
    }
    assert configs["smoke"].total_steps < script.Config.total_steps
    assert configs.get("der") == configs.get("der-n10")
    assert all(configs[preset].frame_size == 44 for preset in configs.keys() & {"ppo", "fast"})


def test_a_released_script_on_the_laptop_preset_starts_from_a_route_agent():
    script = launcher.import_file(unpack("scripts/train_rnd.py", "mine/train_rnd.py"))
    shutil.copytree(ROOT / "configs", "mine/configs")
    flags = "--config laptop --num-envs 2 --rollout-steps 4 --warmup-steps 2 --total-steps 8 --env-processes 1"
    script.main([*flags.split(), "--run-dir", "run", "--init-from", str(ROOT / "pretrained/montezuma-route.pt")])
    assert latest("run").step == 8
