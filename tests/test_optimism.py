"""OPIQ and its baselines in train_dqn.py."""

import collections
import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import envs
import evaluate
import models
import train_dqn
from atarilab.environments.games import Game
from atarilab.environments.vector import VectorEnv
from atarilab.exploration import selection
from atarilab.learning.replay import Batch
from atarilab.runs import checkpoints
from support import CPU, latest, points, refusal, same, undocumented

PLAIN = {"head": "q", "huber": 0, "double": False, "dueling": False, "noisy": False, "prioritised": False}
PLAIN |= {"hidden": 8, "gamma": 0.9, "replay_size": 999, "batch_size": 4, "learning_starts": 10, "hash_bits": 256}
QUICK = ["--threads", "1", "--env-processes", "1", "--device", "cpu", "--run-dir", "run"]


def played(steps, **settings):
    """A learner, and each step of its one environment as (obs, action, reward, next obs, terminated, ended, slot)."""
    torch.manual_seed(0)
    config = train_dqn.Config(**PLAIN | settings)
    vector_env = VectorEnv(envs.factory(config.env, config), 1, 1)
    agent = train_dqn.Agent(config, vector_env.obs_shape, vector_env.num_actions, CPU)
    learner, history = (
        train_dqn.Learner(agent, vector_env, train_dqn.make_replay(config, vector_env.obs_shape, CPU)[0]),
        [],
    )
    receive = vector_env.receive

    def recording(group):
        result = receive(group)
        ended = result.terminated[0] or result.truncated[0]
        history[-1][2:2] = (
            float(result.rewards[0]),
            (result.final_obs if ended else result.obs)[0].copy(),
            result.terminated[0],
            ended,
        )
        return result

    vector_env.receive = recording
    for step in range(steps):
        actions = learner.act(step)
        history.append([vector_env.obs[0].copy(), int(actions[0]), int(learner.replay.newest()[0])])
        learner.learn(step)
        learner.store(actions)
    return learner, history


@pytest.mark.parametrize("env", ["toys:Gamble-v0", "toys:Lock-v0"])
@pytest.mark.parametrize("per", ["action", "state"])
def test_the_loss_equals_opiqs_rule_with_todays_counts(env, per):
    hope = 3 * (per == "action")
    settings = {"bonus_scale": 0.4, "optimism_bootstrap": hope, "optimism_decay": 0.5, "monte_carlo": 0.2}
    learner, history = played(
        60, env=env, bonus="simhash", bonus_per=per, max_episode_steps=7, subtract_reward=0.1, **settings
    )

    def pair(obs, action, next_obs):
        return (obs.tobytes(), action) if per == "action" else next_obs.tobytes()

    counts, agent = collections.Counter(pair(obs, action, then) for obs, action, _, then, *_ in history), learner.agent
    slots = np.array([slot for *_, slot in history[:-2]])
    losses = train_dqn.q_loss(agent, learner.explorer.add_to(learner.replay.batch(slots, 1, CPU), slots))[0].loss
    for t, loss in enumerate(losses):
        end = next((k for k in range(t, 60) if history[k][5]), None)
        window = history[t : min(t + 3, 60 if end is None else end + 1)]
        y = sum(
            0.9**k * (r - 0.1 + 0.4 / counts[pair(s, a, then)] ** 0.5) for k, (s, a, r, then, *_) in enumerate(window)
        )
        last, terminated = window[-1][3:5]
        q = agent.target(torch.tensor(last)[None]).q[0].tolist()
        y += (
            0
            if terminated
            else 0.9 ** len(window) * max(q[b] + hope / (counts[last.tobytes(), b] + 1) ** 0.5 for b in (0, 1))
        )
        outcome = 0 if end is None else sum(0.9 ** (k - t) * (history[k][2] - 0.1) for k in range(t, end + 1))
        predicted = agent.online(torch.tensor(history[t][0])[None]).q[0, history[t][1]].item()
        assert loss.item() == pytest.approx((0.8 * y + 0.2 * outcome - predicted) ** 2, rel=1e-3, abs=1e-6)


@pytest.mark.slow
def test_optimistic_acting_takes_the_least_tried_action_and_so_opens_the_lock():
    settings = {"env": "toys:Lock-v0", "bonus": "simhash", "learning_starts": 999, "epsilon_schedule": "none"}
    counts = collections.Counter()
    for obs, action, *_ in played(40, **settings, optimism_action=1e6)[1]:
        assert counts[obs.tobytes(), action] <= counts[obs.tobytes(), 1 - action]
        counts[obs.tobytes(), action] += 1

    def depth(**more):
        faster = {"learning_starts": 16, "steps_per_update": 2, "batch_size": 16, "target_steps": 16, "lr": 2e-3}
        return max(obs.argmax() for obs, *_ in played(1200, **settings | faster | more, max_episode_steps=40)[1])

    assert (
        depth(optimism_action=1, optimism_bootstrap=1, optimism_decay=0.5)
        >= 12
        > depth(bonus="none", epsilon_schedule="linear")
    )


@pytest.mark.slow
def test_every_setting_of_the_bonus_in_replay_changes_what_is_learned():
    def learned(**settings):
        base = {"env": "toys:Lock-v0", "bonus_features": 8, "bonus_batch": 4, "epsilon_schedule": "none", "lr": 0.01}
        return played(30, **base | settings)[0].agent.online.state_dict()

    changes = {
        "rnd": {
            "bonus_scale": 0.5,
            "normalise_bonus": "off",
            "bonus_batch": 7,
            "bonus_lr": 0.1,
            "whiten_bonus": False,
            "bonus_per": "action",
        },
        "simhash": {"optimism_action": 9, "optimism_bootstrap": 9, "normalise_bonus": "on"},
        "dora": {"dora_action": 1e4},
    }
    for bonus, some in changes.items():
        base = learned(bonus=bonus)
        assert [name for name, value in some.items() if same(learned(bonus=bonus, **{name: value}), base)] == []


@pytest.mark.parametrize("head", ["q", "qr", "iqn", "c51"])
def test_optimism_and_bootstrapped_heads_compose_with_all_of_rainbow(head):
    rainbow = {"head": head, "huber": 1, "double": True, "dueling": True, "noisy": True, "prioritised": True}
    extras = {"bonus": "simhash", "optimism_action": 1, "optimism_bootstrap": 1, "monte_carlo": 0.1, "munchausen": True}
    learner = played(
        30, env="toys:Gamble-v0", quantiles=3, bootstrap_heads=3, prior_scale=int(head != "c51"), **rainbow | extras
    )[0]
    assert learner.updates == 5
    assert all(weight.grad.any() and weight.isfinite().all() for weight in learner.agent.parameters)
    player = models.players.QPlayer(learner.agent.online.eval(), CPU, 0)
    assert player.act(np.eye(3, dtype=np.float32), np.ones(3, bool), np.random.default_rng(0)).preferences.shape == (
        3,
        2,
    )


@pytest.mark.parametrize("shared", [False, True])
def test_each_head_fits_its_own_target_with_its_frozen_prior_and_the_trunk_gets_the_mean_gradient(shared):
    settings = {"bootstrap_heads": 3, "prior_scale": 2, "max_grad_norm": 0, "shared_hidden": shared}
    agent = train_dqn.Agent(train_dqn.Config(**PLAIN, **settings), (4,), 2, CPU)
    batch = Batch(
        torch.randn(5, 4),
        torch.tensor([0, 1, 1, 0, 1]),
        torch.randn(5),
        torch.rand(5),
        torch.randn(5, 4),
        torch.ones(5),
    )
    net = copy.deepcopy(agent.online).double()

    def own(network, obs, k):
        features = network.encoder(obs.double())
        return network.advantage[k](network.shared(features) if shared else features)[..., 0]

    def q(obs, k):
        return own(net, obs, k) + 2 * own(net.prior, obs, k)

    targets = [batch.returns + batch.discounts * q(batch.next_obs, k).amax(1).detach() for k in range(3)]
    sum((targets[k] - q(batch.obs, k)[range(5), batch.actions]).square().mean() for k in range(3)).backward()
    agent.update(*batch)
    for (name, found), expected in zip(agent.online.named_parameters(), net.parameters(), strict=True):
        if name.startswith("prior"):
            assert found.grad is None
            assert torch.equal(found.double(), expected)
        else:
            torch.testing.assert_close(found.grad, expected.grad.float() / (1 if name.startswith("advantage") else 3))


def test_an_episode_follows_one_head_and_evaluation_votes():
    settings = {"env": "toys:Lock-v0", "bootstrap_heads": 8, "prior_scale": 50, "epsilon_schedule": "none"}
    learner, history = played(120, **settings, learning_starts=999, max_episode_steps=6)
    choices = learner.agent.online.by_member(
        learner.agent.online(torch.tensor(np.array([h[0] for h in history]))).q
    ).argmax(2)
    followed = (choices == torch.tensor([h[1] for h in history])).view(8, 20, 6).all(2)
    assert followed.any(0).all()
    assert not followed.all(1).any()
    q = np.array([[[9, 0, 0], [1, 0, 0]], [[0, 1, 0], [0, 1, 0]], [[0, 1, 0], [0, 0, 1]]])
    votes = np.array([selection.vote(q, np.random.default_rng(seed)) for seed in range(30)])
    assert (set(votes[:, 0]), set(votes[:, 1])) == ({1}, {0, 1, 2})


@pytest.mark.parametrize("dueling", [False, True])
def test_the_start_bias_is_where_q_starts(dueling):
    agent = train_dqn.Agent(train_dqn.Config(**PLAIN | {"dueling": dueling}, start_bias=7), (4,), 2, CPU)
    assert (agent.target(torch.randn(9, 4)).q - 7).abs().max() < 1


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--eval-optimism", "--no-eval-optimism"])
def test_the_maze_is_mapped_and_evaluated_with_or_without_optimism(flag, monkeypatch):
    sizes = "--total-steps 120 --eval-steps 120 --max-episode-steps 40 --batch-size 4 --bloom-size 9999"
    train_dqn.main(["--config", "opiq-maze", *QUICK, *sizes.split(), flag])
    maps, last = np.load("run/maps/step120.npz"), points("run")[-1]
    np.testing.assert_array_equal(maps["counts"], maps["visits"])
    assert (np.nansum(maps["visits"]), np.isfinite(maps["q"]).sum()) == (120, 340 * 4)
    np.testing.assert_allclose(maps["acting_q"], maps["q"] + 100 / (maps["counts"] + 1) ** 2, rtol=1e-5)
    assert last["visits/state_actions"] == (maps["visits"] > 0).sum() == last["bonus/distinct"]
    assert undocumented(last) == []
    assert Path("run/maps/step120.png").stat().st_size
    assert EventAccumulator("run").Reload().Tags()["images"] == ["maps/maze"]
    options = [evaluate.Options("run", 1, optimism=switch, device="cpu") for switch in ("on", "off")]
    titles = []
    monkeypatch.setattr(
        evaluate.evaluation,
        "play",
        lambda player, *_, **__: (
            titles.append(player.act(obs, None, np.random.default_rng(0)).title) or [Game(0, 1, False)]
        ),
    )
    obs = envs.make_env("atarilab/Maze-v0").reset(seed=0)[0][None]
    for chosen in options:
        evaluate.evaluate(chosen)
    assert titles == ["Q-values with optimism", "Q-values"]
    for checkpoint in (latest("run"), checkpoints.locate(Path("run"), best=True)[0]):
        decision = models.load_player(checkpoint, CPU).act(obs, np.ones(1, bool), np.random.default_rng(0))
        np.testing.assert_allclose(decision.preferences[0], maps["q" if "no" in flag else "acting_q"][1, 1], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--optimism-action 1", "--bonus none has none"),
        ("--optimism-bootstrap 1 --bonus rnd", "--bonus rnd has none"),
        ("--optimism-action 1 --bonus simhash --bonus-per state", "--bonus-per action"),
        ("--dora-action 1 --bonus simhash", "--bonus dora"),
        ("--eval-optimism", "nothing to add"),
        ("--prior-scale 1", "c51"),
        ("--head qr --huber 0", "cannot fit quantiles"),
        ("--env toys:Aim-v0", "continuous (Box) actions"),
    ],
)
def test_combinations_that_mean_nothing_are_refused_with_the_reason(flags, words, capsys):
    assert words in refusal(train_dqn.main, f"--env toys:Lock-v0 --total-steps 1 {flags}".split(), capsys)
    assert not Path("runs").exists()
