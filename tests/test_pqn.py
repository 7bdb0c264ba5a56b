"""examples/train_pqn.py: a whole agent that no other file knows of."""

import statistics
from pathlib import Path

import pytest
import torch

import enjoy
import envs
import evaluate
from atarilab import launcher
from atarilab.analysis import compare, report
from atarilab.environments.vector import VectorEnv, env_seeds
from atarilab.sweeps import sweep
from support import CPU, ROOT, assert_same_run, latest, refusal, scores, stopping_at

SCRIPT = ROOT / "examples" / "train_pqn.py"
pqn = launcher.import_file(SCRIPT)
QUICK = {"threads": 1, "env_processes": 1, "device": "cpu", "eval_games": 2}
ATARI = {"env": "breakout", "frame_size": 42, "max_episode_steps": 20, "num_envs": 2, "rollout_steps": 8, "hidden": 8}
ATARI |= {"minibatches": 2, "total_steps": 96, "epsilon_steps": 50, "log_steps": 32, "eval_steps": 64}


def train(folder, **settings):
    return pqn.train(pqn.Config(**QUICK | settings), Path(folder))


@torch.no_grad()
def test_the_targets_are_pengs_q_lambda():
    sizes = {"num_envs": 4, "rollout_steps": 12, "minibatches": 1, "hidden": 8}
    config = pqn.Config(env="toys:Counter-v0", max_episode_steps=6, gamma=0.9, q_lambda=0.6, **sizes)
    with VectorEnv(envs.factory(config.env, config), 4, 1) as vector_env:
        vector_env.reset(env_seeds(0, 4))
        agent = pqn.Agent(config, vector_env.spaces, CPU)
        pqn.collect(agent, vector_env, 0)
    targets, endings = pqn.lambda_returns(config, agent.rollout), set()
    for env in range(4):
        later = None
        for t in reversed(range(12)):
            led_to = agent.rollout.obs.all[t, env] + torch.tensor([1, 0])  # the counter's true next observation
            died, capped = bool(led_to[0] == led_to[1]), bool(led_to[0] == 6)
            endings.add((died, capped))
            best = float(agent.network(led_to).max())
            later = 2.5 + 0.9 * (0 if died else best if capped or later is None else 0.6 * later + 0.4 * best)
            assert float(targets[t, env]) == pytest.approx(later, rel=1e-5)
    assert endings >= {(True, False), (False, True)}


@pytest.mark.slow
def test_it_learns_cartpole():
    settings = {"num_envs": 16, "minibatches": 4, "epochs": 4, "hidden": 64, "q_lambda": 0.95, "reward_scale": 0.1}
    settings |= {"lr": 1e-3, "lr_decay": True, "epsilon_end": 0.05, "epsilon_steps": 15_000, "eval_steps": 0}
    assert statistics.mean(scores(train("run", env="CartPole-v1", total_steps=50_000, **settings))[-20:]) > 195


@pytest.mark.slow
def test_it_resumes_exactly_and_every_tool_takes_its_run(capsys):
    train("unbroken", **ATARI)
    with stopping_at(48):
        train("runs/pqn", **ATARI)
    assert latest("runs/pqn").step == 48
    pqn.main(["--resume"])
    assert_same_run("unbroken", "runs/pqn")
    capsys.readouterr()
    assert "--allow-import" in refusal(enjoy.main, [], capsys)
    enjoy.main(["--allow-import", "--record", "film.mp4"])
    assert Path("film.mp4").stat().st_size
    result = evaluate.evaluate(evaluate.Options(best=True, episodes=2, env_processes=1, allow_import=True))
    assert (result["script"], result["lengths"]) == ("train_pqn.py", [20, 20])
    report.main([])
    compare.main([])
    assert "train_pqn.py on breakout" in Path("runs/pqn/report.html").read_text()
    assert "train_pqn.py,breakout" in Path("comparison.csv").read_text()


@pytest.mark.slow
def test_a_sweep_runs_it():
    settings = 'env = "CartPole-v1"\nnum_envs = 2\nhidden = 8\ntotal_steps = 64\neval_steps = 0'
    Path("pqn.toml").write_text(f"trainer = '{SCRIPT}'\n[settings]\n{settings}\n[grid]\nq_lambda = [0.5]")
    sweep.main(["pqn.toml"])
    (run,) = (file.parent for file in Path("runs").rglob("run.json"))
    assert (latest(run).algorithm, latest(run).step, latest(run).config["q_lambda"]) == ("pqn", 64, 0.5)
