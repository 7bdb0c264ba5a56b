"""Keeping runs in results/, and drawing docs/results.md from them."""

import tomllib
from pathlib import Path

import pytest
from folders import write_run

from atarilab.analysis.records import Record
from atarilab.logs import reading
from benchmarks import keep_run, kept_runs, results_page
from support import ROOT, episodes, refusal

HERE = ["--results", "results"]


def keep(path, title=""):
    return keep_run.keep(Record(path), Path("results"), title)


def test_a_kept_run_has_its_curve_command_and_commit_and_no_path_of_the_machine():
    command = ["--config=/home/me/ppo.toml", "--seed", "3", "--run-dir", "/home/me/run", "--threads", "1", "--lr", "1"]
    run = write_run("ppo-3", [0] * 100 + [8] * 100, 1000, command=command, metrics={"visits/states": 77}, seed=3)
    keep_run.main([str(run), *HERE])
    rows = episodes("results", "ppo-3.csv")
    assert len(rows) == 50
    assert list(rows[-1].values()) == ["1000", "8", "200", "100", "77", ""]
    assert list(rows[29].values()) == ["600", "1.6", "120", "20", "", ""]
    about = tomllib.loads(Path("results/ppo-3.toml").read_text())
    assert about["command"] == "python train_rnd.py --config=ppo.toml --seed 3 --threads 1 --lr 1"
    assert about["title"] == "train_rnd.py --config=ppo.toml --lr 1"
    assert about["commit"] == "0123456789" * 4


def test_an_unfinished_run_a_taken_name_and_a_repeated_seed_are_refused(capsys):
    write_run("young", [1], 100, total_steps=200)
    assert "step 100 of 200" in refusal(keep_run.main, ["young", *HERE], capsys)
    keep(write_run("a/run", [1], 100))
    write_run("b/run", [2], 100, command=["--lr", "1"])
    assert "not of this run" in refusal(keep_run.main, ["b/run", *HERE], capsys)
    keep(write_run("again", [1], 100))
    Path("page.md").write_text("notes")
    assert "marks" in refusal(results_page.main, [*HERE, "--page", "page.md"], capsys)
    Path("page.md").write_text(results_page.BEGIN + results_page.END)
    assert "seed is repeated" in refusal(results_page.main, [*HERE, "--page", "page.md"], capsys)


@pytest.mark.slow
def test_a_redraw_puts_ours_beside_the_reference_and_keeps_the_notes():
    for seed, score in ((1, 17), (2, 20)):
        keep(write_run(f"ppo-{seed}", [-21] * 100 + [score] * 100, 2_000_000, seed=seed), "PPO | <b>")
    der = write_run("der", [1] * 9, 100_000, "dqn", env="freeway", steps_per_update=1)
    (der / reading.EVALUATIONS).write_bytes(reading.GAMES_HEADER + b"100000,9,20,9,,0\n100000,9,23,9,,0\n")
    keep(der, "DER")
    keep(write_run("rnd", [0, 100, 0], 300, env="montezuma_revenge", metrics={"visits/states": 1500}), "RND")
    Path("results/published.csv").write_bytes((ROOT / "results/published.csv").read_bytes())
    page = Path("page.md")
    page.write_text(f"Above.\n{results_page.BEGIN}\nstale\n{results_page.END}\nBelow.\n")
    results_page.main([*HERE, "--page", "page.md"])
    text = page.read_text()
    assert text.startswith("Above.\n")
    assert text.endswith("\nBelow.\n")
    assert "stale" not in text
    (pong,) = [line for line in text.splitlines() if line.startswith("| pong")]
    assert pong.startswith(r"| pong | PPO \| \<b\> | 2M | 2 | 18.5 (17.0 to 20.0) |  | DreamerV3's PPO baseline |")
    assert pong.endswith("| ahead of them |")
    assert "| 21.4 (0.2 to 30.3) | within them, in evaluation |" in text
    assert "| montezuma_revenge | RND | 1,500 | 1 | 3 |" in text
    assert "| ppo-2.csv | python train_rnd.py | 0123456 |" in text
    assert Path("images/results.png").read_bytes().startswith(b"\x89PNG")


def test_the_page_shows_what_results_holds():
    drawn = results_page.drawn_text(kept_runs.experiments(ROOT / "results"))
    assert f"{results_page.BEGIN}\n\n{drawn}\n\n{results_page.END}" in (ROOT / "docs/results.md").read_text()
