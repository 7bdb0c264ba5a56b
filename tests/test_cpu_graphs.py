"""A replayed pass gives the numbers of its Python, bit for bit, and steps aside for whatever it cannot follow."""

import collections
import copy
import gc
import math
import random
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import models
import utils
from atarilab.checks import agreement
from atarilab.kernels import cpu_graphs, dense, switch
from atarilab.learning import layers, precision
from support import CPU, assert_same_run, same, stopping_at
from test_a3c import make_worker
from test_dqn_training import TOY, train

OUTSIDE = {"scale": 1.0, "tensor": torch.ones(3), "calls": 0, "generator": torch.Generator()}


@pytest.fixture
def replays():
    """The calls that were answered by a recording, audits aside."""
    calls = []
    call = cpu_graphs._Graph.__call__

    def counting(graph, network, inputs):
        results = call(graph, network, inputs)
        if graph._recorded and graph._calls % cpu_graphs._AUDIT_GAP:
            calls.append(graph._method.__name__)
        return results

    with mock.patch.object(cpu_graphs._Graph, "__call__", counting):
        yield calls


def never_recording():
    return mock.patch.object(cpu_graphs, "_PLAIN_CALLS", math.inf)


class Toy(nn.Module):
    def __init__(self, edit=lambda toy, x: x):
        super().__init__()
        self.layers = nn.Sequential(layers.NoisyLinear(5, 3, sigma0=0.5), nn.ReLU())
        self.edit = edit
        self.scale = 1.0
        self.count = 0
        self.average = torch.zeros(3)
        self.history = []
        self.settings = {"shifts": [0.0], "calls": 0}
        self.features = None

    @cpu_graphs.graphed
    def forward(self, x):
        return self.edit(self, self.scale * self.layers(x) + self.settings["shifts"][0])


@torch.no_grad()
def passes(network, count, meanwhile=lambda call: None):
    """All the results, which later calls must not have overwritten, and the generator's state after them."""
    results = []
    for call in range(count):
        meanwhile(call)
        results.append(network(torch.randn(2, 5)))
    return results, torch.get_rng_state()


def assert_as_plain(run):
    def seed():
        utils.Randomness(0, CPU)
        OUTSIDE["generator"].manual_seed(0)

    seed()
    with never_recording():
        expected = run()
    seed()
    assert same(run(), expected)


def test_the_python_is_skipped_but_for_audits():
    toy = Toy(lambda toy, x: OUTSIDE.update(calls=OUTSIDE["calls"] + 1) or x)
    passes(toy, 20)
    OUTSIDE["calls"] = 0
    passes(toy, 2 * cpu_graphs._AUDIT_GAP)
    assert OUTSIDE["calls"] == 2


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"head": "iqn", "dueling": False},
        {"head": "qr", "shared_hidden": True, "shared_noise": True},
        {"head": "q", "noisy": False, "epsilon_start": 0.1, "bootstrap_heads": 3, "prior_scale": 1},
        {"env": "breakout", "encoder": "nature", "num_envs": 1, "batch_size": 16, "total_steps": 80},
        {"env": "CartPole-v1", "bf16": True},
    ],
)
def test_a_q_learner_s_run_is_unchanged_and_resumes_exactly(settings, replays, capsys):
    settings = TOY | {"total_steps": 120} | settings
    with never_recording():
        plain = train("plain", **settings)
    assert not replays
    with stopping_at(50):
        train("replayed", **settings)
    assert_same_run(plain, train("replayed", **settings))
    assert set(replays) == {"forward", "estimate"}
    assert "outside its network" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "breakout"},
        {"env": "breakout", "policy": "lstm", "envs_per_worker": 2},
        {"env": "Pendulum-v1", "policy": "lstm"},
        {"env": "Acrobot-v1", "policy": "lstm", "envs_per_worker": 3},  # most steps' observations are not aligned
    ],
)
def test_an_a3c_worker_learns_the_same_weights(settings, replays):
    def run():
        worker = make_worker(**settings)[0]
        return [worker.update(worker.play(), step) for step in range(12)], list(worker.shared.parameters())

    assert_as_plain(run)
    assert replays


@pytest.mark.parametrize("trainer", ["dqn", "a3c"])
def test_the_check_of_a_machine_compares_a_replay(trainer, replays):
    assert next(agreement.check(trainer, CPU)).ok
    assert "forward" in replays


@pytest.mark.skipif(not (dense.AVAILABLE and precision.cpu_has_bfloat16()), reason="needs oneDNN's bfloat16")
@pytest.mark.parametrize("copies", [False, True])
def test_bfloat16_passes_follow_the_weights(copies, replays, monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", True)
    monkeypatch.setattr(dense, "_LARGE_WEIGHT", 4000)

    def run():
        network = models.QNetwork((4,), 3, "nature", 32, dueling=True, sigma0=0.5, head={"kind": "q"})
        rounded = dense.rounded_weights([network] if copies else [])
        results = []
        for _ in range(20):
            with rounded.using(), precision.bfloat16(CPU, on=True):
                network(torch.randn(1, 4))  # autocast now holds rounded weights, which last for this block only
                with torch.no_grad():
                    results.append(network(torch.randn(1, 4)))
            with torch.no_grad():
                network.value[0].weight[3] += 1
            with rounded.using(), torch.no_grad():
                results.append(network(torch.randn(1, 4)))
        return results

    assert_as_plain(run)
    assert len(replays) == 2 * (20 - cpu_graphs._PLAIN_CALLS)
    assert torch.backends.mkldnn.enabled


CHANGES = {
    "values": lambda toy: toy.layers[0].weight.data.normal_(),
    "memory": lambda toy: setattr(toy.layers[0].weight, "data", torch.randn(3, 5)),
    "view": lambda toy: setattr(toy.layers[0].weight, "data", toy.layers[0].weight.data.view(5, 3).T),
    "parameter": lambda toy: setattr(toy.layers[0], "bias", nn.Parameter(torch.randn(3))),
    "layer": lambda toy: toy.layers.__setitem__(0, layers.NoisyLinear(5, 3, sigma0=0.1)),
    "further layer": lambda toy: toy.layers.append(nn.Tanh()),
    "mode": lambda toy: toy.train(not toy.training),
    "number": lambda toy: setattr(toy, "scale", toy.scale + 1),
    "item": lambda toy: toy.settings["shifts"].__setitem__(0, random.random()),
    "held noise": lambda toy: setattr(toy.layers[0], "holds_noise", hasattr(toy.layers[0], "_noise")),
    "hook": lambda toy: toy.layers[1].register_forward_hook(lambda module, inputs, output: output + 1),
    "method": lambda toy: setattr(toy.layers[1], "forward", torch.sin),
    "other pass": lambda toy: toy.layers(torch.ones(1, 5)),
}


@given(st.dictionaries(st.integers(1, 60), st.sampled_from(sorted(CHANGES)), max_size=4))
def test_any_changes_to_the_network_count_at_once(changes):
    def run():
        toy = Toy()
        return passes(toy, 64, lambda call: call in changes and CHANGES[changes[call]](toy))

    assert_as_plain(run)


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_counts_at_once(name, replays):
    def run():
        toy = Toy()
        return passes(toy, 40, lambda call: call == 12 and CHANGES[name](toy))

    assert_as_plain(run)
    if name in ("hook", "method"):
        assert len(replays) == 12 - cpu_graphs._PLAIN_CALLS
    else:
        assert len(replays) > 12  # it was recorded anew


def test_a_network_that_seldom_changes_is_always_recorded_again_soon(replays):
    toy = Toy()
    for _ in range(4):
        replays.clear()
        CHANGES["layer"](toy)
        passes(toy, 300)
        assert len(replays) == 300 - cpu_graphs._PLAIN_CALLS - 1  # one call is an audit


def counting(toy, x):
    toy.count += 1
    return x * toy.count


def averaging(toy, x):
    toy.average = 0.9 * toy.average + x.mean(0)
    return x - toy.average


def averaging_through_data(toy, x):
    toy.average.data = 0.9 * toy.average.data + x.mean(0)
    return x - toy.average


def clamping_through_data(toy, x):
    x.data = x.data.clamp(max=0.2)
    return 2 * x


def handing_on(toy, x):
    toy.average = toy.features
    toy.features = x
    return x


def drawing_apart(toy, x):
    with torch.random.fork_rng(devices=[]):
        return x + torch.randn(3)


def changing_for_a_moment(toy, x):
    was_training = toy.training
    toy.train(not was_training)
    toy.history.append(x)
    toy.settings["shifts"].append(1.0)
    toy.settings["further"] = 1.0
    x = x * x.sum().item()  # a recording ends here
    toy.train(was_training)
    toy.history.pop()
    toy.settings["shifts"].pop()
    del toy.settings["further"]
    return x + len(toy.history) + len(toy.settings["shifts"])


def logging(toy, x):
    toy.history.append(x)
    return x * len(toy.history)


@pytest.mark.parametrize(
    "edit",
    [
        counting,
        lambda toy, x: toy.settings.update(calls=toy.settings["calls"] + 1) or x * (toy.settings["calls"] > 20),
        lambda toy, x: x * (random.random() < 0.9),
        lambda toy, x: x * (np.random.rand() < 0.9),
        averaging,
        averaging_through_data,
        clamping_through_data,
        handing_on,
        drawing_apart,
        changing_for_a_moment,
        logging,
        lambda toy, x: x.tensor_split((x[0, :1] > 0).long() + 1, 1)[0].sum(1),
        lambda toy, x: x - toy.average.add_(x[0]),
        lambda toy, x: x * x.sum().item(),
        lambda toy, x: x * x[0].tolist()[0],
        lambda toy, x: x * float(x.numpy().max()),
        lambda toy, x: x[x > 0],
        lambda toy, x: x * OUTSIDE["tensor"],
        lambda toy, x: x + torch.randn(3, generator=OUTSIDE["generator"]),
        lambda toy, x: x.max(1).values,
        lambda toy, x: {"q": x},
        lambda toy, x: x.repeat(2**19, 1)[-2:].clone(),
    ],
)
def test_a_pass_that_cannot_be_repeated_stays_python(edit, replays):
    assert_as_plain(lambda: passes(Toy(edit), 30))
    assert not replays


@pytest.mark.parametrize(
    "edit",
    [
        lambda toy, x: x.T.reshape(-1),
        lambda toy, x: torch.cat(x.split([1, 2], 1)[::-1], 1).sigmoid().clamp_(0.5, 0.6),
        lambda toy, x: (nn.functional.dropout(x, 0.5), None, (x.double().cumsum(1), x.argmax(1))),
        lambda toy, x: torch.zeros(3).add_(x[0]),
    ],
)
def test_an_edited_pass_is_replayed(edit, replays):
    assert_as_plain(lambda: passes(Toy(edit), 30))
    assert len(replays) == 30 - cpu_graphs._PLAIN_CALLS


@pytest.mark.parametrize(
    "make",
    [
        collections.deque,
        np.random.default_rng,
        lambda: np.zeros(3),
        lambda: torch.eye(3).to_sparse(),
        lambda: [nn.ReLU()],
        lambda: list(range(10_000)),
    ],
)
def test_a_network_that_holds_what_cannot_be_watched_stays_python(make, replays):
    toy = Toy()
    toy.layers.held = make()
    passes(toy, 20)
    assert not replays


def test_a_network_on_another_device_stays_python_though_its_input_is_on_the_cpu(replays):
    toy = Toy()
    toy.register_buffer("elsewhere", torch.zeros(3, device="meta"))
    passes(toy, 20)
    assert not replays


def test_a_layer_that_the_pass_freezes_for_a_moment_goes_on_learning():
    toy = Toy(lambda toy, x: (toy.requires_grad_(False), x.sum().item(), toy.requires_grad_(True), x)[-1])
    passes(toy, cpu_graphs._PLAIN_CALLS)
    assert all(weight.requires_grad for weight in toy.parameters())


def test_running_means_move_once_a_call():
    def run():
        toy = Toy(lambda toy, x: toy.norm(x.T[None]))
        toy.norm = nn.InstanceNorm1d(3, track_running_stats=True)
        return passes(toy, 20), toy.state_dict()

    assert_as_plain(run)


@pytest.mark.parametrize("view", [lambda rows: rows.view(-1)[1:35].view(2, 17), lambda rows: rows[:, 0:34:2]])
def test_an_input_that_a_copy_would_round_differently_is_not_copied(view, replays):
    network = models.QNetwork((17,), 3, "nature", 8, dueling=False, sigma0=0.0, head={"kind": "q"})
    with torch.no_grad():
        assert_as_plain(lambda: [network(view(torch.randn(2, 34))) for _ in range(20)])
    assert "forward" not in replays


def test_a_tensor_that_the_pass_leaves_on_its_module_is_not_overwritten(replays):
    def run():
        toy = Toy(lambda toy, x: setattr(toy, "features", x) or x)
        kept = []
        passes(toy, 30, lambda call: kept.append(toy.features))
        return kept

    assert_as_plain(run)
    assert replays


def test_clearing_a_tensor_that_the_pass_leaves_counts_at_once(replays):
    def doubling_after_a_reset(toy, x):
        factor = 2 if toy.features is None else 1
        toy.features = x
        return factor * x + factor

    def run():
        toy = Toy(doubling_after_a_reset)
        return passes(toy, 30, lambda call: call == 20 and setattr(toy, "features", None))

    assert_as_plain(run)
    assert replays


def test_a_kept_input_counts_though_it_was_the_same_in_the_first_calls():
    class Difference(nn.Module):
        previous = None

        @cpu_graphs.graphed
        def forward(self, x):
            change = x - (x if self.previous is None else self.previous)
            self.previous = x
            return change

    @torch.no_grad()
    def run():
        network = Difference()
        inputs = [torch.randn(2, 5)] * 10 + [torch.randn(2, 5) for _ in range(5)]
        return [network(x) for x in inputs]

    assert_as_plain(run)


def test_an_audit_finds_a_changed_value_from_outside(replays, capsys, monkeypatch):
    toy = Toy(lambda toy, x: x * OUTSIDE["scale"])
    passes(toy, 20)
    monkeypatch.setitem(OUTSIDE, "scale", 0.0)
    passes(toy, cpu_graphs._AUDIT_GAP)
    assert capsys.readouterr().err.count("Toy.forward depends on a value outside its network") == 1
    replays.clear()
    assert not torch.stack(passes(toy, 100)[0]).any()
    assert not replays


def test_an_audit_runs_the_python_of_a_graphed_method_within(capsys, monkeypatch):
    network = models.QNetwork((5,), 3, "nature", 8, dueling=False, sigma0=0.0, head={"kind": "q"})
    passes(network, 2 * cpu_graphs._AUDIT_GAP)
    monkeypatch.setattr(layers, "scale_gradient", lambda x, factor: 2 * x)  # which only `estimate` calls
    passes(network, cpu_graphs._AUDIT_GAP)
    assert "QNetwork.forward depends on a value outside" in capsys.readouterr().err


def test_a_user_s_own_classes_are_never_replayed(replays):
    class Subclass(Toy):
        pass

    class Activation(nn.ReLU):
        pass

    with_own_layer = Toy()
    with_own_layer.layers[1] = Activation()
    passes(Subclass(), 20)
    passes(with_own_layer, 20)
    assert not replays


def test_gradients_inference_mode_the_switch_and_the_profiler_keep_it_python(replays):
    toy = Toy()
    passes(toy, 20)
    replays.clear()
    assert all(toy(torch.randn(2, 5)).requires_grad for _ in range(20))
    with torch.inference_mode():
        passes(toy, 20)
    with switch.fast_kernels(False):
        passes(toy, 20)
    with torch.profiler.profile():
        passes(toy, 2)
    assert not replays


def test_another_thread_has_its_own_memory(replays):
    toy = Toy()
    passes(toy, 20)
    replays.clear()
    thread = threading.Thread(target=passes, args=(toy, cpu_graphs._PLAIN_CALLS + 1))
    thread.start()
    thread.join()
    assert len(replays) == 1


def while_another_thread_draws(toy, x):
    thread = threading.Thread(target=lambda: OUTSIDE["drawn"].append(torch.rand((), dtype=torch.float64).item()))
    thread.start()
    thread.join()
    return x


def test_a_pass_that_draws_nothing_does_not_undo_another_thread_s_draws(replays, capsys):
    drawn = []
    toy = Toy(while_another_thread_draws).eval()
    with mock.patch.dict(OUTSIDE, drawn=drawn), torch.no_grad():
        for _ in range(2 * cpu_graphs._AUDIT_GAP):
            toy(torch.ones(2, 5))
    assert replays
    assert len(set(drawn)) == len(drawn) > cpu_graphs._PLAIN_CALLS
    assert "outside its network" not in capsys.readouterr().err


def test_a_copy_has_its_own_graph():
    toy = Toy().eval()
    passes(toy, 20)
    twin = copy.deepcopy(toy)
    nn.init.zeros_(twin.layers[0].weight)
    assert all(result.equal(twin.layers[0].bias.relu().expand(2, 3)) for result in passes(twin, 20)[0])


@pytest.mark.parametrize(
    "held",
    [
        lambda toy: None,
        lambda toy: toy.eval,
        lambda toy: [toy],
        lambda toy: lambda: toy,
        lambda toy: toy.register_load_state_dict_post_hook(toy.train).id,
    ],
)
def test_a_graph_keeps_no_network_alive(held):
    toy = Toy()
    toy.held = held(toy)
    passes(toy, 20)
    reference = weakref.ref(toy)
    del toy
    gc.collect()
    assert reference() is None


def test_each_graphed_method_has_its_own_allowance_of_recompiles():
    assert models.QNetwork.forward.__code__ is not models.QNetwork.estimate.__code__
