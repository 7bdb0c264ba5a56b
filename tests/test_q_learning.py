"""The DQN family's layers, targets and losses, against naive float64 loops."""

import copy
import itertools
import math
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree

import models
import train_dqn
from atarilab.learning import layers, optimisers, q_losses
from atarilab.learning.replay import Batch
from support import CPU, StrictDevice, assert_each_close, compiling_whole, needs_cuda

HEADS = ["q", "c51", "qr", "iqn"]
SMALL = {"hidden": 8, "atoms": 7, "v_min": -3, "v_max": 3, "quantiles": 5, "huber": 0.7, "munchausen_temperature": 0.3}


def make_agent(device=CPU, obs_shape=(4,), **settings):
    torch.manual_seed(0)
    return train_dqn.Agent(train_dqn.Config(**SMALL | settings), obs_shape, 3, device)


def make_batch(obs_shape=(4,)):
    obs = 3 * torch.randn(2, 6, 4) if obs_shape == (4,) else torch.randint(255, (2, 6, *obs_shape), dtype=torch.uint8)
    returns, discounts = torch.tensor([0, 1, -9, 9, 0.3, -0.4]), torch.tensor([0, 1, 0.5, 0.5, 0.9, 0.81])
    return Batch(obs[0], torch.tensor([0, 1, 2, 2, 1, 0]), returns, discounts, obs[1], torch.rand(6))


def huber(error, k):
    return error**2 / 2 if abs(error) <= k else k * (abs(error) - k / 2)


def naive_loss(config, action, reward, discount, now, future, judge, at_start):
    """One transition. Each estimate is (outputs [A, N], taus [N])."""
    support = np.linspace(config.v_min, config.v_max, config.atoms)

    def q(estimate):
        return np.exp(estimate[0]) @ support if config.head == "c51" else estimate[0].mean(1)

    policy, bonus = np.eye(3)[q(judge).argmax()], np.zeros(3)
    if config.munchausen:
        t = config.munchausen_temperature
        policy = np.exp(q(judge) / t) / np.exp(q(judge) / t).sum()
        bonus = -t * np.log(policy)
        taken = t * math.log(np.exp(q(at_start) / t)[action] / np.exp(q(at_start) / t).sum())
        reward += 0.9 * max(taken, -config.munchausen_clip)
    predicted = now[0][action]
    if config.head == "c51":
        mass = np.zeros(config.atoms)
        for b, j, i in itertools.product(range(3), range(config.atoms), range(config.atoms)):
            landing = np.clip(reward + discount * (support[j] + policy @ bonus), config.v_min, config.v_max)
            mass[i] += (
                policy[b] * math.exp(future[0][b, j]) * max(0, 1 - abs(landing - support[i]) / np.diff(support)[0])
            )
        return (-mass @ predicted,) * 2
    targets = reward + discount * sum(policy[b] * (future[0][b] + bonus[b]) for b in range(3))
    if config.head == "q":
        return huber(targets[0] - predicted[0], config.huber), abs(targets[0] - predicted[0])
    pairs = [(target - z, tau) for z, tau in zip(predicted, now[1], strict=True) for target in targets]
    loss = sum(abs(tau - (u < 0)) * huber(u, config.huber) / config.huber for u, tau in pairs) / len(targets)
    return loss, np.mean([abs(u) for u, _ in pairs])


@pytest.mark.parametrize("munchausen", [None, "target", "online"])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_each_loss_equals_a_naive_float64_one(head, double, munchausen):
    soft = {"munchausen": True, "munchausen_network": munchausen, "munchausen_clip": 0.5} if munchausen else {}
    agent, batch = make_agent(head=head, double=double, **soft), make_batch()
    for weight in (*agent.online.parameters(), *agent.target.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    online, target = agent.online, agent.target
    torch.manual_seed(1)
    fit = train_dqn.q_loss(agent, batch)[0]
    torch.manual_seed(1)  # the same passes in the same order draw the same noise
    now, future = online(batch.obs), target(batch.next_obs)
    judge = online(batch.next_obs) if double else target(batch.next_obs) if head == "iqn" else future
    at_start = target(batch.obs) if munchausen == "target" else now
    for row in range(6):
        taus = {"qr": (np.arange(5) + 0.5) / 5, "iqn": head == "iqn" and now.taus[row].double().numpy()}.get(head)
        estimates = [(e.outputs[row].detach().double().numpy(), taus) for e in (now, future, judge, at_start)]
        scalars = int(batch.actions[row]), float(batch.returns[row]), float(batch.discounts[row])
        expected = naive_loss(agent.config, *scalars, *estimates)
        assert (fit.loss[row].item(), fit.priority[row].item()) == pytest.approx(expected, rel=1e-4)


@given(st.floats(-25, 25), st.sampled_from([0, 0.5, 0.99, 1]))
def test_the_projection_keeps_all_mass_and_the_mean(reward, discount):
    support = torch.linspace(-10, 10, 51)
    returns = torch.tensor([reward, 0, 0.4, 10, -10])[:, None] + discount * support
    probs = torch.rand(5, 51).softmax(1)
    projected = q_losses.project(returns, probs, -10, 10)
    assert (projected >= 0).all()
    torch.testing.assert_close(projected.sum(1), torch.ones(5))
    torch.testing.assert_close(projected @ support, (probs * returns.clamp(-10, 10)).sum(1), atol=1e-4, rtol=0)


def test_a_noisy_layer_equals_one_that_builds_its_noise_matrix():
    layer, x = layers.NoisyLinear(16, 3, sigma0=0.5).double(), torch.randn(5, 16).double()
    assert set(layer.weight_sigma.flatten().tolist()) == set(layer.bias_sigma.tolist()) == {0.5 / 4}
    assert layer.weight.abs().max() <= 1 / 4
    layer.weight_sigma.data.normal_()
    torch.manual_seed(1)
    normal = torch.randn(19, dtype=torch.float64)
    noise_in, noise_out = (normal.sign() * normal.abs().sqrt()).split([16, 3])
    weight = layer.weight + layer.weight_sigma * torch.outer(noise_out, noise_in)
    torch.manual_seed(1)
    torch.testing.assert_close(layer(x), x @ weight.T + layer.bias + layer.bias_sigma * noise_out)
    assert not torch.equal(layer(x), layer(x))
    torch.testing.assert_close(layer.eval()(x), x @ layer.weight.T + layer.bias)


def test_noise_is_the_signed_root_of_any_draw_and_of_zero_too(monkeypatch):
    layer = layers.NoisyLinear(1, 5, sigma0=1.0)
    for weight in (layer.weight, layer.bias):
        weight.data.zero_()
    monkeypatch.setattr(torch, "randn", lambda *_, **__: torch.tensor([1.0, 0.0, -0.0, 4.0, -9.0, 1e-20]))
    torch.testing.assert_close(layer(torch.zeros(1, 1))[0], torch.tensor([0, 0, 2, -3, 1e-10]), atol=0, rtol=1e-6)


def test_dueling_joins_c51s_logits_atom_by_atom():
    network, obs = make_agent(noisy=False).online, torch.randn(2, 4)
    features = network.encoder(obs)
    value, advantage = network.value(features), network.advantage(features)
    probs = (value + advantage - advantage.mean(1, keepdim=True)).softmax(2)
    torch.testing.assert_close(network(obs).q, probs @ torch.linspace(-3, 3, 7))


def test_a_shared_hidden_layer_feeds_both_streams():
    network, obs = make_agent(head="q", noisy=False, shared_hidden=True).online, torch.randn(2, 4)
    first, value, advantage = network.shared[0], network.value[0], network.advantage[0]
    hidden = (network.encoder(obs) @ first.weight.T + first.bias).relu()
    advantages = hidden @ advantage.weight.T + advantage.bias
    expected = hidden @ value.weight.T + value.bias + advantages - advantages.mean(1, keepdim=True)
    torch.testing.assert_close(network(obs).q, expected)


@pytest.mark.parametrize(
    ("settings", "name", "units"),
    [({}, "advantage.0", 8), ({"shared_hidden": True}, "shared.0", 8), ({"bootstrap_heads": 2}, "advantage.1.0", 16)],
)
@pytest.mark.parametrize("head", ["c51", "iqn"])
def test_dead_units_are_those_under_the_advantages_that_no_state_fires(head, settings, name, units):
    network, obs = make_agent(head=head, sigma0=1e4, **settings).online, torch.randn(9, 4)
    for layer in network.modules():
        if isinstance(layer, layers.NoisyLinear):
            layer.bias.data.fill_(100)
    network.get_submodule(name).bias.data[:3] = -100
    assert network.dead_units(obs) == 3 / units
    assert network.training


def test_one_state_that_fires_a_unit_keeps_it_alive():
    network, obs = make_agent(noisy=False).online, torch.cat([torch.zeros(3, 4), torch.ones(1, 4)])
    network.encoder.linear.bias.data.zero_()
    network.advantage[0].weight.data.fill_(1)
    network.advantage[0].bias.data.fill_(-0.1)
    assert (network.dead_units(obs[:3]), network.dead_units(obs)) == (1, 0)


def test_iqn_multiplies_the_features_by_an_embedding_of_each_level():
    network, obs = make_agent(head="iqn", noisy=False, dueling=False).online, torch.randn(2, 4)
    estimate = network(obs)
    assert len(estimate.taus.unique()) == 2 * 5
    for row, sample in itertools.product(range(2), range(5)):
        cosines = torch.tensor([math.cos(math.pi * i * estimate.taus[row, sample]) for i in range(1, 65)])
        expected = network.advantage(network.encoder(obs[row]) * network.head.embedding(cosines).relu())
        torch.testing.assert_close(estimate.outputs[row, :, sample], expected[:, 0])


def test_the_encoders_have_their_papers_sizes():
    networks = [
        models.QNetwork((4, 84, 84), 18, name, 8, True, 0, {"kind": "q"}) for name in ("nature", "der", "impala")
    ]
    assert [network.encoder(torch.zeros(1, 4, 84, 84).byte()).shape[1] for network in networks] == [3136, 576, 2304]
    normalised = [layer for layer in networks[2].modules() if torch.nn.utils.parametrize.is_parametrized(layer)]
    assert len(normalised) == 12
    assert torch.linalg.matrix_norm(normalised[0].weight.detach().flatten(1), 2) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("centred", [False, True])
def test_rmsprop_has_epsilon_inside_the_root(centred):
    weight, expected, square, mean = torch.nn.Parameter(torch.ones(3).double()), np.ones(3), 0, 0
    optimiser = optimisers.RMSprop([weight], lr=0.1, eps=0.01, decay=0.9, centred=centred)
    for gradient in np.random.default_rng(0).normal(0.3, 0.2, (8, 3)):
        weight.grad = torch.tensor(gradient)
        optimiser.step()
        square, mean = 0.9 * square + 0.1 * gradient**2, 0.9 * mean + 0.1 * gradient
        expected -= 0.1 * gradient / np.sqrt(square - centred * mean**2 + 0.01)
    np.testing.assert_allclose(weight.detach(), expected, rtol=1e-12)


@pytest.mark.parametrize(("eps", "decay"), [(0.1, 0.99), (1e-10, 0.9), (0.01, 0.0), (1.0, 0.9999)])
def test_a3cs_fused_rmsprop_follows_the_plain_one_and_reads_its_checkpoints(eps, decay):
    torch.manual_seed(0)
    start = torch.zeros(5, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    ours, exact, unused = (torch.nn.Parameter(weight) for weight in (start.clone(), start.double(), torch.ones(2)))
    fused = optimisers.FusedRMSprop([ours, unused], 0.1, eps, decay)
    plain = optimisers.RMSprop([exact, unused], 0.1, eps, decay, centred=False)
    fused.step()  # no weight has a gradient yet
    for step, gradient in enumerate(torch.randn(300, *start.shape) * torch.logspace(-4, 1, 4)):
        ours.grad = gradient  # its strides are not the weight's
        exact.grad = gradient.double()
        for optimiser in (fused, plain):
            optimisers.set_lr(optimiser, 0.1 / (1 + step))
            optimiser.step()
        if step == 100:
            saved = copy.deepcopy([fused.state_dict(), plain.state_dict()])
            states = (part["state"] for part in saved)
            torch.testing.assert_close(*states, check_dtype=False, rtol=1e-4, atol=1e-5 * eps)
            plain.load_state_dict(saved[0])
            saved[1]["state"][0]["variance"] = saved[1]["state"][0]["variance"].contiguous()
            fused.load_state_dict(saved[1])
    assert_each_close([ours], [exact.float()], 1e-5)
    assert unused.tolist() == [1, 1]


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_an_optimiser_s_hooks_and_the_profiler_see_its_step(when, is_global):
    optimiser = optimisers.RMSprop([torch.nn.Parameter(torch.ones(3))], 0.1, 0.1, 0.9, centred=False)
    register = getattr(optimiser, f"register_step_{when}_hook")
    if is_global:
        register = getattr(sys.modules["torch.optim.optimizer"], f"register_optimizer_step_{when}_hook")
    calls = []
    with register(lambda stepped, args, kwargs: calls.append(stepped)):
        optimiser.step()
    with torch.profiler.profile() as profile:
        optimiser.step()
    assert calls == [optimiser]
    assert "Optimizer.step#RMSprop.step" in [event.name for event in profile.events()]


def test_zero_grad_drops_or_zeroes_the_gradients():
    weight = torch.nn.Parameter(torch.ones(2))
    optimiser = optimisers.Adam([weight], 0.1, 0.1)
    weight.grad = torch.ones(2)
    optimiser.zero_grad(set_to_none=False)
    assert weight.grad.tolist() == [0, 0]
    optimiser.zero_grad()
    assert weight.grad is None


def test_the_fused_rmsprop_equals_torchs():
    weights = [torch.nn.Parameter(torch.ones(40)) for _ in range(2)]
    pair = optimisers.TorchRMSprop(weights[:1], 0.1, 0.01, 0.9), torch.optim.RMSprop(weights[1:], 0.1, 0.9, 0.01)
    for gradient in torch.randn(8, 40):
        for weight, optimiser in zip(weights, pair, strict=True):
            weight.grad = gradient.clone()
            optimiser.step()
    torch.testing.assert_close(*weights)


def test_importance_weights_apply_to_each_transitions_own_loss():
    agent, batch = make_agent(noisy=False), make_batch()
    losses = train_dqn.q_loss(agent, batch)[0].loss
    metrics = agent.update(*batch)
    assert metrics["loss/total"].item() == pytest.approx((losses @ batch.weights).item() / 6)
    torch.testing.assert_close(metrics["replay/priority"], losses.detach())


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_every_combination_of_parts_trains(head):
    for switches in itertools.product([False, True], repeat=5):
        parts = dict(zip(("double", "dueling", "noisy", "munchausen", "shared_hidden"), switches, strict=True))
        agent, batch = make_agent(head=head, lr=3e-3, sigma0=0.01, **parts), make_batch()

        def loss(agent=agent, batch=batch):
            torch.manual_seed(1)
            return train_dqn.q_loss(agent, batch)[0].loss @ batch.weights

        before = loss()
        for _ in range(4):
            agent.update(*batch)
        assert loss() < before, parts
        assert all(weight.grad.any() for weight in agent.parameters), parts


def test_epsilon():
    def epsilons(**settings):
        config = train_dqn.Config(learning_starts=100, epsilon_steps=100, epsilon_end=0.2, **settings)
        return [train_dqn.epsilon_at(config, step) for step in (0, 100, 150, 200, 900)]

    assert epsilons() == epsilons(noisy=False, epsilon_schedule="none") == [0] * 5
    assert epsilons(noisy=False) == epsilons(epsilon_schedule="linear") == pytest.approx([1, 1, 0.6, 0.2, 0.2])
    expected = [1, 1, 0.2 + 0.8 * math.exp(-0.5), 0.2 + 0.8 / math.e, 0]
    assert epsilons(epsilon_schedule="exponential", epsilon_until=900) == pytest.approx(expected)


IMAGES = (4, 44, 44)
VARIETY = [{}, {"head": "iqn", "encoder": "impala", "munchausen": True}, {"head": "q", "optimiser": "rmsprop"}]


@pytest.mark.slow
@pytest.mark.parametrize("settings", VARIETY)
def test_no_tensor_is_on_the_wrong_device_and_the_update_never_waits(settings):
    meta = torch.device("meta")
    agent, batch = (
        make_agent(meta, IMAGES, **settings),
        _pytree.tree_map(lambda t: t if t is None else t.to(meta), make_batch(IMAGES)),
    )
    with StrictDevice() as device:
        assert agent.update(*batch)["loss/total"].is_meta
    assert device.waits == 0


@pytest.mark.parametrize("shared_noise", [False, True])
def test_shared_noise_serves_both_online_passes_of_one_update_and_no_other(shared_noise):
    agent = make_agent(shared_noise=shared_noise)
    batch = make_batch()
    passes = []
    agent.online.register_forward_hook(lambda _module, _obs, estimate: passes.append(estimate.q.detach()))
    for _ in range(2):
        train_dqn.q_loss(agent, batch._replace(next_obs=batch.obs))
    fitted, choosing, fitted_next_time, _ = passes
    assert fitted.equal(choosing) == shared_noise
    assert not fitted_next_time.equal(fitted)


@pytest.mark.slow
def test_the_compiled_loss_is_one_graph_with_the_same_numbers():
    with compiling_whole() as compiled:
        plain, fast = (
            make_agent(obs_shape=IMAGES, shared_noise=True, compile=c).update(*make_batch(IMAGES))
            for c in (False, True)
        )
    assert compiled == [train_dqn.q_loss]
    torch.testing.assert_close(fast, plain)


@needs_cuda
@pytest.mark.parametrize("speedup", ["cuda_graph", "compile"])
@pytest.mark.parametrize("settings", [{}, VARIETY[2]])
def test_cuda_speedups_give_the_plain_numbers(settings, speedup):
    def losses(**more):
        agent = make_agent(torch.device("cuda"), IMAGES, noisy=False, **settings, **{"cuda_graph": False} | more)
        return [agent.update(*(t.cuda() for t in make_batch(IMAGES)[:6]))["loss/total"].item() for _ in range(8)]

    assert losses(**{speedup: True}) == pytest.approx(losses(), rel=1e-2)
