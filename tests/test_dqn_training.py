"""Whole runs of train_dqn.py."""

import re
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch

import enjoy
import envs
import models
import train_dqn
from atarilab.config import presets
from atarilab.environments.vector import VectorEnv
from atarilab.errors import RunError, UsageError
from atarilab.exploration.settings import ReplayBonusConfig
from atarilab.learning import memory
from atarilab.learning.replay import Replay
from atarilab.runs import checkpoints, config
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

QUICK = {"threads": 1, "env_processes": 1, "device": "cpu", "hidden": 16, "eval_steps": 0, "replay_size": 10_000}
QUICK |= {"clip_rewards": "on"}
TOY = QUICK | {"env": "toys:Dots-v0", "encoder": "der", "num_envs": 2, "total_steps": 40, "learning_starts": 16}
TOY |= {"batch_size": 4, "target_steps": 12, "lr": 1e-2, "quantiles": 4, "log_steps": 10}


def train(folder, **settings):
    return train_dqn.train(train_dqn.Config(**QUICK | settings), Path(folder))


def learner_for(device=CPU, **settings):
    chosen = train_dqn.Config(**TOY | settings)
    vector_env = VectorEnv(envs.factory(chosen.env, chosen), chosen.num_envs, 1)
    agent = train_dqn.Agent(chosen, vector_env.obs_shape, vector_env.num_actions, device)
    return train_dqn.Learner(agent, vector_env, train_dqn.make_replay(chosen, vector_env.obs_shape, device)[0])


def play(learner, steps):
    for step in range(0, steps, learner.vector_env.num_envs):
        actions = learner.act(step)
        learner.learn(step)
        learner.store(actions)


def assert_learns_the_gamble(**settings):
    """Returns the trained agent's decision in the first two states."""
    task = {"env": "toys:Gamble-v0", "gamma": 0.8, "n_step": 1, "noisy": False, "epsilon_end": 1, "prioritised": False}
    sizes = {"num_envs": 16, "learning_starts": 1600, "steps_per_update": 16, "total_steps": 6400, "target_steps": 640}
    shape = {"batch_size": 64, "lr": 2e-3, "v_min": -1, "v_max": 1, "atoms": 21, "quantiles": 8}
    player = models.load_player(latest(train("run", **task | sizes | shape | settings)), CPU)
    decision = player.act(np.eye(3, dtype=np.float32)[:2], np.ones(2, bool), np.random.default_rng(0))
    np.testing.assert_allclose(decision.preferences, [[0.4, 0.2], [0.5, -0.5]], atol=0.08)
    return decision


@pytest.mark.slow
@pytest.mark.parametrize("head", ["q", "c51", "qr", "iqn"])
def test_each_head_learns_the_true_values(head):
    decision = assert_learns_the_gamble(head=head)
    if head != "q":
        returns, weights = decision.outcomes[0][1], decision.outcomes[1][1]
        assert np.average((returns - 0.5) ** 2, weights=weights) > 0.05  # it knows that the coin is a gamble


@pytest.mark.slow
def test_full_rainbow_learns_from_pixels():
    task = {"total_steps": 1000, "num_envs": 4, "learning_starts": 200, "batch_size": 16, "target_steps": 100}
    run = train(
        "run",
        **TOY
        | task
        | {
            "encoder": "nature",
            "lr": 1e-3,
            "gamma": 0.3,
            "hidden": 32,
            "atoms": 11,
            "v_min": 0,
            "v_max": 2,
            "sigma0": 0.1,
            "eval_steps": 1000,
            "eval_games": 16,
            "log_steps": 500,
        },
    )
    games = episodes(run, "evaluations.csv")
    assert sum(float(game["score"]) for game in games) / sum(int(game["length"]) for game in games) > 0.85 * 3


ATARI = {"encoder": "der", "frame_size": 42, "num_envs": 2, "max_episode_steps": 35, "total_steps": 150}
ATARI |= {"replay_size": 80, "learning_starts": 20, "batch_size": 4, "target_steps": 40, "log_steps": 50}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "stop"),
    [
        (ATARI | {"sticky_prob": 0.25}, 106),
        (TOY | {"head": "iqn", "noisy": False, "optimiser": "rmsprop", "epsilon_steps": 10, "eval_steps": 20}, 26),
        (TOY | {"eval_steps": 20}, 40),  # with the last evaluation still owed
    ],
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(settings, stop):
    train("unbroken", **settings)
    with stopping_at(stop):
        assert latest(train("broken", **settings)).step == stop
    train_dqn.main(["--resume", "broken", "--allow-import"])
    assert_same_run("unbroken", "broken")


@pytest.mark.slow
def test_a_run_starts_from_the_shipped_agent():
    shipped = Path(train_dqn.__file__).parent / "pretrained" / "freeway-rainbow.pt"
    short = "--config der-n20 --env freeway --total-steps 2 --eval-steps 0 --replay-size 99 --threads 1 --run-dir run"
    train_dqn.main([*short.split(), "--init-from", str(shipped)])
    assert same(*(list(latest(source).parts["online"].values()) for source in ("run", shipped)))


@pytest.mark.parametrize("shared", [False, True])
def test_weights_are_refused_if_only_one_network_shares_its_hidden_layer(shared):
    train("first", **TOY, shared_hidden=shared)
    with pytest.raises(UsageError, match="shared_hidden is"):
        train("second", **TOY, shared_hidden=not shared, init_from="first")


@pytest.mark.slow
def test_probing_for_dead_units_changes_nothing_about_training():
    settings = TOY | {"head": "iqn", "encoder": "impala", "batch_size": 2, "total_steps": 24}
    once, often = (latest(train(str(steps), **settings | {"log_steps": steps})).parts for steps in (24, 4))
    assert all(same(once[name], often[name]) for name in ("online", "optimiser", "replay", "random"))
    assert [point["step"] for point in points("4") if "q/dead_units" in point] == [20, 24]


@pytest.mark.slow
def test_evaluating_changes_nothing_about_training_and_picks_the_best_checkpoint():
    settings = TOY | {"head": "iqn", "encoder": "impala", "batch_size": 2, "total_steps": 30, "eval_games": 2}
    without, evaluated = latest(train("without", **settings)), latest(train("run", **settings | {"eval_steps": 10}))
    assert [name for name in without.parts if not same(without.parts[name], evaluated.parts[name])] == ["run"]
    means = {point["step"]: point["eval/mean"] for point in points("run")}
    games = episodes("run", "evaluations.csv")
    assert means == {
        step: statistics.fmean(float(g["score"]) for g in games if g["step"] == str(step)) for step in means
    }
    assert (list(means), len(games)) == ([10, 20, 30], 6)
    best = checkpoints.locate(Path("run"), best=True)[0]
    assert (best.step, list(best.parts)) == (max(means, key=means.get), ["online"])


@pytest.mark.parametrize(("num_envs", "steps_per_update"), [(1, 4), (3, 4), (12, 4), (12, 0.5), (1, 24)])
def test_the_replay_ratio_and_the_target_period_are_in_steps(num_envs, steps_per_update):
    settings = {"num_envs": num_envs, "steps_per_update": steps_per_update, "learning_starts": 36, "target_steps": 48}
    learner, copies, updates = learner_for(env="toys:Counter-v0", **settings), [], []
    learner.agent.target.load_state_dict = lambda _: copies.append(learner.updates * steps_per_update)
    learner.agent.update = lambda *_: updates.append(1) or {"replay/priority": torch.ones(4)}
    play(learner, 36 + 96 + 1)
    assert (len(updates), copies) == (1 + 96 / steps_per_update, [0, 48, 96])


def test_only_actions_and_priorities_come_back_from_the_device():
    with StrictDevice() as device:
        learner = learner_for(torch.device("meta"), total_steps=20)
        play(learner, 22)
    assert (learner.updates, device.waits) == (2, 11 + 2)


EPSILON = {"noisy": False, "epsilon_steps": 20, "epsilon_start": 0.6}
SOFT = {"munchausen": True}
CHANGES = [
    ({}, {"env": "toys:Counter-v0", "seed": 2, "num_envs": 1, "clip_rewards": "off", "gamma": 0.5, "head": "qr"}),
    ({}, {"double": False, "dueling": False, "noisy": False, "n_step": 1, "prioritised": False, "munchausen": True}),
    (
        {},
        {
            "pad_frames": "off",
            "encoder": "nature",
            "hidden": 8,
            "sigma0": 0.1,
            "atoms": 11,
            "v_min": -5,
            "v_max": 5,
            "lr": 1e-3,
        },
    ),
    ({}, {"replay_size": 32, "learning_starts": 20, "steps_per_update": 2, "target_steps": 4, "batch_size": 5}),
    ({}, {"priority_alpha": 1, "priority_beta": 0, "priority_beta_end": 0, "optimiser": "rmsprop"}),
    ({}, {"optimiser_eps": 1e-2, "max_grad_norm": 0.01, "epsilon_schedule": "linear", "shared_hidden": True}),
    ({}, {"shared_noise": True}),
    ({"head": "qr", "optimiser": "rmsprop"}, {"quantiles": 5, "huber": 0.1, "rmsprop_decay": 0.5}),
    (
        SOFT,
        {"munchausen_temperature": 1, "munchausen_scale": 0, "munchausen_clip": 1e-3, "munchausen_network": "online"},
    ),
    (
        {"head": "q"},
        {"bootstrap_heads": 2, "prior_scale": 1, "monte_carlo": 0.5, "start_bias": 1, "subtract_reward": 1},
    ),
    (EPSILON, {"epsilon_start": 0, "epsilon_end": 1, "epsilon_steps": 1, "epsilon_until": 2}),
]


@pytest.mark.slow
def test_every_hyperparameter_changes_what_is_learned():
    def learned(**settings):
        torch.manual_seed(0)
        learner = learner_for(**settings)
        play(learner, 48)
        return learner.agent.online.state_dict()

    tried = {name for _, changes in CHANGES for name in changes}
    assert tried == hyperparameters(train_dqn.Config, envs.EnvConfig, ReplayBonusConfig) - {"init_from", "eval_epsilon"}
    assert same(learned(), learned())
    for context, changes in CHANGES:
        base = learned(**context)
        assert [name for name, value in changes.items() if same(learned(**context | {name: value}), base)] == []


@pytest.mark.slow
def test_eval_epsilon_changes_the_evaluation():
    runs = [train(str(chance), **TOY | {"eval_steps": 40, "eval_epsilon": chance}) for chance in (0, 1)]
    assert episodes(runs[0], "evaluations.csv") != episodes(runs[1], "evaluations.csv")


@pytest.mark.slow
@pytest.mark.parametrize("preset", sorted(train_dqn.PRESETS.glob("*.toml")), ids=lambda path: path.stem)
def test_every_preset_makes_an_update(preset):
    learner = learner_for(
        **config.read_preset(preset.stem, preset.parent)
        | {"num_envs": 1, "learning_starts": 20, "replay_size": 199, "batch_size": 2}
    )
    play(learner, 21)
    assert learner.updates == 1
    assert not same(learner.agent.online.state_dict(), learner.agent.target.state_dict())


@pytest.mark.slow
def test_the_smoke_preset_logs_what_the_docs_describe_and_can_be_watched(capsys):
    train_dqn.main(["--config", "smoke", "--run-dir", "run", "--threads", "1", "--env-processes", "1"])
    last = points("run")[-1]
    assert sum(last[f"actions/{name}"] for name in ("noop", "fire", "right", "left")) == pytest.approx(1)
    assert undocumented(last) == []
    enjoy.main(["run", "--best", "--record", "film.mp4", "--max-seconds", "0.2"])
    assert "Recorded 0.2 seconds" in capsys.readouterr().out


@pytest.mark.slow
def test_a_replay_that_cannot_fit_is_refused_with_a_size_that_can(capsys, monkeypatch):
    monkeypatch.setattr(memory.machine, "available_memory", lambda: 2 * 10**9)
    message = refusal(train_dqn.main, ["--device", "cpu"], capsys)
    assert "needs 7.1 GB" in message
    assert not Path("runs").exists()
    advised = int(re.search(r"--replay-size (\d+) would fit", message)[1])
    assert 10**9 < advised * Replay.bytes_per_step((1, 84, 84)) < 2 * 10**9
    assert "the replay is 1." in train_dqn.make_replay(train_dqn.Config(replay_size=advised), (4, 84, 84), CPU)[1]


@pytest.mark.parametrize("argv", ["--v-min 10", "--learning-starts 2", "--replay-size 10", "--steps-per-update 0"])
def test_settings_that_cannot_work_are_named(argv, capsys):
    assert argv.split()[0] in refusal(train_dqn.main, argv.split(), capsys)


def test_a_diverged_run_stops_with_the_cause_and_keeps_its_last_good_checkpoint():
    with pytest.raises(RunError, match=r"diverged.*priority is not finite"):
        train("run", **TOY | {"lr": 1e30, "head": "q", "checkpoint_minutes": 0})
    saved = latest("run").parts
    assert all(weight.isfinite().all() for weight in saved["online"].values())
    assert saved["replay"]["columns"]["weights"].isfinite().all()


@needs_cuda
def test_a_run_moves_between_gpu_and_cpu():
    stages = [{"device": "cuda", "cuda_graph": True}, {}, {"device": "cuda", "replay_device": "host"}]
    for stage, settings in enumerate(stages):
        with stopping_at(50 * stage + 56):
            train("run", **ATARI | settings)
    assert [point["step"] for point in points("run")] == [50, 100, 150]


PUBLISHED = {
    # learning rate, its epsilon, steps before learning, steps between target copies, n, steps for each update
    "dqn": (2.5e-4, 0.01 / 32**2, 50_000, 10_000, 1, 4),
    "double": (2.5e-4, 0.01 / 32**2, 50_000, 30_000, 1, 4),
    "c51": (2.5e-4, 0.01 / 32, 50_000, 10_000, 1, 4),
    "qr": (5e-5, 0.01 / 32, 50_000, 10_000, 1, 4),
    "iqn": (5e-5, 0.01 / 32, 20_000, 10_000, 1, 4),
    "rainbow": (6.25e-5, 1.5e-4, 20_000, 8000, 3, 4),
    "der": (1e-4, 1.5e-4, 1600, 2000, 20, 1),
    "der-n10": (1e-4, 1.5e-4, 1600, 2000, 10, 1),
    "der-n20": (1e-4, 1.5e-4, 1600, 2000, 20, 1),
    "btr": (1e-4, 0.005 / 256, 200_000, 32_000, 3, 64),
}


@pytest.mark.parametrize("preset", PUBLISHED)
def test_a_preset_has_the_settings_of_its_source(preset):
    config = train_dqn.Config.from_values(presets.read_preset(preset, train_dqn.PRESETS))
    names = "lr", "optimiser_eps", "learning_starts", "target_steps", "n_step", "steps_per_update"
    assert [getattr(config, name) for name in names] == pytest.approx(PUBLISHED[preset], rel=1e-3)
