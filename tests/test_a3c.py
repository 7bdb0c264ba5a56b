"""One worker's update against a hand-written one, and whole runs of train_a3c.py."""

import copy
import os
import signal
import statistics
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch.nn import functional as F

import enjoy
import envs
import train_a3c
from atarilab.environments.vector import VectorEnv, env_seeds
from atarilab.errors import RunError
from atarilab.learning import hogwild, layers
from support import (
    CPU,
    StrictDevice,
    episodes,
    has_logged,
    hyperparameters,
    latest,
    needs_cuda,
    points,
    same,
    scores,
    start_script,
    stopping_at,
    undocumented,
    wait_until,
)

QUICK = {"env": "toys:Counter-v0", "threads": 1, "env_processes": 1, "device": "cpu", "workers": 1, "eval_steps": 0}
QUICK |= {"clip_rewards": "on"}


def make_worker(device=CPU, **settings):
    """A worker in this process, and the owner's view of the model that it updates."""
    config = train_a3c.Config(**QUICK | settings)
    torch.manual_seed(config.seed)
    vector_env = VectorEnv(envs.factory(config.env, config), config.envs_per_worker, 1)
    vector_env.reset(env_seeds(config.seed, vector_env.num_envs))
    owner = train_a3c.Owner(config, vector_env.spaces, CPU)
    owner.warm_up()
    shared = hogwild.SharedModel(owner.policy, owner.optimiser)

    def snapshot():
        shared.copy_to(owner.policy, owner.optimiser)
        return owner.policy.state_dict()

    return train_a3c.Worker(config, shared, vector_env, device), snapshot


def train(folder, **settings):
    return train_a3c.train(train_a3c.Config(**QUICK | settings), Path(folder))


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "clip"), [("ff", 100), ("lstm", 20)])
def test_a_workers_updates_equal_the_papers_loop_in_float64(policy, clip):
    worker, snapshot = make_worker(policy=policy, max_episode_steps=7, total_steps=100, lr=0.01, max_grad_norm=clip)
    net = copy.deepcopy(worker.shared).double()
    weights, state, endings, norms = list(net.parameters()), torch.zeros(1, net.state_size).double(), set(), []
    squares, step = [torch.zeros_like(weight) for weight in weights], 0

    def one_step(obs, state):
        output = net(obs.double()[None, None], state, torch.zeros(1, 1, dtype=torch.bool))
        return output.distribution.log_probs[0, 0], output.values[0, 0, 0], output.state

    for _ in range(12):
        segment, steps = worker.play(), []
        for obs, action in zip(segment.obs[:-1, 0], segment.actions[:, 0], strict=True):
            log_probs, value, state = one_step(obs, state)
            steps.append((log_probs, action, value))
        last = obs + torch.tensor([1, 0])  # the counter's true next observation
        died, capped = bool(last[0] == last[1]), bool(last[0] == 7)
        assert len(steps) == 5 or died or capped
        endings.add((died, capped))
        future, loss = 0 if died else one_step(last, state)[1].item(), 0
        for log_probs, action, value in reversed(steps):
            future = 1 + 0.99 * future  # 2.5 is clipped to 1
            entropy = -(log_probs.exp() * log_probs).sum()
            loss += -log_probs[action] * (future - value.item()) - 0.01 * entropy + 0.25 * (future - value) ** 2
        gradients = torch.autograd.grad(loss, weights)
        norms.append(float(torch.cat([gradient.flatten() for gradient in gradients]).norm()))
        for weight, gradient, square in zip(weights, gradients, squares, strict=True):
            clipped = gradient * min(1, clip / norms[-1])
            square.copy_(0.99 * square + 0.01 * clipped**2)
            weight.data -= 0.01 * (1 - step / 100) * clipped / (square + 0.1).sqrt()
        state = state.detach() * (not (died or capped))
        assert worker.update(segment, step)["loss/total"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-3)
        step += len(steps)
    assert endings >= {(False, False), (True, False), (False, True)}
    assert min(norms) < clip < max(norms)
    torch.testing.assert_close(snapshot(), net.float().state_dict(), atol=1e-4, rtol=1e-3)


def test_the_lstm_equals_torchs():
    ours, theirs, x = layers.LSTM(3, 4), torch.nn.LSTM(3, 4), torch.randn(5, 2, 3)
    theirs.weight_ih_l0, theirs.bias_ih_l0 = ours.input_gates.weight, ours.input_gates.bias
    theirs.weight_hh_l0, theirs.bias_hh_l0.data = ours.state_gates.weight, torch.zeros(16)
    outputs = ours(x, torch.randn(2, 8), F.one_hot(torch.tensor([0, 2]), 5).T.bool())[0]
    torch.testing.assert_close(outputs[:, 0], theirs(x[:, 0])[0])
    torch.testing.assert_close(outputs[2:, 1], theirs(x[2:, 1])[0])


def test_several_games_give_the_mean_of_their_own_losses():
    worker, _ = make_worker(policy="lstm", envs_per_worker=3, t_max=8, gae_lambda=0.7)
    worker.play()
    segment = worker.play()
    assert segment.actions.shape == (8, 3)
    assert segment.starts[1:-1].any()

    def loss(games):
        cut = {name: getattr(segment, name)[:, games] for name in ("obs", "starts", "actions", "rewards")}
        part = segment._replace(**cut, first_state=segment.first_state[games])
        return train_a3c.segment_loss(worker.config, worker.local, part)["loss/total"].item()

    assert loss([0, 1, 2]) == pytest.approx(statistics.mean(loss([game]) for game in range(3)), rel=1e-5)


def test_the_network_has_the_papers_size():
    network = train_a3c.models.A3cPolicy((4, 84, 84), 4, "small", False, None)
    assert sum(weight.numel() for weight in network.parameters()) == 677_429


def test_no_fast_kernels_gives_the_plain_rmsprop_and_the_same_weights(monkeypatch):
    def learned(**settings):
        worker, snapshot = make_worker(**settings)
        for step in range(3):
            worker.update(worker.play(), step)
        return snapshot()

    fused = learned()
    monkeypatch.delattr(torch, "_fused_adagrad_")
    torch.testing.assert_close(learned(fast_kernels=False), fused, atol=1e-7, rtol=1e-6)


CHANGES = [
    ({"encoder": "der"}, {"pad_frames": "off"}),
    ({}, {"env": "toys:Counter-v0", "seed": 2, "envs_per_worker": 2, "t_max": 3, "clip_rewards": "off", "lr": 0.01}),
    ({}, {"policy": "lstm", "encoder": "nature", "whiten_obs": True, "gamma": 0.5, "gae_lambda": 0.5}),
    ({}, {"entropy_weight": 1, "value_weight": 1, "optimiser": "adam", "lr_decay": False, "rmsprop_eps": 1e-3}),
    ({}, {"rmsprop_decay": 0.5, "max_grad_norm": 0.01}),
    ({}, {"rmsprop_decay": 1}),
    ({"optimiser": "adam", "whiten_obs": True}, {"adam_eps": 1, "warmup_steps": 9, "whiten_clip": 1}),
]


@pytest.mark.slow
def test_every_hyperparameter_changes_what_is_learned():
    def learned(**settings):
        worker, snapshot = make_worker(**{"env": "toys:Dots-v0", "total_steps": 20, "warmup_steps": 4} | settings)
        for step in (0, 10):
            worker.update(worker.play(), step)
        return snapshot()

    tried = {name for _, changes in CHANGES for name in changes}
    assert tried == hyperparameters(train_a3c.Config, envs.EnvConfig) - {"init_from", "workers"}
    assert same(learned(), learned())
    for context, changes in CHANGES:
        base = learned(**context)
        assert [name for name, value in changes.items() if same(learned(**context | {name: value}), base)] == []


def test_a_worker_on_another_device_mixes_no_tensors():
    with StrictDevice():
        worker, snapshot = make_worker(torch.device("meta"), env="toys:Dots-v0", policy="lstm", max_episode_steps=3)
        before = copy.deepcopy(snapshot())
        worker.update(worker.play(), 0)
    assert not same(snapshot(), before)


@pytest.mark.slow
def test_only_the_lstm_solves_a_task_that_needs_memory():
    def score(policy):
        task = {"env": "toys:Recall-v0", "envs_per_worker": 16, "t_max": 4, "optimiser": "adam", "lr": 1e-3}
        worker, _ = make_worker(policy=policy, **task)
        for _ in range(80):
            worker.update(worker.play(), 0)
        return statistics.mean(game.score for _ in range(10) for game in worker.play().games)

    assert score("lstm") > 0.9
    assert score("ff") < 0.65


@pytest.mark.slow
def test_several_workers_learn_and_every_evaluation_is_logged_once():
    task = {"env": "toys:Dots-v0", "workers": 2, "envs_per_worker": 8, "optimiser": "adam", "lr": 2e-3, "gamma": 0.3}
    run = train("run", **task, whiten_obs=True, warmup_steps=300, total_steps=8000, eval_steps=2000, eval_games=16)
    steps = [point["step"] for point in points(run) if "eval/mean" in point]
    assert [step // 2000 for step in steps] == [1, 2, 3, 4]
    games = episodes(run, "evaluations.csv")[-16:]
    assert sum(float(game["score"]) for game in games) / sum(int(game["length"]) for game in games) > 0.85 * 3
    assert steps[-1] == latest(run).step
    assert len(set(scores(run)[:20])) > 1


@pytest.mark.slow
def test_a_resumed_run_keeps_its_weights_optimiser_step_and_schedule():
    with stopping_at(1):
        first = latest(train("run", optimiser="adam", total_steps=10**6, t_max=1, lr=1e-5))
    train_a3c.main(["--resume", "run", "--allow-import", "--total-steps", str(2 * first.step), "--log-steps", "1"])
    second, moments = latest("run"), "exp_avg_sq"
    assert second.step == 2 * first.step == second.parts["optimiser"]["state"][0]["step"]  # one update a step
    assert first.parts["optimiser"]["state"][0][moments].any()
    assert all(
        point["optimiser/lr"] == pytest.approx(1e-5 * (1 - point["step"] / second.step)) for point in points("run")
    )
    drift = (second.parts["policy"]["critic.bias"] - first.parts["policy"]["critic.bias"]).item()
    assert drift == pytest.approx(
        first.step * 1e-5 / 4, rel=0.4
    )  # the value climbs at the mean rate of the second half


@pytest.mark.slow
def test_a_worker_that_raises_ends_the_run_with_its_cause_and_a_checkpoint():
    with pytest.raises(RunError, match=r"(?s)worker 0 raised.*the toy broke.*is saved"):
        train("run", env="toys:Broken-v0", t_max=1)
    assert latest("run").step == 2


@pytest.mark.slow
def test_weights_that_have_blown_up_are_not_saved():
    with pytest.raises(RunError, match=r"diverged.*not finite"):
        train("run", lr=1e20)
    assert all(weight.abs().max() < 1 for weight in latest("run").parts["policy"].values())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="looks into /dev/shm")
@pytest.mark.parametrize("fault", ["killed worker", "hung worker", "killed parent"])
def test_nothing_is_left_behind(fault):
    before = set(Path("/dev/shm").iterdir())
    flags = "--env toys:Counter-v0 --workers 2 --log-steps 10 --run-dir run --device cpu --hang-seconds 2"
    parent = start_script("train_a3c.py", *flags.split())
    wait_until(lambda: has_logged("run") or parent.poll() is not None)
    family = psutil.Process(parent.pid).children()
    worker, _ = (process for process in family if "spawn_main" in " ".join(process.cmdline()))
    os.kill(worker.pid, signal.SIGKILL if fault == "killed worker" else signal.SIGSTOP)
    if fault == "killed parent":
        parent.kill()
    output = parent.communicate(timeout=120)[0]
    if fault != "killed parent":
        assert ("was killed by SIGKILL" if fault == "killed worker" else "has hung") in output
        assert parent.returncode == 1
        assert latest("run").step >= points("run")[-1]["step"]
    wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))
    assert set(Path("/dev/shm").iterdir()) <= before


@pytest.mark.slow
def test_the_smoke_preset_logs_what_the_docs_describe_and_can_be_watched(capsys):
    train_a3c.main(["--config", "smoke", "--run-dir", "run", "--env-processes", "1", "--threads", "1"])
    assert undocumented({name for point in points("run") for name in point}) == []
    enjoy.main(["run", "--record", "film.mp4", "--max-seconds", "0.2"])
    assert "Recorded 0.2 seconds" in capsys.readouterr().out


@needs_cuda
def test_a_worker_on_the_gpu_makes_the_cpus_update():
    results = []
    for device in (CPU, torch.device("cuda")):
        worker, snapshot = make_worker(device, env="toys:Dots-v0", policy="lstm")
        worker.update(worker.play(), 0)
        results.append(snapshot())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-2)
