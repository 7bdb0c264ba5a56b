"""atarilab.load and atarilab.train."""

import json
import os
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import atarilab
import models
from atarilab import launcher
from atarilab.errors import UsageError
from support import ROOT, assert_same_run, latest, points

QUICK = {"env": "CartPole-v1", "threads": 1, "env_processes": 1, "device": "cpu"}
PPO = {**QUICK, "bonus": "none", "num_envs": 4, "rollout_steps": 4, "epochs": 1, "minibatches": 1, "heads": "linear"}
PQN = {**QUICK, "num_envs": 2, "hidden": 8, "minibatches": 1, "total_steps": 64, "eval_steps": 0}


@pytest.fixture(autouse=True)
def launcher_left_as_it_was(monkeypatch):
    monkeypatch.setattr(launcher, "_own_script_runner", "")
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pong-ppo", "pong-a3c.pt", Path("pretrained/freeway-rainbow.pt"), "montezuma-route"])
def test_a_shipped_agent_takes_one_observation_or_a_batch(name):
    random_state = torch.get_rng_state()
    agent = atarilab.load(name)
    assert torch.get_rng_state().equal(random_state)
    with agent.make_env(max_episode_steps="1k") as env:
        assert (env.config.sticky_prob, env.config.max_episode_steps) == (agent.config["sticky_prob"], 1000)
        batch = np.stack([env.reset(seed=0)[0], env.step(1)[0]])
        assert env.action_space.contains(agent.act(batch[0]))
    assert agent.act(batch, deterministic=True).tolist() == [agent.act(obs, deterministic=True) for obs in batch]
    np.testing.assert_allclose(agent.values(batch)[1], agent.values(batch[1]), atol=1e-4)
    assert agent.features(batch).shape == (2, agent.network.encoder.num_features)
    assert agent.features(batch[0], layer="encoder.layers.0").ndim == 3
    pixels = torch.tensor(batch[1], dtype=torch.float32, requires_grad=True)
    values = agent.values(pixels)
    np.testing.assert_allclose(values.detach(), agent.values(batch[1]), atol=1e-4)
    values.sum().backward()
    assert pixels.grad.any()
    if isinstance(agent.network, models.QNetwork):
        assert agent.act(batch[1], deterministic=True) == values.argmax()


@pytest.mark.slow
def test_a_recurrent_agent_remembers_what_it_acted_on_until_an_episode_starts():
    agent = atarilab.load(atarilab.train("rnd", **PPO, policy="gru", total_steps=16))
    obs = torch.randn(4, 2, 4)
    starts = torch.tensor([[1, 1], [0, 0], [1, 0], [0, 0]]).bool()
    expected = agent.network(obs, torch.zeros(2, agent.network.state_size), starts).values.detach()
    for t in range(4):
        memory = agent.features(obs[t], starts[t], layer="gru")
        torch.testing.assert_close(agent.network.critic(memory), expected[t])
        np.testing.assert_allclose(agent.values(obs[t].numpy(), starts[t]), expected[t], atol=1e-6)
        agent.act(obs[t], starts[t])
    agent.reset()
    torch.testing.assert_close(agent.values(obs[0]), expected[0])


def test_continuous_actions_are_vectors_and_a_seed_repeats_them():
    agent = atarilab.load(atarilab.train(**PPO | {"env": "Pendulum-v1"}, total_steps=16))
    obs = [1.0, 0.0, 0.5]
    first = agent.act(obs)
    assert first.shape == (1,)
    assert agent.act(obs) != first
    assert agent.act(obs, deterministic=True) == agent.act(obs, deterministic=True)
    agent.reset(seed=0)
    assert agent.act(obs) == first


@pytest.mark.slow
def test_a_users_script_trains_and_its_network_loads_with_consent():
    run = atarilab.train(ROOT / "examples" / "train_pqn.py", **PQN, lr_decay=True)
    assert latest(run).config["lr_decay"]
    with pytest.raises(UsageError, match="If you trust it: allow_import=True"):
        atarilab.load(run)
    agent = atarilab.load(str(run), allow_import=True)
    obs = agent.make_env().reset(seed=0)[0]
    assert agent.act(obs, deterministic=True) == agent.values(obs).argmax()
    np.testing.assert_allclose(agent.values(obs), agent.network.head(agent.features(torch.tensor(obs))).detach())


@pytest.mark.slow
def test_what_a_users_network_lacks_is_named():
    script = (ROOT / "examples" / "train_pqn.py").read_text().replace("self.encoder", "self.body")
    script = script.replace("def player(self, config", "def unused(self, config")
    Path("train_bare.py").write_text(script.replace("evaluation.evaluate_if_due(run, agent.player, factory)", "pass"))
    agent = atarilab.load(atarilab.train("train_bare.py", **PQN), allow_import=True)
    with pytest.raises(UsageError, match=r"QNetwork does not say how it plays\. Give it a player"):
        agent.act(np.zeros(4))
    with pytest.raises(UsageError, match=r"no layer 'encoder'.* one of body, head"):
        agent.features(np.zeros(4))
    assert agent.features(np.zeros(4), layer="body").shape == (8,)


def test_bad_input_names_the_fix():
    agent = atarilab.load("pong-ppo")
    obs = np.zeros(agent.obs_shape, np.uint8)
    for call, fix in [
        (lambda: atarilab.load("pong-pop"), "Did you mean pong-ppo"),
        (lambda: atarilab.load("pong-ppo", best=True), "Drop best=True"),
        (lambda: agent.act(np.zeros((210, 160, 3))), r"not \(210, 160, 3\)\. Its make_env"),
        (lambda: agent.act((obs, {})), "Pass its first item"),
        (lambda: agent.act(obs, [True, False]), "starts must be"),
        (lambda: agent.make_env(sticky=0), "Did you mean sticky_prob"),
        (lambda: atarilab.train("rdn"), "Name rnd, dqn"),
        (lambda: atarilab.train("rnd", total_steps="lots"), "not a whole number"),
        (lambda: atarilab.train("dqn", config="dre"), "neither a file nor a preset"),
        (lambda: atarilab.train("rnd", stop=1000), "stop must be a function"),
    ]:
        with pytest.raises(UsageError, match=fix):
            call()


@pytest.mark.slow
def test_a_run_that_its_caller_stops_goes_on_as_an_unbroken_one():
    settings = {**PPO, "config": "control", "total_steps": "0.096k"}
    atarilab.train("rnd", **settings, run_dir="unbroken")
    seen = []

    def stop(point):
        seen.append(point)
        return point["step"] >= 32

    run = atarilab.train("train_rnd.py", **settings, run_dir=Path("stopped"), stop=stop)
    assert (run, latest(run).step) == (Path("stopped"), 32)
    assert seen[-1].items() >= points(run)[-1].items()
    with pytest.raises(KeyError, match="no such metric"):
        atarilab.train(resume=run, stop=lambda point: point["no such metric"])
    assert latest(run).step == 48
    with pytest.raises(KeyboardInterrupt):
        atarilab.train(resume=run, stop=lambda _: signal.raise_signal(signal.SIGINT))
    assert latest(run).step == 64
    event = threading.Event()
    event.set()
    assert latest(atarilab.train(resume=run, stop=event)).step == 64
    atarilab.train(resume="stopped")
    assert_same_run("unbroken", "stopped")


def test_a_module_of_the_users_keeps_its_name(monkeypatch):
    theirs = types.ModuleType("models")
    monkeypatch.setitem(sys.modules, "models", theirs)
    assert type(atarilab.load("pong-ppo").network).__name__ == "PpoPolicy"
    assert sys.modules["models"] is theirs


@pytest.mark.slow
def test_a_plain_script_beside_its_own_utils_trains_with_workers():
    Path("utils.py").write_text("MINE = True")
    Path("experiment.py").write_text(
        "import sys, atarilab\n"
        "assert 'torch' not in sys.modules\n"
        "stop = lambda point: True\n"
        "run = atarilab.train('a3c', env='CartPole-v1', workers=1, log_steps=20, stop=stop, run_dir='run')\n"
        "assert atarilab.load(run).step >= 20\n"
        "import utils\n"
        "assert utils.MINE\n"
    )
    subprocess.run([sys.executable, "experiment.py"], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert 20 <= latest("run").step < latest("run").config["total_steps"]


@pytest.mark.slow
def test_the_notebook_draws_what_the_agent_attends_to():
    cells = json.loads((ROOT / "examples" / "saliency.ipynb").read_text())["cells"]
    names = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            assert not cell["outputs"]
            exec("".join(cell["source"]), names)
    names["figure"].savefig("saliency.png")
    plt.close(names["figure"])
    heat_maps = [axes.images[1].get_array() for axes in names["figure"].axes]
    assert len(heat_maps) == 8
    assert all(heat.max() > 3 * heat.mean() > 0 for heat in heat_maps)
