"""The fast kernels take over only what they know, so a network computes what its modules say."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import envs
import models
import support
import train_rnd
from atarilab.kernels import convolutions, dense, patches, switch
from atarilab.learning import encoders, layers, normalisers


@pytest.fixture(scope="module")
def frames():
    """A batch in which most patches repeat, so that every fast kernel would engage."""
    env = envs.make_env("montezuma_revenge")
    env.reset(seed=0)
    return torch.tensor(np.stack([env.step(action)[0] for action in np.random.default_rng(0).integers(18, size=32)]))


def nature():
    return models.make_encoder("nature", (4, 84, 84))


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def pad_the_second(stack):
    stack[2].padding = (1, 1)


def replace_forward(stack):
    stack[2].forward = lambda x: -nn.Conv2d.forward(stack[2], x)


EDITS = {
    "a norm between the convolutions": lambda stack: stack.insert(2, nn.LayerNorm([32, 20, 20])),
    "a norm before an activation": lambda stack: stack.insert(1, nn.GroupNorm(1, 32)),
    "a layer in front": lambda stack: stack.insert(0, nn.AvgPool2d(2)),
    "a layer at the end": lambda stack: stack.append(nn.Tanh()),
    "padding on the first": lambda stack: stack.__setitem__(0, nn.Conv2d(4, 32, 8, 4, padding=2)),
    "padding set afterwards": pad_the_second,
    "dilation": lambda stack: stack.__setitem__(2, nn.Conv2d(32, 64, 4, 2, dilation=2)),
    "groups": lambda stack: stack.__setitem__(2, nn.Conv2d(32, 64, 4, 2, groups=2)),
    "an oblong kernel": lambda stack: stack.__setitem__(0, nn.Conv2d(4, 32, (8, 4), 4)),
    "an oblong stride": lambda stack: stack.__setitem__(0, nn.Conv2d(4, 32, 8, (4, 2))),
    "no bias": lambda stack: stack.__setitem__(0, nn.Conv2d(4, 32, 8, 4, bias=False)),
    "a subclass": lambda stack: stack.__setitem__(0, Doubled(4, 32, 8, 4)),
    "a replaced forward": replace_forward,
    "weight norm": lambda stack: nn.utils.parametrizations.weight_norm(stack[2]),
    "another activation": lambda stack: stack.__setitem__(1, nn.GELU()),
    "mixed activations": lambda stack: stack.__setitem__(3, nn.LeakyReLU(0.5)),
    "a hook that changes an output": lambda stack: stack[0].register_forward_hook(lambda _, __, output: -output),
    "a hook that changes an input": lambda stack: stack[4].register_forward_pre_hook(lambda _, x: x[0] + 1),
    "a hook on an activation": lambda stack: stack[3].register_forward_hook(lambda _, __, output: output + 1),
    "a hook on the stack": lambda stack: stack.register_forward_hook(lambda _, __, output: output + 1),
    "a backward hook": lambda stack: stack[2].register_full_backward_hook(lambda _, grads, __: (3 * grads[0],)),
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("batch", [1, 16])
def test_an_edited_encoder_computes_what_its_modules_do(frames, edit, batch):
    encoder = encoders.for_one_game(nature())
    EDITS[edit](encoder.layers)
    images = frames[:batch]
    results = []
    for output in (encoder(images), encoder.layers(images / 255).permute(0, 2, 3, 1).flatten(1)):
        results.append([output, *torch.autograd.grad(output.square().sum(), list(encoder.parameters()))])
    support.assert_each_close(*results, 1e-3)
    with torch.no_grad():
        support.assert_each_close([encoder(images)], results[1][:1], 1e-3)


def test_the_fast_path_stops_at_the_first_layer_that_it_does_not_know():
    stack = nature().layers
    assert len(convolutions.known_prefix(stack)[0]) == 3
    with stack[4].register_forward_hook(print):
        assert len(convolutions.known_prefix(stack)[0]) == 2
    stack.insert(2, nn.Identity())
    assert len(convolutions.known_prefix(stack)[0]) == 1


@pytest.mark.parametrize("hook_all", [False, True])
def test_a_hook_fires_on_every_module_of_a_policy(frames, hook_all):
    policy = models.PpoPolicy((4, 84, 84), 3, "small", True, "residual", 2, {"frame_shape": (1, 84, 84), "clip": 5})
    for module in policy.modules():
        called = []
        register = nn.modules.module.register_module_forward_hook if hook_all else module.register_forward_hook
        with register(lambda hooked, *_, called=called: called.append(hooked)), torch.no_grad():
            policy(frames[None, :16], torch.zeros(16, 256), torch.zeros(1, 16, dtype=torch.bool))
        assert module in called


@pytest.mark.parametrize("onednn", [False, dense.AVAILABLE])
def test_a_second_backward_pass_gives_the_plain_gradient_of_a_gradient(frames, onednn, monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", onednn)
    network = models.QNetwork((4, 84, 84), 3, "small", 64, False, 0.0, {"kind": "q"})
    results = []
    for fast in (True, False):
        with switch.fast_kernels(fast):
            weights = list(network.parameters())
            first = torch.autograd.grad(network(frames).q.square().sum(), weights, create_graph=True)
            results.append(torch.autograd.grad(sum(gradient.square().sum() for gradient in first), weights))
    support.assert_each_close(*results, 1e-3)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracing_and_functional_transforms_see_the_plain_layers(frames):
    network = nn.Sequential(nature(), dense.Linear(3136, 64))
    traced = torch.jit.trace(network, frames[:16], check_trace=False)
    torch.testing.assert_close(traced(frames[16:]), network(frames[16:]))
    weights = dict(network.named_parameters())
    gradients = torch.func.grad(lambda tried: torch.func.functional_call(network, tried, frames).sum())(weights)
    expected = torch.autograd.grad(network(frames).sum(), weights["1.weight"])[0]
    torch.testing.assert_close(gradients["1.weight"], expected, atol=1e-4, rtol=1e-4)


def test_the_plain_gru_gives_the_fast_ones_numbers():
    gru = layers.GRU(5, 7)
    inputs = torch.randn(6, 3, 5), torch.randn(3, 7), torch.rand(6, 3) < 0.3
    with switch.fast_kernels(False):
        expected = gru(*inputs)
    torch.testing.assert_close(gru(*inputs), expected)


@pytest.mark.parametrize("shape", [(16, 600), (32, 1, 600), (2, 64, 600)])
def test_a_noisy_layer_halves_its_products_on_a_batch_and_gives_the_plain_numbers(shape, monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", False)  # whose products torch does not count
    layer = layers.NoisyLinear(600, 200, sigma0=0.5)
    for sigma in (layer.weight_sigma, layer.bias_sigma):
        sigma.data.normal_()
    x = torch.randn(shape, requires_grad=True)
    leaves = [x, *layer.parameters()]
    results, flops = [], []
    for fast in (True, False):
        torch.manual_seed(0)
        with switch.fast_kernels(fast), FlopCounterMode(display=False) as counter:
            output = layer.forward(x)  # the counter's module hooks refuse autograd.grad
            results.append(support.with_gradients(output, leaves))
        flops.append(counter.get_total_flops())
    assert 2 * flops[0] == flops[1] > 0
    support.assert_each_close(*results, 1e-5)


@pytest.mark.skipif(not dense.AVAILABLE, reason="needs oneDNN")
@pytest.mark.parametrize(("rows", "builds"), [(1, False), (32, False), (65, True)])
def test_a_large_noisy_layer_builds_no_weights_where_onednn_streams_them(rows, builds, monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", True)
    layer = layers.NoisyLinear(2048, 512, sigma0=0.5)
    x = torch.randn(rows, 2048, requires_grad=True)
    results = []
    for fast in (True, False):
        torch.manual_seed(0)
        with switch.fast_kernels(fast):
            output = layer(x)
        assert ("OneDnn" in output.grad_fn.name()) == (fast and builds)  # else the noise is added last
        results.append(support.with_gradients(output, [x, *layer.parameters()]))
    support.assert_each_close(*results, 1e-5)


@pytest.mark.parametrize("whiten", [False, True])
def test_padded_frames_give_the_same_numbers_on_either_path(frames, whiten):
    images = frames[:, :, :82, :81]
    encoder = models.make_encoder("small", images.shape[1:])
    obs_normaliser = normalisers.ObsNormaliser((1, 82, 81), 5) if whiten else None
    if whiten:
        obs_normaliser.observe(images)
    plain = copy.deepcopy(encoder.layers)
    padded = nn.functional.pad(obs_normaliser(images) if whiten else images / 255, (0, 3, 0, 2))
    for batch in (2, 32):
        expected = plain(padded[:batch]).permute(0, 2, 3, 1).flatten(1)
        torch.testing.assert_close(encoder(images[:batch], obs_normaliser), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_flag_turns_every_fast_kernel_off_and_the_start_says_which_are_on(capsys, monkeypatch):
    arguments = ["--config", "smoke", "--total-steps", "128", "--warmup-steps", "2", "--policy", "gru"]
    arguments += ["--threads", "1", "--env-processes", "1", "--device", "cpu"]
    train_rnd.main(arguments)
    assert "Kernels     fast convolutions (2 of 2 in the policy, 2 of 2 in the bonus)" in capsys.readouterr().out
    monkeypatch.delattr(patches, "convolve")
    monkeypatch.delattr(convolutions, "first_convolution")
    monkeypatch.delattr(dense, "_OneDnnLinear")
    monkeypatch.delattr(dense, "_TransposedLinear")
    monkeypatch.delattr(layers.GRU, "_fast_forward")
    train_rnd.main([*arguments, "--no-fast-kernels"])
    assert "Kernels     plain torch" in capsys.readouterr().out
    assert switch.enabled
