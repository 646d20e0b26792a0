"""The modules, and the inputs that break them elsewhere."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import Calls, assert_near
from networks import Layers, dcgan_init
from torch import nn
from torch.nn.utils import parametrizations

import modegan
from modegan import (
    ConditionalBatchNorm2d,
    InstanceNoise,
    MinibatchStdDev,
    PixelNorm,
    ResizeConv2d,
    SelfAttention2d,
)

pytestmark = pytest.mark.usefixtures("device")

EQUALIZED = {
    "linear": (lambda **kw: modegan.EqualizedLinear(64, 48, **kw), (5, 64), F.linear),
    "conv": (
        lambda **kw: modegan.EqualizedConv2d(16, 24, 3, 2, groups=2, **kw),
        (2, 16, 5, 5),
        lambda x, w, b: F.conv2d(x, w, b, 2, groups=2),
    ),
    "resize": (
        lambda **kw: modegan.EqualizedResizeConv2d(16, 24, **kw),
        (2, 16, 4, 4),
        lambda x, w, b: F.conv2d(F.interpolate(x, scale_factor=2), w, b, padding=1),
    ),
}
equalized = pytest.mark.parametrize("make, shape, plain", EQUALIZED.values(), ids=EQUALIZED)


def test_empty_batch(path):
    model = Layers()
    x = torch.zeros(0, 3, 2, 4, requires_grad=True)
    y = model(x, torch.zeros(0, dtype=torch.int64))
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 6, 8, 16), x.shape)
    assert not any(p.grad.any() for p in model.parameters())


def test_resize_conv_takes_the_place_of_a_conv():
    conv, layer = nn.Conv2d(3, 5, 5, padding=2), ResizeConv2d(3, 5, 5)
    layer.load_state_dict(conv.state_dict())
    x = torch.randn(2, 3, 4, 6)
    assert isinstance(layer, nn.Conv2d)
    torch.testing.assert_close(layer(x), conv(F.interpolate(x, scale_factor=2)))
    torch.testing.assert_close(layer(x[0]), layer(x)[0])


def test_resize_conv_keeps_only_its_input_and_weight():
    layer, x, saved = ResizeConv2d(3, 5), torch.randn(2, 3, 4, 6), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda _: None):
        layer(x)
    assert saved == [x.shape, layer.weight.shape, layer.bias.shape]


@pytest.mark.parametrize("n, sizes", [(10, [4, 6]), (6, [6]), (3, [3]), (8, [4, 4])])
def test_the_last_group_takes_the_remainder(path, n, sizes):
    x = torch.randn(n, 2, 3, 3)
    want = torch.cat([g.std(0, correction=0).mean().expand(len(g)) for g in x.split(sizes)])
    torch.testing.assert_close(MinibatchStdDev(4)(x)[:, 2, 1, 1], want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_stddev_without_spread(path, dtype):
    one = 300 * torch.rand(1, 3, 4, 4)
    for x, labels in [
        (one, None),
        (one.repeat(3, 1, 1, 1), None),
        (torch.randn(3, 3, 4, 4), torch.arange(3)),
    ]:
        x = x.to(dtype).requires_grad_()
        y = MinibatchStdDev()(x, labels)
        (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert y[:, 3].flatten().tolist() == pytest.approx([1e-4] * (16 * len(x)), rel=1e-3)
        assert torch.equal(gradient, torch.ones_like(x))
        assert torch.autograd.grad(gradient.sum(), x)[0].isfinite().all()


def test_stddev_of_large_half_values(path):
    x = (300 + torch.randn(8, 16, 4, 4)).half()
    want = x.double().std(0, correction=0).mean().item()
    assert MinibatchStdDev()(x)[0, -1, 0, 0].item() == pytest.approx(want, rel=1e-3)
    assert MinibatchStdDev()(torch.tensor([[300.0], [-300.0]]).half())[0, 1] == 300


def test_pixel_norm_of_extreme_half_values(path):
    x = torch.tensor([300, 1e-4, 0]).half()[:, None].expand(3, 8)
    assert PixelNorm()(x)[:, 0].tolist() == pytest.approx([1, 0.5**0.5, 0], abs=1e-3)


@equalized
def test_equalized_formula(make, shape, plain):
    layer, x = make(gain=3.0, lr_multiplier=0.1), torch.randn(shape)
    assert layer.weight.std().item() == pytest.approx(10, rel=0.1)
    nn.init.normal_(layer.bias)
    scale = 3.0 * 0.1 / math.sqrt(layer.weight[0].numel())
    torch.testing.assert_close(layer(x), plain(x, layer.weight * scale, layer.bias * 0.1))


@equalized
def test_equalized_layers_keep_their_scale_under_an_initialiser(make, shape, plain):
    layer, x = make(), torch.randn(shape)
    before, weight = layer(x).std().item(), layer.weight.clone()
    nn.Sequential(layer).apply(dcgan_init)
    assert not torch.equal(layer.weight, weight)
    assert layer(x).std().item() == pytest.approx(before, rel=0.2)


@equalized
def test_apply_leaves_other_edits_alone(make, shape, plain):
    layer = make()
    want = layer.weight.clamp(-0.5, 0.5)
    layer.apply(lambda m: m.weight.data.clamp_(-0.5, 0.5))
    layer.apply(lambda m: m.bias.data.normal_())
    assert torch.equal(layer.weight, want)


@equalized
@pytest.mark.parametrize(
    "norm",
    [nn.utils.spectral_norm, parametrizations.spectral_norm],
    ids=["hook", "parametrization"],
)
def test_spectral_norm_gives_an_effective_norm_of_one(make, shape, plain, norm):
    layer, x = norm(make(), n_power_iterations=300), torch.randn(shape)
    y = layer(x)
    weight = layer.eval().weight
    torch.testing.assert_close(y, plain(x, weight, layer.bias))
    assert torch.linalg.matrix_norm(weight.flatten(1), 2).item() == pytest.approx(1, abs=0.01)


@equalized
def test_weight_norm_changes_nothing_at_first(make, shape, plain):
    layer, x = make(), torch.randn(shape)
    torch.testing.assert_close(layer(x), parametrizations.weight_norm(layer)(x))


def test_conditional_batch_norm():
    layer, plain = ConditionalBatchNorm2d(3, 4), nn.BatchNorm2d(3, affine=False)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    x, labels = 5 + 2 * torch.randn(6, 3, 2, 2), torch.tensor([3, 0, 3, 1, 1, 3], dtype=torch.uint8)
    for training in (True, False):
        rows = zip(plain.train(training)(x), labels.tolist(), strict=True)
        want = [y * layer.weight[c].view(3, 1, 1) + layer.bias[c].view(3, 1, 1) for y, c in rows]
        torch.testing.assert_close(layer.train(training)(x, labels), torch.stack(want))


@pytest.mark.parametrize("shape", [(2, 16, 7, 7), (2, 16, 1, 1), (1, 4, 3, 5)], ids=str)
def test_attention(shape):
    layer, x = SelfAttention2d(shape[1]), torch.randn(shape)
    assert torch.equal(layer(x), x)
    nn.init.constant_(layer.gamma, 0.5)
    q, k, v = (conv(x).flatten(2).mT for conv in (layer.query, layer.key, layer.value))
    mixed = F.scaled_dot_product_attention(q, k, v, scale=1.0).mT.reshape(len(x), -1, *shape[2:])
    torch.testing.assert_close(layer(x), x + 0.5 * layer.out(mixed))


def test_instance_noise():
    layer, x = InstanceNoise(0.3), torch.ones(100_000)
    assert (layer(x) - x).square().mean().sqrt().item() == pytest.approx(0.3, rel=0.02)
    assert torch.equal(layer.eval()(x), x)


@pytest.mark.parametrize(
    "options", [{}, {"stride": 2}, {"dilation": 2}, {"padding_mode": "reflect"}]
)
def test_a_wide_equalized_conv_equals_pytorchs(options, device):
    layer, x = modegan.EqualizedConv2d(32, 40, 3, padding=1, **options), torch.randn(4, 32, 9, 8)
    stock = nn.Conv2d(32, 40, 3, padding=1, **options).double()
    stock.load_state_dict({"weight": layer.weight * layer.scale, "bias": layer.bias.data.normal_()})
    with Calls() as calls:
        assert_near(layer(x), stock(x.double()), 2e-6)
    if device == "cpu" and modegan.build_info().cpu != "portable":
        assert len(calls.seen) == (not options)


def test_a_penalty_skips_the_weights_first_gradient(device):
    layer, x = modegan.ResizeConv2d(3, 4), torch.randn(2, 3, 4, 4, requires_grad=True)
    for wanted, flags in ([x], (True, False, False)), ([layer.weight], (False, True, False)):
        y = layer(x).sum()
        with Calls() as calls:
            torch.autograd.grad(y, wanted, create_graph=True)
        assert [args[-3:] for _, args in calls.seen] == [flags]
