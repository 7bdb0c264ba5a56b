"""--bf16 on a CPU: the kept copies follow their weights, and their products are the plain ones to bfloat16's digits."""

import copy

import pytest
import torch
from torch import nn

import support
import train_dqn
from atarilab.kernels import dense, rounded, switch
from atarilab.learning import layers, optimisers, precision
from support import CPU, assert_each_close, assert_same_run, stopping_at
from test_dqn_training import TOY, assert_learns_the_gamble, learner_for, play, train

pytestmark = pytest.mark.skipif(
    not (dense.AVAILABLE and precision.cpu_has_bfloat16()), reason="needs oneDNN's bfloat16"
)


@pytest.fixture(autouse=True)
def every_hidden_layer_is_large(monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", True)
    monkeypatch.setattr(dense, "_LARGE_WEIGHT", 4000)


def make_layer(kind):
    if kind != "noisy":
        return dense.Linear(200, 48, bias=kind == "plain")
    layer = layers.NoisyLinear(200, 48, sigma0=0.5)
    for sigma in (layer.weight_sigma, layer.bias_sigma):
        sigma.data.normal_(std=0.05)
    return layer


def under_one_noise(layer, x):
    torch.manual_seed(1)
    return layer(x)


@pytest.mark.parametrize("shape", [(200,), (1, 1, 200), (3, 200), (32, 1, 200), (2, 32, 200)])
@pytest.mark.parametrize("kind", ["plain", "no bias", "noisy"])
@pytest.mark.parametrize("autocast", [False, True])
def test_outputs_and_gradients(shape, kind, autocast):
    layer = make_layer(kind)
    x = torch.randn(shape, requires_grad=True)
    leaves = [x, *layer.parameters()]
    with switch.fast_kernels(False):
        expected = support.with_gradients(under_one_noise(layer, x), leaves)
    with dense.rounded_weights([layer]).using(), precision.bfloat16(CPU, autocast):
        output = under_one_noise(layer, x)
        with torch.no_grad():
            acting = under_one_noise(layer, x)
    assert output.dtype == acting.dtype == torch.float32
    assert_each_close([*support.with_gradients(output, leaves), acting], [*expected, expected[0]], 0.01)
    assert (acting - expected[0]).norm() > 1e-4 * expected[0].norm()  # it was rounded
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize("kind", ["plain", "noisy"])
def test_a_gradient_of_a_gradient(kind):
    layer = make_layer(kind)
    x = torch.randn(8, 200, requires_grad=True)
    leaves = [x, *layer.parameters()]
    results = []
    for fast in (True, False):
        with switch.fast_kernels(fast), dense.rounded_weights([layer]).using():
            first = torch.autograd.grad(under_one_noise(layer, x).square().sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves))
    assert_each_close(*results, 0.02)


def test_no_copy_is_used_outside_the_block_on_many_rows_or_without_fast_kernels():
    layer = make_layer("plain")
    x = torch.randn(65, 200)
    copies = dense.rounded_weights([layer])
    with copies.using():
        outputs = [layer(x)[:4]]
        with switch.fast_kernels(False):
            outputs.append(layer(x[:4]))
    outputs.append(layer(x[:4]))
    assert_each_close(outputs, 3 * [nn.functional.linear(x[:4], layer.weight, layer.bias)], 1e-5)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("noisy", [False, True])
def test_a_large_last_layer_stays_in_float32(noisy, autocast):
    layer = layers.NoisyOutput(200, 48, 0.5) if noisy else layers.Output(200, 48)
    x = torch.randn(4, 200)
    expected = under_one_noise(layer, x)
    with dense.rounded_weights([layer]).using(), precision.bfloat16(CPU, autocast):
        assert under_one_noise(layer, x).equal(expected)


@torch.no_grad()
def test_a_clone_has_copies_of_its_own_weights():
    layer = make_layer("plain")
    copies = dense.rounded_weights([layer])
    with copies.using():
        rounded.copy_of(layer.weight)
    clone, its_copies = copy.deepcopy((layer, copies))
    clone.weight.data.neg_()
    with its_copies.using():
        assert rounded.copy_of(clone.weight).equal(-layer.weight.bfloat16())
        assert not dense.uses_copies(torch.ones(200), layer.weight)


CHANGES = {
    "loading": lambda layer, other: layer.load_state_dict(other.state_dict()),
    "Polyak averaging through .data": lambda layer, other: layer.weight.data.lerp_(other.weight.data, 0.005),
    "replacing .data": lambda layer, other: setattr(layer.weight, "data", other.weight.data),
    "one entry": lambda layer, _: layer.weight[3, 5].fill_(7),
}


@torch.no_grad()
@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_weights_copy_follows_it(change):
    layer = make_layer("plain").requires_grad_(False)
    with dense.rounded_weights([layer]).using():
        before = rounded.copy_of(layer.weight).clone()
        CHANGES[change](layer, make_layer("plain"))
        assert rounded.copy_of(layer.weight).equal(layer.weight.bfloat16())
    assert not before.equal(layer.weight.bfloat16())


def test_a_copy_follows_a_fused_step_that_moves_one_entry():
    layer = make_layer("plain")
    copies = dense.rounded_weights([layer])
    with copies.using():
        rounded.copy_of(layer.weight)[3, 5].backward()
        optimisers.Adam([layer.weight], lr=1, eps=1e-8).step()
        copies.refresh()
        assert rounded.copy_of(layer.weight).equal(layer.weight.bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("optimiser", ["adam", "rmsprop"])
def test_an_agent_rounds_its_target_once_for_each_copying_and_its_online_network_once_an_update(optimiser, monkeypatch):
    rounds = []
    round_now = rounded._Copy.round
    monkeypatch.setattr(rounded._Copy, "round", lambda self: rounds.append(id(self.weight)) or round_now(self))
    monkeypatch.setattr(rounded._Copy, "_stamp", lambda self: self.weight._version)  # as if the watched units were dead
    learner = learner_for(bf16=True, hidden=128, optimiser=optimiser)
    play(learner, 40)
    online, target = (network.advantage[0].weight_sigma for network in (learner.agent.online, learner.agent.target))
    assert learner.updates == 6
    assert (rounds.count(id(online)), rounds.count(id(target))) == (1 + 6, 2)
    with learner.agent.rounded.using():
        assert all(rounded.copy_of(weight).equal(weight.bfloat16()) for weight in (online, target))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"head": "q", "noisy": False}, {"shared_hidden": True, "bootstrap_heads": 2}])
def test_the_loss_and_acting_move_by_under_1_percent_and_the_gradient_by_under_10(settings):
    sizes = {"env": "breakout", "encoder": "nature", "hidden": 128, "frame_size": 44, "learning_starts": 100}
    learner = learner_for(**sizes, **settings)
    play(learner, 60)
    batch = learner.replay.batch(learner.replay.sample(32, learner.random), 1.0, CPU)
    results = []
    for bf16 in (False, True):
        torch.manual_seed(0)
        agent = train_dqn.Agent(train_dqn.Config(**TOY | sizes | settings, bf16=bf16), batch.obs.shape[1:], 4, CPU)
        with torch.no_grad():
            q = agent.q_values(batch.obs[:1])
        loss = agent.update(*batch)["loss/total"]
        results.append([q, loss, torch.cat([weight.grad.flatten() for weight in agent.parameters])])
    exact, rough = results
    assert_each_close(rough[:2], exact[:2], 0.01)
    assert_each_close(rough[2:], exact[2:], 0.1)
    assert not any(map(torch.equal, rough, exact))


@pytest.mark.slow
def test_a_run_with_copies_resumes_exactly():
    settings = TOY | {"bf16": True, "hidden": 128}
    with stopping_at(26):
        train("broken", **settings)
    assert_same_run(train("broken", **settings), train("whole", **settings))


@pytest.mark.slow
@pytest.mark.parametrize("noisy", [False, True])
def test_an_agent_with_copies_learns_the_true_values(noisy):
    assert_learns_the_gamble(noisy=noisy, bf16=True, epsilon_schedule="linear")
