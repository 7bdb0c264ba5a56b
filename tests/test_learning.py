"""The mathematics, against hand-worked numbers and naive float64 loops."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atarilab.exploration import selection
from atarilab.learning import (
    distributions,
    layers,
    minibatches,
    normalisers,
    optimisers,
    policy_losses,
    returns,
    schedules,
)

seeds = st.integers(0, 2**31)


def test_advantages_by_hand():
    # deltas: 1 + 0.5*2 - 1 = 1, then 0 - 2 = -2 (the episode ends), then 3 + 0.5*8 - 4 = 3
    rewards, discounts, values = torch.tensor([1.0, 0, 3]), torch.tensor([0.5, 0, 0.5]), torch.tensor([1.0, 2, 4, 8])
    assert returns.advantages(rewards, discounts, values, 0.5).tolist() == [0.5, -2, 3]


@given(seeds, st.integers(1, 9), st.floats(0, 1))
def test_advantages_are_the_discounted_sum_of_errors(seed, steps, lam):
    random = np.random.default_rng(seed)
    rewards, values = random.normal(size=(steps, 3)), random.normal(size=(steps + 1, 3))
    discounts = 0.9 * (random.random((steps, 3)) > 0.3)
    errors = rewards + discounts * values[1:] - values[:-1]
    expected = [sum(np.prod(lam * discounts[t:k], 0) * errors[k] for k in range(t, steps)) for t in range(steps)]
    found = returns.advantages(*map(torch.tensor, (rewards, discounts, values)), lam)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_explained_variance():
    targets = torch.tensor([0.0, 2.0])
    assert [float(returns.explained_variance(scale * targets, targets)) for scale in (1, 0.5, 0, -1)] == [
        1,
        0.75,
        0,
        -3,
    ]
    assert returns.explained_variance(targets, torch.ones(2)) == 0


def test_ppo_by_hand():
    new = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.05]).log().requires_grad_()
    terms = policy_losses.ppo(new, torch.zeros(5), torch.tensor([2.0, -2, 2, -2, 2]), clip=0.1)
    assert terms.loss.tolist() == pytest.approx([-2.2, 3, -1, 1.8, -2.1])
    assert terms.clipped.tolist() == [1, 1, 1, 1, 0]
    assert terms.kl[0] == pytest.approx(0.5 - math.log(1.5))
    terms.loss.sum().backward()
    assert new.grad.tolist() == pytest.approx([0, 3, -1, 0, -2.1])
    assert distributions.Categorical(torch.tensor([0.5, 0.25, 0.25]).log()).entropy() == pytest.approx(
        1.5 * math.log(2)
    )


@given(seeds, st.lists(st.integers(1, 700), min_size=1, max_size=4))
def test_running_moments_equal_those_of_all_the_data_and_the_prior(seed, sizes):
    batches = [np.random.default_rng([seed, i]).normal(50, 3, (size, 2)) for i, size in enumerate(sizes)]
    moments = normalisers.RunningMoments((2,))
    for batch in batches:
        moments.update(torch.tensor(batch))
    data, count = np.concatenate(batches), sum(sizes) + 1e-4
    mean = data.sum(0) / count
    np.testing.assert_allclose(moments.mean, mean, rtol=1e-12)
    np.testing.assert_allclose(moments.var, (((data - mean) ** 2).sum(0) + 1e-4 * (1 + mean**2)) / count, rtol=1e-9)


def test_whitening_follows_the_newest_frame_and_saturates_where_nothing_changed_before():
    obs_normaliser = normalisers.ObsNormaliser((1, 1, 2), clip=5)
    obs_normaliser.observe(torch.tensor([[[[0, 0]], [[10, 200]]], [[[0, 0]], [[30, 200]]]] * 50_000, dtype=torch.uint8))
    whitened = obs_normaliser(torch.tensor([[[[40, 200]], [[15, 201]]]], dtype=torch.uint8))
    assert whitened.flatten().tolist() == pytest.approx([2, 0, -0.5, 5], abs=1e-3)


def test_the_return_filter_runs_along_time_and_on_across_rollouts():
    scaler = normalisers.ReturnScaler(num_envs=2, gamma=0.5)
    rewards = torch.tensor([[4.0, 8], [2, 0], [0, 4]])
    sums = [4, 8, 4, 4, 2, 6]
    np.testing.assert_allclose(scaler(rewards), rewards / np.std(sums), rtol=1e-3)
    np.testing.assert_allclose(scaler(torch.tensor([[1.0, 1]])), [[1 / np.std([*sums, 2, 4])] * 2], rtol=1e-3)


def test_the_gru_follows_its_equations_and_forgets_at_an_episodes_start():
    gru = layers.GRU(3, 4).double().requires_grad_(False)
    x, first, starts = torch.randn(6, 2, 3).double(), torch.randn(2, 4).double(), torch.rand(6, 2) < 0.3
    outputs, last = gru(x, first, starts)
    assert starts.any()
    for env in range(2):
        h = first[env]
        for t in range(6):
            h = 0 * h if starts[t, env] else h
            m, r = gru.gates(torch.cat([h, x[t, env]])).sigmoid().split(4)
            h = m * h + (1 - m) * gru.candidate(torch.cat([r * h, x[t, env]])).tanh()
            torch.testing.assert_close(outputs[t, env], h)
        torch.testing.assert_close(last[env], h)


@given(st.integers(1, 6), st.integers(1, 3), st.integers(1, 4), st.booleans(), st.booleans())
def test_an_epoch_uses_every_sample_once_and_keeps_sequences_whole(steps, per_batch, count, shuffle, recurrent):
    num_envs = per_batch * count
    plan = minibatches.plan(steps, num_envs, count, shuffle, recurrent)
    assert len(plan) == count
    assert sorted(plan.flatten().tolist()) == list(range(steps * num_envs))
    if recurrent:
        assert (plan[:, 0] < num_envs).all()
        assert (plan.diff(dim=1) == num_envs).all()


def test_sampling_matches_the_probabilities():
    probs = torch.tensor([0.0, 0.2, 0.0, 0.5, 0.3])
    drawn = selection.sample(probs.expand(1000, 5), (torch.arange(1000) + 0.5) / 1000)
    assert drawn.bincount().tolist() == [0, 200, 0, 500, 300]
    assert selection.sample(probs, torch.tensor(0.0)) == 1


def test_gradient_clipping():
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([3.0, 4.0])
    assert optimisers.clip_gradients([weight], 0) == 5
    assert optimisers.clip_gradients([weight], 1) == 5
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8])


def test_the_gradient_s_norm_is_that_of_float64_for_large_and_channels_last_weights():
    weights = [torch.nn.Parameter(torch.zeros(shape)) for shape in [(512, 3136), (8, 4, 3, 3), (), (5,)]]
    for weight in weights[:-1]:  # the last has no gradient
        weight.grad = torch.randn_like(weight)
    weights[1].grad = 300 * weights[1].grad.contiguous(memory_format=torch.channels_last)
    expected = sum(weight.grad.double().square().sum() for weight in weights[:-1]).sqrt()
    assert optimisers.clip_gradients(weights, 0).item() == pytest.approx(expected.item(), rel=1e-5)


def test_linear_schedule():
    assert [schedules.linear(1, 0.5, step, 10) for step in (-3, 0, 5, 10, 99)] == [1, 1, 0.75, 0.5, 0.5]
