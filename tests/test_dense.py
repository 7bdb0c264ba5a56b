"""The fast dense products give the numbers of torch's own."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F

import support
from atarilab.kernels import dense

pytestmark = pytest.mark.skipif(not dense.AVAILABLE, reason="needs oneDNN")


@pytest.mark.parametrize("shape", [(32, 600), (7, 5, 600), (33, 1, 600)])
@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize("way", ["OneDnn", "Transposed"])
def test_outputs_and_gradients(shape, with_bias, way, monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", way == "OneDnn")
    leaves = [torch.randn(size, requires_grad=True) for size in [shape, (200, 700), (200,)][: 2 + with_bias]]
    results = []
    for function, dtype in ((dense.linear, torch.float32), (F.linear, torch.float64)):
        x, weight, *bias = (leaf.to(dtype) for leaf in leaves)
        output = function(x, weight[:, 100:], *bias)  # a slice, as in the GRU
        results.append(support.with_gradients(output, leaves))
    assert way in dense.linear(leaves[0].flatten(0, -2), leaves[1][:, 100:]).grad_fn.name()
    support.assert_each_close(*results, 1e-5)


@pytest.mark.parametrize("rows", [1, 2, 32, 65])
@pytest.mark.parametrize("way", ["OneDnn", "Transposed"])
def test_a_large_weight_gives_the_same_numbers_with_and_without_a_gradient(rows, way, monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", way == "OneDnn")
    leaves = [torch.randn(size, requires_grad=True) for size in [(rows, 1, 2048), (512, 2048), (512,)]]
    results = []
    for function, dtype in ((dense.linear, torch.float32), (F.linear, torch.float64)):
        output = function(*(leaf.to(dtype) for leaf in leaves))
        results.append(support.with_gradients(output, leaves))
    support.assert_each_close(*results, 1e-5)
    with torch.no_grad():
        assert dense.linear(*leaves).equal(results[0][0])


def test_one_row_goes_to_onednn_only_with_a_weight_too_large_for_the_cache(monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", True)
    x = torch.randn(1, 2048, requires_grad=True)
    assert "OneDnn" in dense.linear(x, torch.randn(512, 2048)).grad_fn.name()
    assert "OneDnn" not in dense.linear(x, torch.randn(256, 2048)).grad_fn.name()
    assert "OneDnn" not in dense.linear(x, torch.randn(512, 2049)[:, 1:]).grad_fn.name()


@pytest.mark.parametrize(
    ("shape", "outputs"), [((2048,), 512), ((1, 2048), 512), ((1, 1, 2048), 512), ((32, 2048), 512), ((32, 10**5), 1)]
)
@pytest.mark.parametrize("onednn", [False, True])
def test_an_output_can_be_changed_in_place(shape, outputs, onednn, monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", onednn)
    x, weight = torch.randn(shape), torch.randn(outputs, shape[-1], requires_grad=True)
    found, expected = (torch.autograd.grad(f(x, weight).mul_(2).sum(), weight) for f in (dense.linear, F.linear))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("with_gradient", [False, True])
def test_forward_mode_gives_the_tangent(rows, with_gradient, monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", True)
    x, tangent, weight = torch.randn(rows, 2048), torch.randn(rows, 2048), torch.randn(512, 2048)
    with torch.set_grad_enabled(with_gradient), forward_ad.dual_level():
        found = forward_ad.unpack_dual(dense.linear(forward_ad.make_dual(x, tangent), weight)).tangent
    torch.testing.assert_close(found, tangent @ weight.T, atol=1e-3, rtol=1e-4)


def test_padding_leaves_few_shapes_and_wastes_at_most_a_quarter(monkeypatch):
    monkeypatch.setattr(dense, "use_onednn", True)
    sizes = {rows: dense.padded(rows) for rows in range(1, 100_000)}
    assert all(rows <= size <= rows * 1.25 for rows, size in sizes.items())
    assert len(set(sizes.values())) < 64
