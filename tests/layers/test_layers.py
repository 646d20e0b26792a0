"""The modules, and the inputs that break them elsewhere."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import Calls
from networks import Layers
from torch import nn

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


@pytest.mark.parametrize("momentum, tracks", [(0.1, True), (None, True), (0.1, False)])
def test_conditional_batch_norm(momentum, tracks):
    layer = ConditionalBatchNorm2d(3, 4, momentum=momentum)
    plain = nn.BatchNorm2d(3, momentum=momentum, affine=False)
    layer.norm.track_running_stats = plain.track_running_stats = tracks
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    x, labels = 5 + 2 * torch.randn(6, 3, 2, 2), torch.tensor([3, 0, 3, 1, 1, 3], dtype=torch.uint8)
    for training in (True, True, False):
        rows = zip(plain.train(training)(x), labels.tolist(), strict=True)
        want = [y * layer.weight[c].view(3, 1, 1) + layer.bias[c].view(3, 1, 1) for y, c in rows]
        torch.testing.assert_close(layer.train(training)(x, labels), torch.stack(want))


def test_an_initialiser_for_batch_norm_reaches_the_classes_weights():
    layer = ConditionalBatchNorm2d(3, 4)
    for model in copy.deepcopy(layer).double(), layer:
        assert model.weight.eq(1).all()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                nn.init.constant_(module.weight, 2)
                module.bias.data.fill_(3)
        assert model.weight.eq(2).all() and model.bias.eq(3).all()
    assert [name for name, _ in layer.named_parameters(remove_duplicate=False)] == [
        "weight",
        "bias",
    ]


@pytest.mark.parametrize("wrong", [4, -1])
def test_labels_are_checked_before_they_move_to_a_device(wrong):
    layer, x = ConditionalBatchNorm2d(3, 4, device="meta"), torch.ones(2, 3, 1, 1, device="meta")
    assert layer(x, torch.tensor([0, 3], device="cpu")).shape == x.shape
    with pytest.raises(ValueError, match=f"got {wrong}"):
        layer(x, torch.tensor([0, wrong], device="cpu"))


@pytest.mark.filterwarnings("ignore:an equalized layer")
def test_pickles_of_version_0_2_compute_the_same():
    stored = torch.load(Path(__file__).parents[1] / "stored/layers-0.2.pt", weights_only=False)
    with torch.device("cpu"):
        for layer, args, want in stored["layers"].values():
            layer.load_state_dict(layer.state_dict())
            torch.testing.assert_close(layer(*args), want)
        torch.manual_seed(1)
        assert list(stored["sampler"]) == stored["batches"]
    norm = stored["layers"]["norm"][0]
    assert norm.norm.weight is norm.weight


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


def test_a_penalty_skips_the_weights_first_gradient(device):
    layer, x = modegan.ResizeConv2d(3, 4), torch.randn(2, 3, 4, 4, requires_grad=True)
    for wanted, flags in ([x], (True, False, False)), ([layer.weight], (False, True, False)):
        y = layer(x).sum()
        with Calls() as calls:
            torch.autograd.grad(y, wanted, create_graph=True)
        assert [args[-3:] for _, args in calls.seen] == [flags]
