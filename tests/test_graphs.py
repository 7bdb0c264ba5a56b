"""Replayed graphs give the numbers of plain calls, with far fewer launches, or step aside."""

import itertools

import pytest
import torch

import train_rnd
from atarilab.learning import graphs
from replaying import Launches, Recorder, like_a_gpu
from support import needs_cuda, same
from test_dqn_training import learner_for, play
from test_rnd import acting

RND = {"env": "toys:Dots-v0", "rollout_steps": 8, "epochs": 2, "minibatches": 2, "lr": 1e-3, "lr_decay": True}
RND |= {"total_steps": 200, "predictor_share": 0.1}


def iterate(actor, steps):
    for step in steps:
        actor.collect()
        metrics = train_rnd.update(actor.agent, train_rnd.estimate(actor.agent), step)
    return {name: float(value) for name, value in metrics.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"policy": "gru", "overlap": True},
        {"shuffle": True, "whiten_obs": True, "normalise_advantages": True, "max_grad_norm": 0.1},
        {"env": "toys:Aim-v0"},
        {"env": "toys:Both-v0", "encoder": "tiny", "bonus_encoder": "tiny"},
    ],
)
def test_rnd_learns_the_same_weights_from_replays(settings, capsys):
    results = []
    for cuda_graph in (False, True):
        with like_a_gpu(), acting(**RND | settings, cuda_graph=cuda_graph) as actor:
            metrics = iterate(actor, range(0, 128, 32))
            assert actor.agent.act.is_replaying == actor.agent.updater.backward.is_replaying == cuda_graph
            results.append([metrics, actor.agent.parameters])
    assert same(*results)
    assert capsys.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"shared_noise": True}, {"head": "iqn", "munchausen": True, "optimiser": "rmsprop"}]
)
def test_dqn_learns_the_same_weights_from_replays(settings):
    results = []
    for cuda_graph in (False, True):
        torch.manual_seed(0)
        with like_a_gpu():
            learner = learner_for(**settings, cuda_graph=cuda_graph)
            play(learner, 70)
            assert learner.agent.update.is_replaying == learner.agent.q_values.is_replaying == cuda_graph
        results.append([learner.means.take(), learner.agent.parameters, learner.replay.state_dict()["columns"]])
    assert same(*results)


def launches(work):
    Launches.count = 0
    with Launches():
        work()
    return Launches.count


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["cnn", "gru"])
def test_the_launches_of_an_rnd_iteration(policy, monkeypatch):
    """With the paper's 128 steps, 4 epochs and 4 minibatches. `pytest -s` shows the counts."""
    monkeypatch.setattr(graphs, "_FIRST_AUDIT", 10**9)
    monkeypatch.setattr(graphs, "_EAGER_CALLS", 1)
    sizes = {"env": "toys:Dots-v0", "rollout_steps": 128, "max_episode_steps": 0, "minibatches": 4, "policy": policy}
    counts = {}
    for cuda_graph in (False, True):
        with like_a_gpu(), acting(**sizes, heads="residual", epochs=1, cuda_graph=cuda_graph) as actor:
            actor.collect()
            targets = train_rnd.estimate(actor.agent)
            if cuda_graph:
                train_rnd.update(actor.agent, targets, 0)
            in_epoch = launches(lambda actor=actor, targets=targets: train_rnd.update(actor.agent, targets, 0))
            counts[cuda_graph] = launches(actor.collect), 4 * in_epoch
    print(policy, "collecting, updating:", counts)
    assert counts[True][0] < counts[False][0] / 2
    assert counts[True][1] < min(2500, counts[False][1] / 1.5)


@pytest.mark.slow
def test_the_launches_of_four_dqn_steps_and_their_update():
    counts = {}
    for cuda_graph in (False, True):
        with like_a_gpu():
            learner = learner_for(num_envs=1, encoder="nature", cuda_graph=cuda_graph)
            play(learner, 40)

            def four_steps(learner=learner):
                for step in range(40, 44):
                    actions = learner.act(step)
                    learner.learn(step)
                    learner.store(actions)

            counts[cuda_graph] = launches(four_steps)
    print("rainbow:", counts)
    assert counts[True] < min(60, counts[False] / 10)


def outputs(function, count=40, recorder=Recorder):
    with like_a_gpu(recorder):
        captured = graphs.Captured(function, "my step")
        return [float(captured(torch.tensor([float(x)]))) for x in range(count)], captured


def test_a_function_that_reads_back_is_never_captured(capsys):
    found, captured = outputs(lambda x: x + 1 if x > 5 else -x)
    assert found == [x + 1 if x > 5 else -x for x in range(40)]
    assert not captured.is_replaying
    assert "my step runs without a CUDA graph from here on, as it reads a result back" in capsys.readouterr().err


def test_a_python_value_that_changes_is_noticed_and_said(capsys):
    weight = [1.0]
    with like_a_gpu():
        captured = graphs.Captured(lambda x: weight[0] * x)
        for call in itertools.count():
            weight[0] = 1.0 if call < 10 else 2.0
            if float(captured(torch.ones(1))) == 2:
                break
    assert call == 31
    assert not captured.is_replaying
    assert "depends on a Python value that changes" in capsys.readouterr().err


def test_a_tensor_that_is_rebound_is_noticed_inside_the_function_and_outside(capsys):
    state = {"average": torch.zeros(1), "target": torch.ones(1)}

    def averaging(x):
        state["average"] = 0.5 * state["average"] + x
        return state["average"]

    found, captured = outputs(averaging, 6)
    assert found == [0, 1, 2.5, 4.25, 6.125, 8.0625]
    assert not captured.is_replaying
    with like_a_gpu():
        captured = graphs.Captured(lambda x: state["target"] * x)
        for call in range(33):
            state["target"] = torch.full([1], 2.0) if call == 10 else state["target"]
            last = captured(torch.ones(1))
    assert (float(last), captured.is_replaying) == (2, False)
    assert capsys.readouterr().err.count("replaced by a new one") == 2


def assign_by_mask(x):
    pair = x.repeat(2)
    pair[pair >= 0] = 2 * pair
    return pair.sum()


@pytest.mark.parametrize("function", [lambda x: x + x.new_tensor([1.0]), lambda x: x[x >= 0], assign_by_mask])
def test_host_data_and_masks_are_obstacles(function):
    assert not outputs(function, 5)[1].is_replaying


def test_a_capture_that_fails_falls_back_with_a_note(capsys):
    class Failing(Recorder):
        def capture(self, work):
            raise RuntimeError("operation not permitted when stream is capturing")

    assert outputs(lambda x: 2 * x, 6, Failing)[0] == [0, 2, 4, 6, 8, 10]
    assert capsys.readouterr().err.count("its capture failed: operation not permitted") == 1


@pytest.mark.parametrize("shapes", [4, 5])
def test_each_shape_has_its_own_graph_up_to_a_limit(shapes, capsys):
    with like_a_gpu():
        captured = graphs.Captured(lambda x: x.sum())
        found = [float(captured(torch.full([size + 1], x))) for x in range(6) for size in range(shapes)]
        assert found == [(size + 1) * x for x in range(6) for size in range(shapes)]
        assert captured.is_replaying == (shapes == 4)
    assert ("shapes of its inputs vary" in capsys.readouterr().err) == (shapes == 5)


@needs_cuda
@pytest.mark.parametrize("settings", [{"policy": "gru"}, {"bf16": True}, {"shuffle": True, "max_grad_norm": 0.1}])
def test_real_graphs_are_captured_and_give_the_plain_numbers(settings):
    results = []
    for cuda_graph in (False, True):
        with acting(torch.device("cuda"), overlap=True, **RND | settings, cuda_graph=cuda_graph) as actor:
            results.append(iterate(actor, range(0, 96, 32)))
            assert actor.agent.act.is_replaying == actor.agent.updater.backward.is_replaying == cuda_graph
    assert results[1] == pytest.approx(results[0], rel=5e-2, abs=1e-3)
