"""Equalized layers, under initialisers, checkpoints and spectral norm."""

import copy
import io
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import Calls, assert_near
from networks import dcgan_init
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import modegan

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error:an equalized")]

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


spectral = pytest.mark.parametrize(
    "norm, remove",
    [
        (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
        (
            parametrizations.spectral_norm,
            partial(parametrize.remove_parametrizations, tensor_name="weight"),
        ),
    ],
    ids=["hook", "parametrization"],
)


def from_numpy(layer):
    values = np.random.default_rng(0).normal(0, 0.02, layer.weight.shape)
    layer.weight.data = torch.tensor(values).to(layer.weight)


def from_a_plain_checkpoint(layer):
    plain = nn.Linear(layer.weight[0].numel(), len(layer.weight))
    layer.load_state_dict({"weight": plain.weight.view_as(layer.weight), "bias": plain.bias})


DRAWS = {
    "dcgan": dcgan_init,
    "kaiming": lambda m: nn.init.kaiming_normal_(m.weight),
    "generator": lambda m: m.weight.data.normal_(
        0, 0.02, generator=torch.Generator(m.weight.device)
    ),
    "numpy": from_numpy,
}
WRITES = DRAWS | {"checkpoint": from_a_plain_checkpoint}


@equalized
def test_equalized_formula(make, shape, plain):
    layer, x = make(gain=3.0, lr_multiplier=0.1), torch.randn(shape)
    assert layer.weight.std().item() == pytest.approx(10, rel=0.1)
    nn.init.normal_(layer.bias)
    scale = 3.0 * 0.1 / math.sqrt(layer.weight[0].numel())
    torch.testing.assert_close(layer(x), plain(x, layer.weight * scale, layer.bias * 0.1))


@equalized
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_equalized_layers_keep_their_scale_under_an_initialiser(make, shape, plain, draw):
    layer, x = make(), torch.randn(shape)
    before, weight = layer(x).std().item(), layer.weight.clone()
    layer.apply(draw)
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
@spectral
def test_spectral_norm_gives_an_effective_norm_of_one(make, shape, plain, norm, remove):
    layer, x = norm(make(), n_power_iterations=300), torch.randn(shape)
    y = layer(x)
    weight = layer.eval().weight
    torch.testing.assert_close(y, plain(x, weight, layer.bias))
    assert torch.linalg.matrix_norm(weight.flatten(1), 2).item() == pytest.approx(1, abs=0.01)


@equalized
def test_weight_norm_changes_nothing_at_first(make, shape, plain):
    layer, x = make(), torch.randn(shape)
    torch.testing.assert_close(layer(x), parametrizations.weight_norm(layer)(x))


@pytest.mark.parametrize(
    "options", [{}, {"stride": 2}, {"dilation": 2}, {"padding_mode": "reflect"}]
)
@pytest.mark.parametrize("outputs", [4, 40])
def test_a_wide_equalized_conv_equals_pytorchs(outputs, options, device):
    layer = modegan.EqualizedConv2d(32, outputs, 3, padding=1, **options)
    x = torch.randn(4, 32, 9, 8)
    stock = nn.Conv2d(32, outputs, 3, padding=1, **options).double()
    stock.load_state_dict({"weight": layer.weight * layer.scale, "bias": layer.bias.data.normal_()})
    with Calls() as calls:
        assert_near(layer(x), stock(x.double()), 2e-6)
    if device == "cpu" and modegan.build_info().cpu != "portable":
        assert len(calls.seen) == (not options)


@equalized
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("earlier_calls", [0, 5])
def test_plain_weights_are_reported_once_and_kept(make, shape, plain, write, earlier_calls):
    layer, x = make(), torch.randn(shape)
    for _ in range(earlier_calls):
        layer(x)
    write(layer)
    written = layer.weight.clone()
    with pytest.warns(UserWarning, match="reset_parameters") as caught:
        layer(x), layer(x)
    assert len(caught) == 1 and torch.equal(layer.weight, written)
    layer.scale = 1
    torch.testing.assert_close(layer(x), plain(x, written, layer.bias))


def test_plain_weights_are_reported_late_in_a_run():
    layer, x = modegan.EqualizedLinear(8, 8), torch.randn(8)
    with pytest.warns(UserWarning, match="reset_parameters"):
        for step in range(201):
            if step == 150:
                dcgan_init(layer)
            layer(x)


def test_plain_weights_are_reported_under_compile():
    torch.compiler.reset()
    layer = modegan.EqualizedLinear(8, 8)
    dcgan_init(layer)
    with pytest.warns(UserWarning, match="reset_parameters"):
        torch.compile(layer, fullgraph=True, backend="eager")(torch.randn(8))


def test_right_weights_are_not_reported():
    zero, x = modegan.EqualizedLinear(8, 8), torch.ones(8)
    nn.init.zeros_(zero.weight)
    assert not zero(x).any()
    zero.weight.data += 1e-3  # As training would.
    assert zero(x).all()
    assert all(modegan.EqualizedLinear(n, 1)(x[:n]).any() for n in (1, 2, 3, 8) * 50)


@equalized
@pytest.mark.parametrize("size", [3.0, 0.05])
def test_a_little_noise_leaves_trained_weights_alone(make, shape, plain, size):
    layer = make()
    want = layer.weight.data.mul_(size).clone()
    layer.apply(lambda m: m.weight.data.add_(1e-6 * torch.randn_like(m.weight)))
    torch.testing.assert_close(layer.weight, want, rtol=0, atol=1e-5)


@equalized
@spectral
def test_removing_spectral_norm_keeps_the_output(make, shape, plain, norm, remove):
    trained, layer, x = norm(make()), norm(make()).eval(), torch.randn(shape)
    trained(x)
    want = trained.eval()(x)
    layer.load_state_dict(trained.state_dict())
    remove(layer)  # Before any call.
    torch.save(layer.state_dict(), file := io.BytesIO())
    loaded = make()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for model in layer, loaded, copy.deepcopy(layer), layer.apply(lambda _: None):
        torch.testing.assert_close(model(x), want)


@equalized
@pytest.mark.parametrize(
    "norm, leave", [(parametrizations.spectral_norm, False), (parametrizations.weight_norm, True)]
)
def test_a_removal_that_restores_the_weight_keeps_the_scale(make, shape, plain, norm, leave):
    layer, x = make(), torch.randn(shape)
    want = layer(x)
    parametrize.remove_parametrizations(norm(layer), "weight", leave_parametrized=leave)
    torch.testing.assert_close(layer(x), want)
