"""The fast convolutions give the numbers of plain ones."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import envs
import models
import train_a3c
import train_dqn
import train_rnd
from atarilab.errors import UsageError
from atarilab.kernels import convolutions, dense, patches, repeats
from atarilab.learning import encoders, normalisers
from atarilab.runs import checkpoints
from support import CPU, assert_each_close, latest


def plain(encoder, images, obs_normaliser):
    x = images.double() / 255
    if obs_normaliser:
        copies = images.shape[1] // len(obs_normaliser.mean)
        mean, var = obs_normaliser.mean.repeat(copies, 1, 1), obs_normaliser.var.repeat(copies, 1, 1)
        x = ((images - mean) / var.sqrt()).clamp(-obs_normaliser.clip, obs_normaliser.clip)
    for conv, activation in zip(encoder.layers[::2], encoder.layers[1::2], strict=True):
        x = activation(F.conv2d(x, conv.weight.double(), conv.bias.double(), conv.stride))
    return x.permute(0, 2, 3, 1).flatten(1)


def assert_equals_plain(encoder, images, obs_normaliser=None):
    results = []
    for output in (encoder(images, obs_normaliser), plain(encoder, images, obs_normaliser)):
        weights = torch.linspace(-1, 1, output.numel()).view_as(output).cos()
        results.append([output.float(), *torch.autograd.grad((output * weights).sum(), list(encoder.parameters()))])
    assert_each_close(*results, 2e-3)


@pytest.fixture(scope="module")
def montezuma():
    env = envs.make_env("montezuma_revenge")
    env.reset(seed=0)
    return torch.tensor(np.stack([env.step(a)[0] for a in np.random.default_rng(0).integers(18, size=40)][8:]))


@pytest.mark.parametrize(("share", "onednn"), [(True, False), (True, dense.AVAILABLE), (False, False)])
@pytest.mark.parametrize(("name", "channels", "whiten"), [("rnd", 4, False), ("nature", 1, True), ("small", 4, True)])
def test_real_frames(montezuma, name, channels, whiten, share, onednn, monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", onednn)
    images, obs_normaliser = montezuma[:, -channels:], normalisers.ObsNormaliser((1, 84, 84), 5) if whiten else None
    if obs_normaliser:
        obs_normaliser.observe(montezuma[:20])
    encoder = models.make_encoder(name, images.shape[1:], slope=0.2 if channels == 1 else 0)
    encoder.share_patches = share
    assert patches.convolve(images, encoder.layers[::2], torch.relu, obs_normaliser)[1] >= 2  # the fast path is taken
    assert_equals_plain(encoder, images, obs_normaliser)


@pytest.mark.slow
@given(st.integers(0, 2**31), st.integers(1, 4), st.integers(20, 45), st.integers(20, 45), st.integers(0, 12))
def test_any_shape_and_any_changes(seed, channels, height, width, changes):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    images = np.repeat(random.integers(256, size=(1, channels, height, width), dtype=np.uint8), 17, 0)
    for _ in range(changes):
        images[tuple(random.integers(images.shape))] ^= 255
    assert_equals_plain(
        models.make_encoder("small", images.shape[1:], slope=0.9, pad_frames="off"), torch.tensor(images)
    )


@torch.no_grad()
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("name", ["nature", "small", "der", "rnd"])
def test_a_lone_frame_needs_no_call_to_convolution(montezuma, name, whiten, monkeypatch):
    obs_normaliser = normalisers.ObsNormaliser((1, 84, 84), 5) if whiten else None
    if obs_normaliser:
        obs_normaliser.observe(montezuma)
    encoder = models.place(encoders.for_one_game(models.make_encoder(name, (4, 84, 84))), CPU)
    expected = plain(encoder, montezuma[5:6], obs_normaliser).float()
    monkeypatch.delattr(F, "conv2d")
    assert_each_close([encoder(montezuma[5:6], obs_normaliser)], [expected], 1e-4 if whiten else 1e-5)


@torch.no_grad()
def test_a3c_and_the_q_learners_multiply_a_lone_frame_and_ppo_convolves_it(montezuma, monkeypatch):
    frame = montezuma[:1]
    a3c = models.A3cPolicy(frame.shape[1:], 4, "small", lstm=False, whitening=None)
    q_network = models.QNetwork(frame.shape[1:], 4, "nature", 8, dueling=False, sigma0=0.0, head={"kind": "q"})
    ppo = models.PpoPolicy(frame.shape[1:], 4, "rnd", recurrent=False, heads="residual", streams=1)
    calls = []
    convolve = F.conv2d
    monkeypatch.setattr(F, "conv2d", lambda *arguments: calls.append(1) or convolve(*arguments))
    a3c.encoder(frame)
    q_network.encoder(frame)
    assert not calls
    ppo.encoder(frame)
    assert len(calls) == 3


@torch.no_grad()
def test_a_lone_frame_too_large_for_one_product_gives_the_plain_numbers():
    frame = torch.randint(256, (1, 4, 210, 160), dtype=torch.uint8)
    encoder = encoders.for_one_game(models.make_encoder("nature", frame.shape[1:], pad_frames="off"))
    assert_each_close([encoder(frame)], [plain(encoder, frame, None).float()], 1e-5)


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 6), st.integers(5, 14), st.integers(5, 14), st.booleans())
def test_a_lone_convolution_of_any_shape_and_layout(channels, size, stride, height, width, channels_last):
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    conv = torch.nn.Conv2d(channels, 3, size, stride).double().to(memory_format=layout)
    frame = torch.randn(3, channels, height, width + 2).double().contiguous(memory_format=layout)[1:2, :, :, 1:-1]
    torch.testing.assert_close(convolutions.lone_convolution(frame, conv, 0.25), conv(0.25 * frame))


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 3, 84, 84), (1, 5, 84, 84), (1, 4, 7, 84), (1, 4, 2, 2)])
def test_a_lone_frame_of_the_wrong_shape_is_an_error(shape):
    with pytest.raises(RuntimeError):
        encoders.for_one_game(models.make_encoder("nature", (4, 84, 84)))(torch.zeros(shape, dtype=torch.uint8))


def test_a_batch_is_searched_once_for_networks_of_one_shape_and_again_if_it_changes(montezuma, monkeypatch):
    searches = []
    search = patches._new_patches
    monkeypatch.setattr(patches, "_new_patches", lambda *args: (searches.append(args), search(*args))[1])
    images = montezuma.clone()
    online, target, other = (models.make_encoder(name, (4, 84, 84)) for name in ("nature", "nature", "der"))
    obs_normaliser = normalisers.ObsNormaliser((1, 84, 84), 5)
    obs_normaliser.observe(montezuma[:20])
    with patches.reusing_plans():
        assert_equals_plain(online, images)
        assert_equals_plain(target, images)
        assert len(searches) == 1
        assert_equals_plain(online, images, obs_normaliser)  # whitening needs each patch's place, which sorting loses
        assert_equals_plain(target, images, obs_normaliser)
        assert len(searches) == 2
        assert_equals_plain(other, images)
        assert_equals_plain(online, images.flip(0))
        images[3] = 255 - images[3]
        assert_equals_plain(online, images)
        assert len(searches) == 5
    assert_equals_plain(online, images)
    assert len(searches) == 6


@given(st.integers(0, 2**31), st.integers(1, 40), st.integers(1, 33), st.sampled_from(["u1", "i8", "f4"]))
def test_the_distinct_rows_are_numpys(seed, rows, width, dtype):
    random = np.random.default_rng(seed)
    table = np.zeros((rows, width), dtype)
    table[np.arange(rows), random.integers(width, size=rows)] = random.integers(3, size=rows)
    kept, numbers = repeats.distinct(table)
    assert np.array_equal(table[kept][numbers], table)
    if dtype == "i8":  # rows that differ only in the top bits of a word can share a hash
        assert len(kept) == len(np.unique(table, axis=0))


def test_rows_with_one_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(repeats, "_multipliers", lambda count: np.zeros(count, np.uint64))
    table = np.random.default_rng(0).integers(2, size=(50, 3))
    kept, numbers = repeats.distinct(table)
    assert np.array_equal(table[kept][numbers], table)


@pytest.mark.parametrize(("name", "size"), [("nature", 84), ("small", 81)])
def test_sorting_finds_repeats_that_are_not_neighbours_and_gives_the_plain_numbers(montezuma, name, size, monkeypatch):
    images = montezuma[:1, :, :size, :size].repeat(32, 1, 1, 1)
    images[::2, -1, 10:14, 12] ^= 255  # two frames take turns
    encoder = models.make_encoder(name, images.shape[1:], pad_frames="off")
    rows = []
    linear = dense.linear
    monkeypatch.setattr(dense, "linear", lambda x, *rest: rows.append(len(x)) or linear(x, *rest))
    with patches.reusing_plans():
        assert_equals_plain(encoder, images)
    sorted_rows = rows.copy()
    rows.clear()
    encoder(images)
    assert len(rows) == len(encoder.layers) // 2
    assert all(fewer < more for fewer, more in zip(sorted_rows, rows, strict=True))


@given(st.integers(0, 2**31), st.integers(1, 9), st.integers(1, 5), st.integers(0, 1))
def test_a_window_of_any_size_and_stride_sees_each_of_its_entries(seed, size, stride, axis):
    mask = np.random.default_rng(seed).random((13, 11, 2)) < 0.1
    windows = np.lib.stride_tricks.sliding_window_view(mask, size, axis).any(-1)
    expected = windows.take(range(0, windows.shape[axis], stride), axis)
    assert np.array_equal(patches._any_in_windows(mask, axis, size, stride), expected)


def test_a3c_shares_the_patches_of_one_games_segment(montezuma, monkeypatch):
    encoder = models.A3cPolicy(montezuma.shape[1:], 4, "small", lstm=False, whitening=None).encoder
    monkeypatch.delattr(convolutions, "first_convolution")
    assert_equals_plain(encoder, montezuma[:6])


@pytest.mark.parametrize("pad_frames", ["off", "on"])
def test_an_update_of_double_dqn_searches_two_batches_for_its_three_passes(montezuma, pad_frames, monkeypatch):
    searches = []
    search = patches._new_patches
    monkeypatch.setattr(patches, "_new_patches", lambda *args: (searches.append(args), search(*args))[1])
    agent = train_dqn.Agent(train_dqn.Config(encoder="der", hidden=8, pad_frames=pad_frames), (4, 84, 84), 3, CPU)
    ones = torch.ones(len(montezuma))
    agent.update(montezuma, ones.long(), ones, ones, montezuma.flip(0), ones)
    assert len(searches) == 2


def test_small_frames_get_the_tiny_encoder_with_a_note_and_smaller_ones_are_refused(capsys):
    assert models.make_encoder("rnd", (1, 23, 23)).num_features == 400
    assert "tiny" in capsys.readouterr().err
    with pytest.raises(UsageError, match="--frame-size"):
        models.make_encoder("rnd", (4, 6, 6))


def test_the_networks_have_the_sizes_of_the_papers_code():
    def size(network):
        return sum(weight.numel() for weight in network.parameters())

    cnn, gru = (models.PpoPolicy((4, 84, 84), 18, "rnd", recurrent, "residual", 2) for recurrent in (False, True))
    rnd = models.make_bonus(frame_shape=(1, 84, 84), num_actions=18, per_action=False, settings={"bonus": "rnd"})
    assert list(map(size, (cnn, gru, rnd.target, rnd.predictor))) == [1_223_156, 1_227_444, 1_677_984, 2_203_296]


@pytest.mark.slow
@pytest.mark.parametrize("script", [train_rnd, train_a3c])
def test_the_policy_trainers_learn_with_impala(script):
    sizes = {"num_envs": 2, "rollout_steps": 2, "minibatches": 1, "epochs": 1, "bonus": "none"}
    own = sizes if script is train_rnd else {"workers": 1, "eval_steps": 0}
    run = script.train(script.Config(env="toys:Dots-v0", encoder="impala", total_steps=8, threads=1, **own))
    first = checkpoints.read(run / "checkpoints" / "previous.pt").parts["policy"]
    unchanged = [key for key, value in latest(run).parts["policy"].items() if value.equal(first[key])]
    assert unchanged == []  # spectral norm's vectors too, which A3C's workers must hand back
