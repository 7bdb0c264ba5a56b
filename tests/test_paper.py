"""From a sweep's runs to a paper's figure and table."""

import csv
import itertools
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import markdown_it
import numpy as np
import pytest
import tomli_w
from folders import write_run

import evaluate
import train_rnd
from atarilab.analysis import compare, curves, labels, plots, records, references, report_charts, tables
from atarilab.config import presets
from atarilab.errors import UsageError
from atarilab.logs import final_scores
from support import refusal

AWKWARD = r"_my $x$ 5% a|b = \o/"


def change_config(run, **values):
    file = run / "config.toml"
    file.write_text(tomli_w.dumps(presets.read_toml(file) | values))


def log(run, series):
    """One point every 100 steps."""
    points = [dict(zip(series, values, strict=True)) for values in zip(*series.values(), strict=True)]
    lines = [json.dumps({"step": 100 * n, "seconds": 3600 * n, **point}) for n, point in enumerate(points, 1)]
    (run / "metrics.jsonl").write_text("\n".join(lines) + "\n")


def two_methods(games=("pong",), seeds=(1, 2, 3)):
    """RND scores its seed, and a user's bonus with a setting of its own 1,000 times that."""
    for game, seed in itertools.product(games, seeds):
        write_run(f"runs/base/{game}{seed}", [seed], 300, env=game, seed=seed, bonus="rnd")
        run = write_run(f"runs/mine/{game}{seed}", [1000 * seed], 300, env=game, seed=seed, bonus="rnd")
        change_config(run, bonus="mine/e3b.py:E3B", own_ridge=0.1)


def groups():
    return curves.group(records.find(["runs"]))


def rows(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def lines(**options):
    return list(compare.lines(records.find(["runs"]), compare.Options(**options)))


def test_a_users_bonus_goes_by_its_class_and_then_by_what_else_differs():
    two_methods(seeds=[1])
    assert list(groups()) == ["rnd bonus=rnd", "rnd E3B"]
    change_config(shutil.copytree(Path("runs/mine/pong1"), Path("runs/other")), own_ridge=0.5)
    assert list(groups())[1:] == ["rnd E3B own_ridge=0.1", "rnd E3B own_ridge=0.5"]
    change_config(Path("runs/other"), own_ridge=0.1, bonus="theirs.py:E3B")
    assert list(groups())[1:] == ["rnd mine/e3b.py:E3B", "rnd theirs.py:E3B"]


def test_groups_are_named_and_ordered_by_label_word_setting_or_folder():
    two_methods(seeds=[1])
    found = groups()
    for selector in ("rnd E3B", "E3B", "own-ridge=1e-1", "runs/mine"):
        assert list(labels.arrange(found, [(selector, "Ours")], [])) == ["Ours", "rnd bonus=rnd"]
    assert list(labels.arrange(found, [("E3B", "Ours"), ("bonus=rnd", "RND")], ["RND"])) == ["RND", "Ours"]
    for renames, cause in [
        ([("rnd", "A")], "several groups"),
        ([("ICM", "A")], 'no group. Name one of "rnd bonus=rnd", "rnd E3B"'),
        ([("E3B", "A"), ("runs/mine", "B")], "twice"),
        ([("E3B", "A"), ("runs/base", "A")], "would both be"),
    ]:
        with pytest.raises(UsageError, match=cause):
            labels.arrange(found, renames, [])


@pytest.mark.slow
def test_the_table_has_games_by_methods_and_a_users_name_stays_text():
    two_methods(games=("pong", "ms_pacman"))
    Path("paper.tex").write_text("my paper")
    compare.main(["--label", "E3B", AWKWARD, "--label", "bonus=rnd", "=RND", "--out", "paper", "--reference", "none"])
    assert Path("paper.tex").read_text() == "my paper"
    seeds = [row for row in rows("paper-table.csv") if row["game"] == "pong"]
    assert [(row["group"], row["seed"], row["score"]) for row in seeds[2:4]] == [
        (AWKWARD, "3", "3000"),
        ("'=RND", "1", "1"),
    ]
    assert float(seeds[3]["human_normalised"]) == pytest.approx(references.human_normalised("pong", 1))
    page = markdown_it.MarkdownIt().enable("table").render(Path("paper-table.md").read_text())
    cells = re.findall(r"<t[dh](?: [^>]*)?>(.*)</t[dh]>", page)
    assert cells[:6] == ["Game", AWKWARD, "=RND", "ms_pacman", "2,000 (1,000 to 3,000)", "2 (1 to 3)"]
    assert cells[9] == "IQM, human-normalised"
    latex = Path("paper-table.tex").read_text()
    assert r"Game & \_my \$x\$ 5\% a\textbar{}b = \textbackslash{}o/ & =RND \\" in latex
    assert r"ms\_pacman & $2{,}000$ {\scriptsize ($1{,}000$ to $3{,}000$)} & $2$ " in latex
    assert re.search(rb"/MediaBox \[ 0 0 396 ", Path("paper.pdf").read_bytes())


def test_the_table_shows_gaps_unequal_seeds_and_small_numbers():
    two_methods(seeds=[1, 2])
    write_run("runs/base/more", [-3e-9], 300, env="CartPole-v1", bonus="rnd")
    table = tables.build(lines(), "Score")
    assert "| CartPole-v1 | -3.00e-09 (n=1) |  |" in tables.markdown(table)
    assert r"CartPole-v1 & $-3.00 \cdot 10^{-9}$ {\scriptsize (n=1)} & -- \\" in tables.latex(table)
    assert tables.latex_text("[a]--b") == "{[}a{]}-{}-b"


def test_a_new_name_does_not_hide_a_methods_privileges():
    change_config(write_run("runs/a", [1], 300), search_steps=100, eval_games=1)
    table = tables.build(lines(label=(("runs/a", "Ours"),)), "Score")
    assert "Score, in one run. The training of Ours used emulator restores" in table.caption


def test_any_metric_is_compared_and_a_misspelt_one_is_named(capsys):
    for seed in (1, 2):
        log(write_run(f"runs/{seed}", [1], 300, seed=seed), {"rooms/total": [0, seed, 5 * seed]})
    (line,) = lines(metric="rooms/total", x="hours")
    assert (line.band.x[[0, -1]].tolist(), line.band.y.estimate[[0, -1]].tolist()) == ([1, 3], [0, 7.5])
    assert lines(metric="rooms/total", smooth=2)[0].band.y.estimate[-1] == 4.5
    assert not compare.find_references([line], compare.Options(metric="rooms/total"))
    assert "Did you mean rooms/total" in refusal(compare.main, ["--metric", "rooms/totl"], capsys)
    assert "Drop either" in refusal(compare.main, ["--metric", "rooms/total", "--scores", "final"], capsys)


def test_a_run_without_evaluations_is_told_why(capsys):
    run = write_run("runs/a", [1], 300, trainer="dqn", eval_steps=0, total_steps=900)
    assert "trained without evaluations. Train with --eval-steps" in refusal(
        compare.main, ["--scores", "evaluation"], capsys
    )
    change_config(run, eval_steps=500)
    assert "Train it to step 500" in refusal(compare.main, ["--scores", "evaluation"], capsys)
    assert " runs --save" in refusal(compare.main, ["--scores", "final"], capsys)


def assert_readable(figure):
    """Every axis has two labelled ticks or more, and every legend lies on the page, clear of every panel."""
    figure.draw_without_rendering()
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    for legend in legends:
        box = legend.get_window_extent()
        assert all(figure.bbox.padded(1).contains(*corner) for corner in box.corners())
        assert not any(box.overlaps(axes.bbox) for axes in figure.axes)
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        low, high = axis.get_view_interval()
        ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
        assert len({label.get_text() for place, label in ticks if low <= place <= high}) >= 2


@pytest.mark.slow
def test_the_figure_has_the_users_size_and_one_legend_that_covers_nothing():
    for lr in (1, 2):
        write_run(f"runs/{lr}", range(20), 2_000_000, lr=lr)
    found = lines(label=(("lr=2", AWKWARD), ("lr=1", "a long name " * 9)))
    matches = compare.find_references(found, compare.Options())
    with plots.styled():
        figure = compare.draw(found, "steps", matches, compare.Look(width=3.25, height=3))
        assert_readable(figure)
    assert figure.get_size_inches().tolist() == [3.25, 3]
    texts = [text.get_text() for text in figure.legends[0].get_texts()]
    assert (texts[0], texts[2]) == (AWKWARD, "DreamerV3's PPO baseline, 5 runs")


@pytest.mark.slow
def test_the_report_charts_a_users_metrics_and_every_axis_can_be_read():
    run = write_run("runs/a", [1, 2, 3], 300)
    narrow = [0.31, 0.4, 0.52]
    known = {"bonus/raw": narrow, "loss/predictor": [0.011, 0.05, 0.12], "optimiser/grad_norm": [2e-4, 1, 70]}
    log(run, known | {"loss/total": narrow, "_mine/$x$": narrow})
    record = records.Record(run)
    with plots.styled(), mock.patch.object(report_charts, "_png", lambda figure: figure):
        figures = [draw(record) for draw in (report_charts.diagnostics, report_charts.other_metrics)]
        for figure in [*figures, report_charts.scores(record)]:
            assert_readable(figure)
    assert [(axes.get_title(), axes.get_yscale()) for figure in figures for axes in figure.axes] == [
        ("Raw bonus", "linear"),
        ("Predictor's loss", "log"),
        ("Gradient norm", "log"),
        ("_mine/$x$", "linear"),
    ]


@pytest.mark.slow
def test_a_sweep_is_scored_once_and_compare_reads_the_result(capsys):
    toy = {"env": "CartPole-v1", "bonus": "none", "num_envs": 4, "rollout_steps": 2, "epochs": 1, "heads": "linear"}
    for seed in (1, 2):
        config = train_rnd.Config(**toy, seed=seed, total_steps=8 * seed, threads=1, env_processes=1, device="cpu")
        train_rnd.train(config, Path(f"sweep/{seed}"))
    write_run("sweep/0-broken", [1], 100)
    arguments = ["sweep", "--episodes", "2", "--env-processes", "1", "--device", "cpu", "--json"]
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        evaluate.main(arguments)
    said = capsys.readouterr()
    assert "0-broken is not scored" in said.err
    means = [json.loads(line)["mean"] for line in said.out.splitlines()]
    shutil.rmtree("sweep/0-broken")
    evaluate.main([*arguments, "--seed", "5"])
    with Path("sweep/1", final_scores.FILE).open("a") as file:
        file.write('{"torn')
    with mock.patch.object(evaluate.evaluation, "play", side_effect=AssertionError):
        evaluate.main(arguments)
    assert [result["seed"] for result in final_scores.read(Path("sweep/1"))] == [0, 5, 0]
    train_rnd.main(["--resume", "sweep/2", "--total-steps", "24"])
    (line,) = compare.compare(compare.Options(("sweep",), scores="final"))
    assert line.band.y.estimate.tolist() == [np.mean(means)]
    assert [(float(row["score"]), row["steps"]) for row in rows("comparison-table.csv")] == [
        (means[0], "8"),
        (means[1], "16"),
    ]
    warnings = capsys.readouterr().err
    assert "sweep/2 was scored at step 16" in warnings
    assert "different numbers of steps" in warnings
    assert "--save" in refusal(evaluate.main, ["sweep/1/checkpoints/latest.pt", "--save"], capsys)
