"""Each finding fires on a run that is broken on purpose, and none on healthy ones."""

import re
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import envs
import train_dqn
import train_rnd
from atarilab.analysis import findings, report
from atarilab.analysis.records import Record
from atarilab.environments import rooms
from atarilab.environments.games import Game, Trail
from atarilab.logs import pyramid
from atarilab.logs.visits import VisitMap
from atarilab.runs.run import Run
from support import refusal, stopping_at

QUICK = {"threads": 1, "env_processes": 1, "device": "cpu"}
PPO = {"env": "toys:Recall-v0", "total_steps": 3000, "num_envs": 32, "rollout_steps": 6, "warmup_steps": 8, "lr": 1e-3}
PPO |= {"clip_range": 0.2, "minibatches": 1, "heads": "linear", "bonus_features": 8, **QUICK}
DQN = {
    "env": "toys:Counter-v0",
    "total_steps": 2400,
    "num_envs": 8,
    "learning_starts": 40,
    "log_steps": 200,
    "hidden": 16,
}
DQN |= {
    "head": "q",
    "noisy": False,
    "replay_size": 999,
    "eval_steps": 0,
    "clip_rewards": "on",
    "target_steps": 40,
    **QUICK,
}
DQN |= {"steps_per_update": 16, "epsilon_end": 0.5, "epsilon_steps": 500, "lr": 1e-3, "gamma": 0.5}
RECKLESS = {"bonus": "none", "clip_range": 9, "entropy_weight": 0, "normalise_advantages": True, "lr": 3e-3}
UNANCHORED = {"lr": 0.02, "double": False, "target_steps": 1, "n_step": 1, "gamma": 0.98, "max_episode_steps": 1}
UNANCHORED |= {"steps_per_update": 4, "total_steps": 1200}  # it bootstraps from a state that it never learns about


def titles(run, patience=0):
    return [finding.title for finding in findings.diagnose(Record(run), VisitMap.read(run), patience)[1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "settings", "expected"),
    [
        (train_rnd, {"policy": "gru", "total_steps": 4000}, None),
        (train_rnd, {"env": "toys:Lock-v0", "max_episode_steps": 20}, None),  # no score yet, and nothing wrong
        (train_rnd, RECKLESS | {"env": "toys:Lock-v0", "max_episode_steps": 20, "lr": 0.03}, "Entropy has collapsed"),
        (train_rnd, {"int_weight": 1e-4}, "The bonus has vanished"),
        (train_rnd, {"int_weight": 1e5}, "The bonus swamps the reward"),
        (
            train_rnd,
            RECKLESS | {"env": "toys:Counter-v0", "num_envs": 4, "total_steps": 24, "epochs": 20},
            "The updates are too large",
        ),
        (train_dqn, {"bonus": "simhash", "bloom_size": 999, "bonus_scale": 1}, None),
        (train_dqn, {"lr": 3.0, "total_steps": 1200}, "The hidden units have died"),
        (train_dqn, UNANCHORED, "The Q-values diverge"),
        (train_dqn, {"bonus": "simhash", "bloom_size": 999, "bonus_scale": 1e-3}, "The bonus has vanished"),
    ],
)
def test_findings(script, settings, expected):
    found = titles(script.train(script.Config(**(PPO if script is train_rnd else DQN) | settings), Path("run")))
    assert expected in found if expected else found == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "scores", "expected"),
    [
        ("montezuma_revenge", [0] * 20 + [400] * 180, ["Entropy has collapsed"]),  # an early gain hides nothing
        ("pong", [*range(-21, 15), *range(15, -22, -1)], ["The score has fallen", "Entropy has collapsed"]),
        ("pong", sorted([*range(-21, 10)] * 2), []),
        ("pong", [21] * 50, []),
    ],
)
def test_low_entropy_is_a_fault_only_once_the_score_has_stalled(env, scores, expected):
    with Run("rnd", train_rnd.Config(env=env), Path("run"), {}, {}, "cpu") as run:
        for score in scores:
            run.advance(100, [Game(score, 100, False)])
            run.log({"policy/entropy": 0.01})
    assert titles(run.dir) == expected


@pytest.mark.slow
def test_a_young_montezuma_run_is_too_early_to_judge_and_later_stuck_and_its_page_stands_alone(capsys):
    sizes = {
        "num_envs": 2,
        "rollout_steps": 64,
        "max_episode_steps": 30,
        "epochs": 1,
        "warmup_steps": 4,
        "frame_size": 42,
    }
    config = train_rnd.Config(**sizes, **QUICK, encoder="tiny", bonus_encoder="tiny", bonus_features=8)
    with stopping_at(384):
        run = train_rnd.train(config, Path("<b>&run"))
    assert titles(run) == ["Too early to judge"]
    assert titles(run, patience=300) == ["No new room for 384 steps"]
    report.main([str(run)])
    page = (run / "report.html").read_text()
    assert all(words in page for words in ("&lt;b&gt;&amp;run", "Too early", "8,152", "Burda", "sticky 0.25"))
    assert "<b>&run" not in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3
    assert EventAccumulator(str(run)).Reload().Tags()["images"] == ["maps/pyramid"]
    capsys.readouterr()  # the trainer's own notes
    assert "must end in .html" in refusal(report.main, [run, "--out", run / "config.toml"], capsys)
    assert "not a run folder" in refusal(report.main, ["nowhere"], capsys)


def test_a_run_that_has_logged_nothing_has_a_page_too():
    report.main([str(run := train_rnd.train(train_rnd.Config(**PPO, max_minutes=1e-9)))])
    assert "Too early" in (run / "report.html").read_text()


def test_the_trail_follows_the_player_on_the_screen_and_notes_each_lost_life():
    env, info = envs.make_env("montezuma_revenge"), {}
    env.reset(seed=0)
    env.step(0)
    hat = np.argwhere((env.render()[50:] == (200, 72, 72)).all(2) & (np.arange(160) > 60) & (np.arange(160) < 100))
    while "game" not in info:
        info = env.step(env.action_names.index("LEFT"))[4]
    trail = info["game"].trail
    assert (len(trail.places), len(trail.deaths), [room for room, _ in trail.pictures]) == (
        info["game"].length + 1,
        6,
        [1],
    )
    assert np.abs(np.array(pyramid.pixel(trail.places[0])) / 2 + (45, 0) - hat.mean(0) - (50, 0)).max() < 6


def test_a_rooms_first_visit_is_dated_from_the_trail():
    visit_map, places = VisitMap(), tuple(rooms.place(room, 8, 200) for room in (1, 1, 0, 0, 1))
    visit_map.add(1000, Game(0, 4, False, (0, 1), Trail(places)), num_envs=10)
    visit_map.add(2000, Game(0, 4, False, (0, 1), Trail(places)), num_envs=10)
    assert visit_map.first_visits == {1: 960, 0: 980}
    assert [pyramid.PLACES[room] for room in (0, 1, 3, 14, 15, 23)] == [(0, 3), (0, 4), (1, 2), (2, 7), (3, 0), (3, 8)]
