"""Reference curves: the shipped data, which runs they stand behind, and a user's own."""

import json
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from folders import STICKY, write_run

import train_dqn
from atarilab.analysis import compare, curves, findings, matching, plots, records, reference_curves, report
from atarilab.analysis.records import Record
from atarilab.config import presets
from atarilab.errors import UsageError
from atarilab.logs.visits import VisitMap
from support import ROOT, refusal

PPO = "DreamerV3's PPO baseline"


def test_every_shipped_curve_has_five_runs_a_credit_and_a_protocol():
    shipped = reference_curves.shipped()
    assert len(shipped) == len(reference_curves.read(ROOT / "atarilab/analysis/data/reference_curves.csv")) == 48
    assert {(len(r.scores), r.steps[-1], r.protocol["sticky"], len(r.protocol)) for r in shipped} == {
        (5, 2_500_000, 0.25, 4)
    }
    assert {r.credit.partition(",")[0] for r in shipped} == {"Castro et al.", "Hafner et al."}
    boxing = next(r for r in shipped if (r.game, r.algorithm) == ("boxing", "Rainbow"))
    assert boxing.at(1_000_000) == pytest.approx((np.mean([10.45, 9.16, 8.63, 8.81, 6.37]), 6.37, 10.45))


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("rainbow", "Dopamine's Rainbow"),
        ("dqn", "Dopamine's DQN with RMSprop"),
        ("c51", "Dopamine's C51"),
        ("qr", "Dopamine's QR-DQN"),
        ("iqn", "Dopamine's IQN"),
        ("double", None),
        ("der", None),
        ("btr", None),
        ("opiq-montezuma", None),
    ],
)
def test_a_preset_meets_the_curve_of_its_own_algorithm(preset, expected):
    values = presets.read_preset(preset, ROOT / "configs" / "dqn") | STICKY | {"env": "pong"}
    match = matching.match_settings("dqn", train_dqn.Config.from_values(values).values(), 0, matching.candidates())
    assert [reference.name for reference in match.references] == ([expected] if expected else [])
    assert match.reason.startswith("there is none for") == (expected is None)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"noop_max": 30, "life_loss_terminal": True, "max_episode_steps": 4500}, None),  # none matters here
        ({"sticky_prob": 0}, "sticky_prob is 0 here and 0.25 there"),
        ({"frame_skip": 3}, "frame_skip is 3 here and 4 there"),
        ({"env": "breakout", "life_loss_terminal": True}, "a lost life is terminal only here"),
        ({"max_episode_steps": 500, "timed_out": True}, "cut off 100% of the games"),
        ({"init_from": "other"}, "starts from trained weights"),
        ({"bonus": "rnd"}, "none for PPO with the rnd bonus"),
    ],
)
def test_nothing_is_drawn_where_the_comparison_is_unfair_and_the_reason_is_given(settings, reason):
    match = matching.match([Record(write_run("run", [0] * 20, 1000, **settings))])
    assert len(match.references) == (reason is None)
    assert reason in match.reason if reason else match.reason == ""


@pytest.mark.parametrize(
    ("score", "steps", "expected"),
    [
        (-21, 50_000, [("Too early to judge", False)]),  # the reference begins later
        (-21, 200_000, [(f"Behind {PPO}", False), ("Too early to judge", False)]),
        (-21, 1_900_000, [(f"Behind {PPO}", True)]),
        (11, 2_000_000, [(f"Within {PPO}", False)]),
        (20, 9_000_000, [(f"Ahead of {PPO}", False)]),
    ],
)
def test_a_finding_says_where_the_run_stands(score, steps, expected):
    run = Record(write_run("run", [score] * 200, steps))
    verdict, found = findings.diagnose(run, VisitMap())
    assert [(finding.title, finding.is_fault) for finding in found] == expected
    assert ("needs more time" in verdict) == (steps < 1_000_000)


def test_a_longer_run_is_judged_by_its_score_at_the_references_last_step():
    reference = matching.match([Record(write_run("run", [0], 10))]).references[0]
    standing = matching.standing(reference, np.array([1e6, 2.4e6, 9e6]), np.array([-21, -20, 21]))
    assert (standing.step, standing.score, standing.word) == (2_500_000, -20, "behind")


def test_a_users_reference_may_have_frames_any_spelling_of_the_game_and_seeds_on_different_grids():
    rows = ["Game;Seed;Frames;Score", "ALE/Pong-v5;a;400;1,5", "pong;a;0;0,5", "pong;b;200;4", "pong;b;1000;8"]
    Path("mine.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    (reference,) = matching.candidates("mine.csv")
    assert (reference.name, reference.game, reference.steps.tolist()) == ("mine", "pong", [50, 100])
    assert reference.scores.tolist() == [[1, 1.5], [4, 5]]
    assert "mine.csv has no rows for boxing" in matching.match_settings("rnd", {"env": "boxing"}, 0, [reference]).reason


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("game,score\npong,1", "no column named steps or frames"),
        ("steps,score\n1,1", "no header line that names game, score"),
        ("game,steps,score", "has no rows"),
        ("game,steps,score\npong,1,nan", "line 2: score is 'nan'"),
        ("game,steps,score\npong,1.5,1", "line 2: steps is '1.5'"),
        ("game,steps,score\npong,1,1\npong,2", "line 3 has too few cells"),
        ("game,steps,score,seed\npong,1,1,a\npong,2,1,b", "no stretch of steps in common"),
    ],
)
def test_a_bad_reference_is_refused_with_its_cause(text, cause):
    Path("mine.csv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        matching.candidates("mine.csv")


@pytest.mark.slow
def test_the_report_credits_the_band_or_says_why_there_is_none(capsys):
    write_run("run", [11] * 20, 2_000_000)
    assert "Hafner et al., 2023" in report.report(report.Options("run")).read_text()
    Path("mine.csv").write_text("game,agent,sticky,steps,score\npong,<i>,0,0,1\npong,<i>,0,3000000,2")
    page = report.report(report.Options("run", reference="mine.csv")).read_text()
    assert "No reference curve is drawn: &lt;i&gt; has another protocol" in page
    assert "sticky_prob is 0.25 here and 0 there" in capsys.readouterr().out
    assert "no file gone.csv" in refusal(report.main, ["run", "--reference", "gone.csv"], capsys)


def test_compare_draws_a_band_once_on_its_own_axis_and_judges_each_groups_mean(capsys):
    for lr, seed, score in ((1, 1, 21), (1, 2, 17), (2, 1, -21)):
        write_run(f"runs/{lr}-{seed}", [score] * 20, 2_000_000, lr=lr, seed=seed)
    options = compare.Options(x="frames")
    found = list(compare.lines(records.find(["runs"]), options))
    matches = compare.find_references(found, options)
    (axes,) = compare.draw(found, "frames", matches).axes
    (mean,) = [line for line in axes.get_lines() if line.get_label().startswith(PPO)]
    assert mean.get_xdata()[[0, -1]].tolist() == [400_000, 8_000_000]
    compare.print_standings(found, "frames", matches)
    said = capsys.readouterr().out
    assert f"rnd lr=1.0 on pong is ahead of {PPO}. At step 2M the score is 19.0" in said
    assert f"rnd lr=2.0 on pong is behind {PPO}" in said
    for other in ({"x": "hours"}, {"scores": "evaluation"}, {"reference": "none"}):
        assert not any(match.references for match in compare.find_references(found, compare.Options(**other)).values())


def test_speed_settings_and_keys_that_older_runs_lack_do_not_split_a_group():
    newer = {"fast_kernels": "off", "pad_frames": "off", "new_knob": 3}
    for name, changes in {"old": {}, "new": newer, "padded": newer | {"pad_frames": "on"}}.items():
        path = write_run(f"runs/{name}", [1], 100)
        config = {key: value for key, value in presets.read_toml(path / "config.toml").items() if key not in newer}
        (path / "config.toml").write_text(tomli_w.dumps(config | changes))
        description = json.loads((path / "run.json").read_text())
        description["adjustable"] = ["new_knob"] if changes else []
        (path / "run.json").write_text(json.dumps(description))
    groups = curves.group(records.find(["runs"]))
    assert {label: [run.path.name for run in runs] for label, runs in groups.items()} == {
        "rnd pad_frames=off": ["new", "old"],
        "rnd pad_frames=on": ["padded"],
    }


def test_a_thinned_line_keeps_its_ends_and_its_spikes():
    y = np.zeros(100_000)
    y[[12_345, 77_777]] = 9, -9
    x, kept = plots.thinned(np.arange(len(y)), y)
    assert len(x) <= 2002
    assert {0, 12_345, 77_777, 99_999} <= set(x)
    assert kept.tolist() == y[x].tolist()
