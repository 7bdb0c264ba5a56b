"""The search for repeated patches, against comparing the patches themselves."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import models
from atarilab.kernels import patches, repeats


def images(seed, count, height, width, channels, dtype=np.uint8):
    """One background, with a few marks. Each mark is on a random half of the samples."""
    random = np.random.default_rng(seed)
    pixels = random.integers(255, size=(1, height, width, channels)).repeat(count, 0).astype(dtype)
    for _ in range(8):
        pixels[(random.random(count) < 0.5, *random.integers(pixels.shape[1:]))] += 1
    return pixels


def patches_of(pixels, size, stride):
    """[h, w, B, entries]"""
    windows = sliding_window_view(pixels, (size, size), (1, 2))[:, ::stride, ::stride]
    return windows.reshape(*windows.shape[:3], -1).transpose(1, 2, 0, 3)


def count_distinct(actual):
    return sum(len({patch.tobytes() for patch in place}) for line in actual for place in line)


@given(
    st.integers(0, 2**31),
    st.sampled_from([1, 2, 17, repeats.SMALL_BATCH, repeats.SMALL_BATCH + 1]),
    st.tuples(st.integers(20, 31), st.integers(20, 31), st.integers(1, 4)),
    st.sampled_from([(8, 4), (5, 5), (4, 8), (3, 1), (6, 4)]),
    st.sampled_from([np.uint8, np.float32]),
)
def test_each_patch_is_given_the_row_of_an_equal_one_through_two_layers(seed, count, shape, window, dtype):
    pixels = images(seed, count, *shape, dtype)
    size, stride = window
    found = repeats.find(pixels, size, stride)
    first = patches_of(pixels, size, stride)
    np.testing.assert_array_equal(first[found.new][found.rows()], first)
    found.widen(2, 2)
    second = patches_of(first.transpose(2, 0, 1, 3), 2, 2)
    np.testing.assert_array_equal(second[found.new][found.rows()], second)


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (5, 5)])
def test_a_small_batch_computes_each_distinct_patch_once_in_any_order(size, stride):
    pixels = images(0, 32, 30, 30, 4)
    distinct = count_distinct(patches_of(pixels, size, stride))
    assert repeats.find(pixels, size, stride).new.sum() == distinct
    assert repeats.OfPreviousSample(pixels, size, stride).new.sum() > 2 * distinct


def test_colliding_hashes_lose_matches_and_make_no_false_ones(monkeypatch):
    pixels = images(0, 32, 24, 24, 4)
    actual = patches_of(pixels, 8, 4)
    monkeypatch.setattr(repeats, "_hashes", lambda tiles: np.zeros(tiles.shape[:2], np.uint16))
    found = repeats.find(pixels, 8, 4)
    assert found.new.sum() > count_distinct(actual)
    np.testing.assert_array_equal(actual[found.new][found.rows()], actual)


@pytest.mark.parametrize(
    ("count", "with_grad", "shares"), [(15, True, False), (32, True, True), (32, False, False), (64, False, True)]
)
def test_a_small_batch_is_searched_only_for_a_backward_pass(count, with_grad, shares, monkeypatch):
    calls = []
    monkeypatch.setattr(patches, "convolve", lambda *arguments: calls.append(arguments))
    with torch.set_grad_enabled(with_grad):
        models.make_encoder("small", (4, 20, 20))(torch.zeros(count, 4, 20, 20, dtype=torch.uint8))
    assert bool(calls) == shares
