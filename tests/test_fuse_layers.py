"""Which layers `fuse` joins, tried in Sequentials."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fusing import (
    Block,
    assert_same,
    checked_fuse,
    conv,
    results,
    up,
    upsamplings,
)
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from modegan import EqualizedConv2d, PixelNorm, ResizeConv2d, fuse


class Interpolate(nn.Module):
    def __init__(self, scale_factor=2, mode="nearest", size=None):
        super().__init__()
        self.function = F.interpolate
        self.scale_factor, self.mode, self.size = scale_factor, mode, size

    def forward(self, x):
        if self.size is not None:
            return self.function(x, self.size, mode=self.mode)
        return self.function(x, scale_factor=self.scale_factor, mode=self.mode)


class PaddedConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.pad, self.conv, self.norm = nn.ReflectionPad2d(1), conv(padding=0), nn.BatchNorm2d(2)

    def forward(self, x):
        x = self.conv(self.pad(x))
        return self.norm(x) if self.norm else x


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [up(), conv()],
        lambda: [nn.UpsamplingBilinear2d(scale_factor=2), nn.ReflectionPad2d(1), conv(padding=0)],
        lambda: [Interpolate(3, "bilinear"), nn.ZeroPad2d(1), conv(5, padding=1)],
        lambda: [nn.Sequential(conv(), up()), nn.Identity(), nn.Sequential(nn.Sequential(conv()))],
        lambda: [up(), PaddedConv()],
        lambda: [up(), EqualizedConv2d(2, 2, 3, padding=1, lr_multiplier=0.1)],
        lambda: [Block()],
        lambda: [block := nn.Sequential(up(), conv()), block],
    ],
)
def test_pairs_in_sequentials(layers):
    model = nn.Sequential(nn.Sequential(*layers()), nn.Tanh())
    report, twin = checked_fuse(model)
    assert len(report.changed) == 1 and not report.skipped and not report.needs_training
    assert sum(isinstance(m, ResizeConv2d) for m in model.modules()) == 1
    assert upsamplings(model) == 0 < upsamplings(twin)
    assert not fuse(model).changed
    assert_same(model, twin)


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Backwards(nn.Sequential):
    def forward(self, x):
        for layer in reversed(self):
            x = layer(x)
        return x


class Shifted(Interpolate):
    def forward(self, x):
        return F.interpolate(x, scale_factor=2) + 1


def hooked(module, kind="forward_hook", hook=lambda module, x, y: y + 1):
    getattr(module, f"register_{kind}")(hook)
    return module


def rebound(module):
    module.forward = torch.sin
    return module


@pytest.mark.parametrize(
    "layers, reason",
    [
        (lambda: [up(), shared := conv(), shared], "shared"),
        (lambda: [up(), shared := nn.Sequential(conv()), shared], "goes into 1 (Sequential)"),
        (lambda: [hooked(up()), conv()], "hooks"),
        (lambda: [up(), hooked(conv())], "hooks"),
        (lambda: [up(), hooked(conv(), "forward_pre_hook", lambda _, x: x[0].flip(3))], "hooks"),
        (lambda: [up(), hooked(conv(), "full_backward_hook", lambda *_: None)], "hooks"),
        (lambda: [up(), hooked(nn.ZeroPad2d(1)), conv(padding=0)], "hooks"),
        (lambda: [up(), hooked(nn.Sequential(conv()))], "hooks"),
        (lambda: [up(), Doubled(2, 2, 3, padding=1)], "overridden forward"),
        (lambda: [up(), rebound(conv())], "overridden forward"),
        (lambda: [rebound(up()), conv()], "overridden forward"),
        (lambda: [Backwards(up(), conv())], "overridden forward"),
        (lambda: [Shifted(), conv()], "+ 1"),
        (lambda: [up(), conv(stride=2)], "stride (2, 2)"),
        (lambda: [up(), conv(padding=0)], "changes the size"),
        (lambda: [up(), nn.ReflectionPad2d(1), conv(5, padding=1)], "both"),
        (lambda: [up(), nn.ConstantPad2d(1, 0.5), conv(padding=0)], "ConstantPad2d"),
        (lambda: [up(mode="bicubic"), conv()], "bicubic"),
        (lambda: [Interpolate(size=(8, 8)), conv()], "size"),
        (lambda: [up(), nn.ReLU(), conv()], "ReLU"),
        (lambda: [nn.LeakyReLU(0.2), PixelNorm(negative_slope=0.5)], "already"),
    ],
)
def test_sequentials_that_cannot_be_proved(layers, reason):
    model = nn.Sequential(*layers())
    before = list(model.modules())
    report, _ = checked_fuse(model)
    assert list(model.modules()) == before and not report.changed
    assert reason in str(report) and report.skipped


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_normalised_weights_keep_training(wrap):
    model, twin = (nn.Sequential(up(), wrap(conv())).double() for _ in range(2))
    optimizers = [torch.optim.Adam(m.parameters(), 0.1) for m in (model, twin)]
    assert checked_fuse(model, twin)[0].changed
    for m, optimizer in zip((model, twin), optimizers, strict=True):
        m.train()(torch.arange(24.0).double().view(1, 2, 4, 3)).square().sum().backward()
        optimizer.step()
    assert_same(model, twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_plain_convolutions_on_request():
    shared, others = conv(padding_mode="reflect"), [conv(1), conv(stride=2), hooked(conv())]
    model = nn.Sequential(up(), conv(), shared, shared, *others)
    report, _ = checked_fuse(model, plain_convs=True)
    assert [entry.layers for entry in report.changed] == [("0", "1"), ("2",)]
    assert isinstance(model[2], ResizeConv2d) and model[2] is model[3]
    assert model[2].padding == (1, 1) and list(model)[4:] == others and len(report.skipped) == 3


def test_anything_but_a_module_is_refused():
    with pytest.raises(TypeError, match="got OrderedDict"):
        fuse(conv().state_dict())


LAYERS = st.one_of(
    st.builds(up, scale_factor=st.sampled_from([1, 2, 1.5, (2, 1)])),
    st.builds(up, mode=st.just("bilinear"), align_corners=st.booleans()),
    st.builds(Interpolate, st.just(2), st.sampled_from(["nearest", "bilinear", "area"])),
)


PADS = st.builds(
    lambda kind, sides: kind(sides),
    st.sampled_from([nn.ZeroPad2d, nn.ReflectionPad2d, nn.ReplicationPad2d, nn.CircularPad2d]),
    st.sampled_from([0, 1, (0, 1, 0, 1), (1, 0, 1, 0), (1, 1, 0, 0)]),
)


CONVS = st.builds(
    conv,
    st.sampled_from([1, 2, 3]),
    padding=st.sampled_from([0, 1, "same"]),
    padding_mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    groups=st.sampled_from([1, 2]),
    bias=st.booleans(),
)


OTHERS = st.builds(nn.LeakyReLU, st.sampled_from([0.2, -1.0]), st.booleans())


@st.composite
def sequentials(draw):
    layers = []
    for _ in range(draw(st.integers(1, 2))):
        layers += [draw(LAYERS), *draw(st.lists(PADS, max_size=1)), draw(CONVS)]
        layers += draw(st.sampled_from([[], [draw(OTHERS), PixelNorm()]]))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(layers) - 1))
        stop = draw(st.integers(start, len(layers)))
        layers[start:stop] = [nn.Sequential(*layers[start:stop])]
    return nn.Sequential(*layers)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=60)
@given(sequentials())
def test_generated_sequentials(model):
    model = copy.deepcopy(model)
    resizes = sum(isinstance(m, (nn.Upsample, Interpolate)) for m in model.modules())
    leaks = sum(isinstance(m, nn.LeakyReLU) for m in model.modules())
    try:
        results(copy.deepcopy(model).double())
    except RuntimeError:  # The image has shrunk to nothing.
        reject()
    report, _ = checked_fuse(model)
    assert len(report.entries) == resizes + leaks
