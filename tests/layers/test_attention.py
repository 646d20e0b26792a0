"""Attention's kernel, and the path that a GPU takes, against the formula in float64."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modegan import SelfAttention2d
from modegan.ops import attention as ops

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
# Batch, keys, values, height, width.
SIZES = [(3, 1, 1, 1, 1), (2, 2, 8, 4, 4), (1, 5, 19, 13, 11), (5, 17, 70, 9, 8), (9, 8, 8, 3, 23)]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def oracle(x, keys):
    query, key, value = x[:, :keys], x[:, keys : 2 * keys], x[:, 2 * keys :]
    scores = torch.einsum("ncij,nckl->nijkl", query, key)
    weights = (scores - scores.logsumexp((3, 4), keepdim=True)).exp()
    return torch.einsum("nijkl,nckl->ncij", weights, value)


def derivatives(function, x, keys):
    """The value, the gradient, and the gradient of a loss that has a penalty too."""
    y = function(x := x.detach().requires_grad_(), keys)
    grad = torch.arange(y.numel()).remainder(7).sub(3).view(y.shape).to(y) / 4
    (first,) = torch.autograd.grad(y, x, grad, retain_graph=True)
    (slope,) = torch.autograd.grad(y, x, grad, create_graph=True)
    return y, first, *torch.autograd.grad(slope.square().sum() + (y * grad).sum(), x)


def compare(function, x, keys, orders=3):
    pairs = zip(derivatives(function, x, keys), derivatives(oracle, x.double(), keys), strict=True)
    for got, want in list(pairs)[:orders]:
        assert got.dtype == x.dtype
        assert (got - want).norm() <= TOLERANCES[x.dtype] * want.norm()


def draw(n, keys, values, *size):
    return torch.randn(n, 2 * keys + values, *size) / keys**0.25


@LAYOUTS
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_values_and_derivatives(path, dtype, layout):
    for size in SIZES:
        x = draw(*size).to(dtype, memory_format=layout)
        compare(ops.attention, x, size[1], orders=3 if dtype.itemsize > 2 else 2)


@LAYOUTS
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_the_path_of_a_gpu(device, size, layout):
    compare(ops.fused, draw(*size).contiguous(memory_format=layout), size[1])


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_share_one_image(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        compare(ops.attention, draw(1, 4, 9, 21, 19), 4)
    finally:
        torch.set_num_threads(before)


def test_scores_far_beyond_the_range_of_exp(path):
    x = torch.randint(-40, 40, (2, 7, 9, 9)).float()
    assert_close(ops.attention(x, 2), oracle(x.double(), 2).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_key_spoils_its_own_image_alone(path, value):
    x = draw(3, 2, 3, 5, 5).abs()
    x[1, 2, 4, 4] = value
    for result in derivatives(ops.attention, x, 2)[:2]:
        assert result[1].isnan().any() and result[::2].isfinite().all()


@LAYOUTS
def test_the_operators(layout):
    x, last = draw(2, 2, 3, 4, 5).to(memory_format=layout), layout == torch.channels_last
    torch.library.opcheck(torch.ops.modegan.attention, (x.requires_grad_(), 2, last))
    torch.library.opcheck(
        torch.ops.modegan.attention_backward, (x[:, 4:].detach(), x.detach(), 2, last)
    )
    for keys in 0, 4, 2**62:
        with pytest.raises((ValueError, RuntimeError), match="x must have shape"):
            torch.ops.modegan.attention(x, keys, last)
    with pytest.raises((ValueError, RuntimeError), match="grad must have shape"):
        torch.ops.modegan.attention_backward(x, x, 2, last)


@pytest.mark.parametrize("name", ["query", "key", "value", "out"])
@pytest.mark.parametrize("change", ["hook", "forward", "wrapped", "3x3"])
def test_a_changed_child_is_called(device, name, change):
    layer, x = SelfAttention2d(16).double(), torch.randn(2, 16, 4, 5).double()
    nn.init.ones_(layer.gamma)
    conv = getattr(layer, name)
    if change == "hook":
        conv.register_forward_hook(lambda _, args, y: 2 * y)
    elif change == "forward":
        conv.forward = lambda x: 2 * nn.Conv2d.forward(conv, x)
    else:
        wider = nn.Conv2d(conv.in_channels, conv.out_channels, 3, padding=1).double()
        setattr(layer, name, wider if change == "3x3" else nn.Sequential(conv, nn.Tanh()))
    parts = torch.cat([layer.query(x), layer.key(x), layer.value(x)], 1)
    assert_close(layer(x), x + layer.out(oracle(parts, 2)))


def test_a_global_hook_sees_the_children(device):
    layer, seen = SelfAttention2d(16), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        layer(torch.randn(2, 16, 4, 5))
    assert seen == set(layer.modules())


def test_nothing_quadratic_is_kept_for_the_backward_pass(device):
    layer, x, sizes = SelfAttention2d(16), torch.randn(1, 16, 32, 32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: 0):
        layer(x)
    assert max(sizes) <= x.numel()


@LAYOUTS
@pytest.mark.parametrize(
    "norm", [None, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_the_layer_and_its_gradients(device, norm, layout):
    layer = SelfAttention2d(24).double().eval()
    nn.init.constant_(layer.gamma, 0.7)
    for conv in list(layer.children()) if norm else ():
        norm(conv).eval()
    x = torch.randn(2, 24, 5, 7).to(torch.float64, memory_format=layout).requires_grad_()
    got = layer(x)
    parts = torch.cat([layer.query(x), layer.key(x), layer.value(x)], 1)
    want = x + layer.gamma * layer.out(oracle(parts, 3))
    assert got.is_contiguous(memory_format=layout)
    inputs = x, *layer.parameters()
    assert_close(*([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in (got, want)))
