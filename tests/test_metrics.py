"""Adding a metric or a loss term is one line, and that line is right."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import train_rnd
from atarilab.errors import RunError, UsageError
from atarilab.learning import minibatches
from atarilab.learning.means import Means
from atarilab.runs.config import RunConfig
from atarilab.runs.run import Run
from support import points
from test_rnd import collected, gradients

CALLS = st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(-9, 9)), max_size=8)


@given(CALLS, CALLS)
def test_each_key_is_averaged_over_the_calls_that_gave_it_through_a_merge_and_a_save(ours, theirs):
    means, other, restored = Means(), Means(), Means()
    for owner, calls in ((means, ours), (other, theirs)):
        for call in calls:
            owner.add(call)
    restored.load_state_dict(means.state_dict())
    restored.merge(other)
    values = {key: [call[key] for call in ours + theirs if key in call] for key in "abc"}
    assert restored.take() == pytest.approx({key: np.mean(found) for key, found in values.items() if found})
    assert restored.take() == {}


def test_a_metric_may_be_a_batch_a_mask_or_part_of_a_graph():
    weight = torch.tensor([1.0, 3.0], requires_grad=True)
    means = Means()
    means.add({"batch": 2 * weight, "mask": weight > 2, "array": np.arange(3), "none": weight[weight > 9]})
    assert not means.peek()["batch"].requires_grad
    assert means.take() == {"batch": 4, "mask": 0.5, "array": 1}


def test_a_selection_is_averaged_over_its_numbers_and_the_logs_own_names_are_refused():
    means = Means()
    means.add({"selected": torch.tensor([10.0])})
    means.add({"selected": torch.zeros(99)})
    assert means.take() == {"selected": pytest.approx(0.1)}
    with pytest.raises(UsageError, match="mine/step"), Run("rnd", RunConfig(), Path("run"), {}, {}, "cpu") as run:
        run.log({"step": 3})


def test_the_state_of_a_released_checkpoint_loads():
    means = Means()
    means.load_state_dict({"sums": {"a": 6.0}, "count": 2})
    means.add({"a": 0, "b": 1})
    assert means.take() == {"a": 2, "b": 1}


def test_a_diagnostic_that_is_not_finite_is_left_out_but_a_loss_or_a_weight_ends_the_run(capsys):
    network = torch.nn.Linear(1, 1)
    with Run("rnd", RunConfig(), Path("run"), {"net": network}, {"net": {}}, "cpu") as run:
        for value in (math.nan, math.inf, 2.0):
            run.advance(1)
            run.log({"mine/ratio": value, "loss/total": 1.0})
        with pytest.raises(RunError, match="loss/total is nan"):
            run.log({"loss/total": math.nan})
        network.bias.data.fill_(math.nan)
        with pytest.raises(RunError, match="weights of the net"):
            run.log({"mine/ratio": math.nan})
        network.bias.data.zero_()
    assert [point.get("mine/ratio") for point in points("run")] == [None, None, 2]
    assert capsys.readouterr().err.count("mine/ratio is") == 1


@pytest.mark.parametrize("spelling", ["per sample", "mean", "all means"])
def test_a_term_weighs_the_same_however_it_is_spelled_and_however_the_minibatch_is_cut(spelling, monkeypatch):
    expected = gradients(collected(entropy_weight=5))
    monkeypatch.setattr(minibatches, "chunk_size", lambda *_: 20)  # 48 samples: 20, 20 and 8
    agent = collected(entropy_weight=0)

    def with_entropy(agent, batch):
        terms = train_rnd.policy_loss(agent, batch)
        entropy = terms["policy/entropy"] if spelling == "per sample" else terms["policy/entropy"].mean()
        total = terms["loss/total"].mean() if spelling == "all means" else terms["loss/total"]
        return {"loss/total": total - 5 * entropy}

    agent.loss = with_entropy
    torch.testing.assert_close(gradients(agent), expected, atol=1e-6, rtol=1e-4)


def test_the_update_logs_the_mean_of_a_metric_that_only_some_chunks_give(monkeypatch):
    monkeypatch.setattr(minibatches, "chunk_size", lambda *_: 20)
    agent = collected()
    targets = train_rnd.estimate(agent)

    def with_metrics(agent, batch):
        rare = {"mine/rare": torch.tensor(7.0)} if batch.advantages.numel() == 8 else {}
        return train_rnd.policy_loss(agent, batch) | {"mine/advantage": batch.advantages.mean(), **rare}

    agent.loss = with_metrics
    metrics = train_rnd.update(agent, targets, 0)
    assert float(metrics["mine/rare"]) == 7
    assert float(metrics["mine/advantage"]) == pytest.approx(float(targets.advantages.mean()), rel=1e-5)
