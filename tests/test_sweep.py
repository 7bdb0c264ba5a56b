"""atarilab sweep, with local processes."""

import signal
from pathlib import Path

import pytest

from atarilab.sweeps import plan, sweep
from support import ROOT, has_logged, latest, points, refusal, start_script, wait_until

SWEEP = """
trainer = "dqn"
config = "smoke"
[settings]
total-steps = {steps}
eval_steps = 0
device = "cpu"
[grid]
env = [{envs}]
"""


def test_a_sweep_outlives_a_failure_and_an_interruption_and_skips_what_is_done(capsys):
    Path("my sweep.toml").write_text(SWEEP.format(steps='"1B"', envs='"nonsense; touch x", "CartPole-v1"'))
    run = Path("runs/my sweep/env=CartPole-v1")
    process = start_script("atarilab/__main__.py", "sweep", "my sweep.toml", "--jobs", "1")
    wait_until(lambda: has_logged(run) or process.poll() is not None)
    process.send_signal(signal.SIGTERM)
    output = process.communicate(timeout=60)[0]
    assert all(words in output for words in ("unknown environment", "0 finished, 1 stopped, 1 failed"))
    assert (process.returncode, Path("x").exists()) == (1, False)
    steps = latest(run).step // 100 * 100 + 200
    Path("my sweep.toml").write_text(SWEEP.format(steps=steps, envs='"CartPole-v1"'))
    for _ in range(2):
        sweep.main(["my sweep.toml"])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "1 finished, 0 stopped, 0 failed.",
        "Runs in runs/my sweep: 1. Finished: 1.",
    ]
    assert [point["step"] for point in points(run)] == list(range(100, steps + 1, 100))
    assert Path(f"{run}.log").read_text().count("Run folder") == 2


def test_the_example_is_a_grid_on_top_of_its_preset():
    jobs = plan.read(ROOT / "examples" / "sweep.toml", Path("out"))
    assert len({job.name for job in jobs}) == 12
    assert (jobs[1].name, jobs[1].command) == ("env=pong,lr=0.001,seed=1", "train-rnd")
    assert jobs[1].settings.items() >= {"bonus": "none", "total_steps": "500k", "lr": 0.001}.items()


def test_names_stay_distinct_and_inside_the_folder():
    Path("s.toml").write_text('[grid]\ntrainer = ["rnd"]\nenv = ["../a", "..:a", "Pong", "pong"]')
    names = [job.name for job in plan.read(Path("s.toml"), Path("out"))]
    assert (len(set(names)), any("/" in name for name in names)) == (3, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[grid]\nseed = [1]", "must name its trainer"),
        ('trainer = "rnd"\nseed = [1]', "unknown key 'seed'"),
        ('trainer = "rnd"\n[grid]\nseed = 1', "must be a list"),
        ('trainer = "rnd"\nconfig = "labtop"', "laptop"),
        ('trainer = "rnd"\n[grid]\nepoch = [1]', "Did you mean epochs"),
        ('trainer = "rnd"\n[settings]\nseed = 1\n[grid]\nseed = [2]', "both"),
    ],
)
def test_a_bad_sweep_file_is_refused(text, words, capsys):
    Path("s.toml").write_text(text)
    assert words in refusal(sweep.main, ["s.toml"], capsys)
    assert not Path("runs").exists()
