"""evaluate.py, the statistics, and atarilab compare."""

import csv
import itertools
import json
import statistics
from pathlib import Path

import numpy as np
import pytest

import evaluate
import train_a3c
import train_dqn
import train_rnd
from atarilab.analysis import compare, intervals, records, references
from atarilab.environments.games import Game
from atarilab.runs.run import Run
from support import refusal

SMALL = {
    "env": "breakout",
    "frame_size": 42,
    "max_episode_steps": 120,
    "threads": 1,
    "env_processes": 1,
    "device": "cpu",
}


def untrained(script, **settings):
    return script.train(script.Config(**SMALL | settings, max_minutes=1e-9), Path("run"))


def scored(capsys, *argv):
    capsys.readouterr()
    evaluate.main(["run", "--json", "--episodes", "3", "--env-processes", "1", "--device", "cpu", *argv])
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "settings", "sticky"),
    [
        (train_rnd, {"num_envs": 1}, 0.25),
        (train_dqn, {"replay_size": 99, "eval_epsilon": 0.5}, 0),
        (train_a3c, {"workers": 1}, 0),
    ],
)
def test_any_trainers_checkpoint_is_scored_under_its_own_protocol(script, settings, sticky, capsys):
    untrained(script, **settings)
    result = scored(capsys)
    assert (result["protocol"]["sticky_prob"], result["lengths"], result["timed_out"]) == (
        sticky,
        [120] * 3,
        [True] * 3,
    )
    assert result["mean"] == pytest.approx(statistics.mean(result["scores"]))
    assert result["ci95"][0] <= result["mean"] <= result["ci95"][1]
    assert result["human_normalised"] == pytest.approx((result["mean"] - 1.7) / (30.5 - 1.7))


@pytest.mark.slow
def test_the_seed_and_the_protocol_decide_the_games(capsys):
    untrained(train_rnd, num_envs=1, encoder="tiny")
    noop = scored(capsys, "--protocol", "noop")
    assert (noop["protocol"]["sticky_prob"], noop["protocol"]["noop_max"], any(noop["timed_out"])) == (0, 30, False)
    assert scored(capsys, "--protocol", "noop", "--env-processes", "2") == noop
    assert scored(capsys, "--protocol", "noop", "--seed", "1")["lengths"] != noop["lengths"]
    evaluate.main(["run", "--episodes", "1", "--protocol", "sticky", "--max-episode-steps", "9", "--device", "cpu"])
    table = capsys.readouterr().out
    assert all(
        words in table for words in ("sticky 0.25, no-ops 0", "cap 9 steps", "(cut off)", "DQN Zoo", "do not compare")
    )
    assert "at least 1" in refusal(evaluate.main, ["run", "--episodes", "0"], capsys)


def test_the_interval_is_that_of_all_possible_stratified_resamples():
    games = [np.array([0.1, 0.5, 3.0]), np.array([1.0, 1.2, 2.0, 0.7]), np.array([0.9])]
    resamples = itertools.product(*(itertools.product(runs, repeat=len(runs)) for runs in games))
    exact = [np.mean(sorted(np.concatenate(draw))[2:-2]) for draw in resamples]
    estimate, low, high = intervals.interquartile_mean(games)
    assert estimate == pytest.approx(np.mean([0.7, 0.9, 1.0, 1.2]))
    assert [low, high] == pytest.approx(np.percentile(exact, [2.5, 97.5]), abs=0.06)
    curves = intervals.interquartile_mean([np.stack([runs, 2 * runs], 1) for runs in games])
    np.testing.assert_allclose(curves, np.outer([estimate, low, high], [1, 2]))


def test_the_interval_of_a_mean_is_about_two_standard_errors_wide_on_each_side():
    samples = np.random.default_rng(0).normal(size=400)
    _, low, high = intervals.mean(samples)
    assert [low, high] == pytest.approx(samples.mean() + np.array([-1.96, 1.96]) * samples.std() / 20, abs=0.006)
    assert np.isnan(intervals.mean([3]).low)
    assert intervals.mean([3, 3]) == (3, 3, 3)


def logged(folder, scores, **settings):
    """A run folder with one game every 100 steps."""
    with Run("rnd", train_rnd.Config(**settings), Path(folder), {}, {}, "cpu") as run:
        for score in scores:
            run.advance(100, [Game(score, 100, False)])
        run.log({})


def rows():
    with Path("comparison.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_runs_are_grouped_by_setting_and_combined_across_games(capsys):
    for lr, env, seed in itertools.product((1, 2), ("pong", "boxing"), (1, 2, 3)):
        logged(f"runs/{lr}{env}{seed}", [0, 0, *[lr * seed] * (2 + seed)], env=env, seed=seed, lr=lr, threads=seed)
    compare.main(["--window", "2", "--x", "frames"])
    ends = {(row["group"], row["game"]): row for row in rows()}
    assert ends.keys() == set(itertools.product(("rnd lr=1.0", "rnd lr=2.0"), ("pong", "boxing", "all games")))
    assert [ends["rnd lr=2.0", "pong"][name] for name in ("runs", "frames", "score", "low", "high")] == [
        "3",
        "2000",
        "4",
        "2",
        "6",
    ]
    normalised = sorted(references.human_normalised(env, score) for env in ("pong", "boxing") for score in (1, 2, 3))
    assert float(ends["rnd lr=1.0", "all games"]["score"]) == pytest.approx(np.mean(normalised[1:-1]))
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")
    assert Path("comparison.pdf").read_bytes().startswith(b"%PDF")
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_compare_warns_of_other_protocols_and_keeps_names_as_text(capsys):
    logged("runs/a", [1, 2], env="pong")
    logged("runs/b", [1, 2], env="pong", sticky_prob=0)
    logged("runs/c", [1, 2], env="=cmd|$\\bad$[/x]")
    logged("runs/d", [])
    compare.main(["runs", "--x", "hours"])
    warnings = capsys.readouterr().err
    assert "protocols differ" in warnings
    assert "runs/d has no training score" in warnings
    assert "'=cmd|$\\bad$[/x]" in {row["game"] for row in rows()}
    assert "no run in nowhere" in refusal(compare.main, ["nowhere"], capsys)
    assert "overwrite" in refusal(compare.main, ["runs/a", "--out", "runs/a/episodes"], capsys)


def test_a_live_runs_half_written_lines_are_passed_over():
    logged("run", [1, 2, 6])
    for name in ("episodes.csv", "metrics.jsonl"):
        with Path("run", name).open("a") as file:
            file.write("40")
    record = records.Record(Path("run"))
    assert (record.step, record.games.running_mean(2).tolist()) == (300, [1, 1.5, 4])
