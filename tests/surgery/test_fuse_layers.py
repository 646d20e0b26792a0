"""Which layers `fuse` joins, tried in Sequentials."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from fusing import Block, assert_same, calls, checked_fuse, conv, results, up
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from modegan import EqualizedConv2d, PixelNorm, build_info, fuse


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


def collecting(*layers):
    def forward(self, x):
        return self[1](u := self[0](x)) + u

    block = nn.Sequential(*layers)
    block.forward = types.MethodType(forward, block)
    return block


def rebound(module):
    module.forward = torch.sin
    return module


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [up(), conv()],
        lambda: [up(size=(8, 6), scale_factor=None), conv(1)],
        lambda: [nn.UpsamplingBilinear2d(scale_factor=2), nn.ReflectionPad2d(1), conv(padding=0)],
        lambda: [up(), conv(padding_mode="replicate")],
        lambda: [up(), EqualizedConv2d(2, 2, 3, padding=1, lr_multiplier=0.1)],
        lambda: [up(), parametrizations.spectral_norm(EqualizedConv2d(2, 2, 3, padding=1))],
        lambda: [up(), shared := conv(), shared],
        lambda: [block := nn.Sequential(up(), conv()), block],
        lambda: [nn.LeakyReLU(0.2), PixelNorm()],
        lambda: [conv(), nn.LeakyReLU(0.2, inplace=True), PixelNorm()],
    ],
)
def test_neighbours_never_form_the_tensor_in_between(layers):
    model = nn.Sequential(nn.Sequential(*layers()), nn.Tanh())
    report, twin = checked_fuse(model)
    assert len(report.changed) == 1 and not report.skipped and not report.needs_training
    formed = [
        [name for name in calls(m) if name.startswith(("upsample", "leaky"))] for m in (model, twin)
    ]
    assert not formed[0] and formed[1]


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [Interpolate(3, "bilinear"), nn.ZeroPad2d(1), conv(5, padding=1)],
        lambda: [Interpolate(size=(8, 6)), conv()],
        lambda: [nn.Sequential(conv(), up()), nn.Identity(), nn.Sequential(nn.Sequential(conv()))],
        lambda: [up(), PaddedConv()],
        lambda: [Block()],
        lambda: [Interpolate(), EqualizedConv2d(2, 2, 3, padding=1)],
        lambda: [shared := up(), conv(), shared],
        lambda: [up(), shared := nn.Sequential(conv()), shared],
        lambda: [up(), hooked(conv())],
        lambda: [up(), hooked(nn.Sequential(conv()))],
        lambda: [up(), Doubled(2, 2, 3, padding=1)],
        lambda: [Backwards(conv(), up())],
        lambda: [collecting(up(), conv())],
    ],
)
def test_other_pairs_in_sequentials(layers):
    model = nn.Sequential(*layers())
    report, _ = checked_fuse(model)
    assert len(report.changed) == 1 and not report.skipped
    assert calls(model)["resize_conv2d"] == 1


def test_a_global_hook_sees_real_tensors():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda *call: seen.append(call[2])):
        assert checked_fuse(nn.Sequential(up(), conv()))[0].changed
    assert {type(output) for output in seen} == {torch.Tensor}


UNREAD = "no convolution reads"


@pytest.mark.parametrize(
    "layers, reason",
    [
        (lambda: [hooked(up()), conv()], UNREAD),
        (lambda: [up(), hooked(conv(), "forward_pre_hook", lambda _, x: x[0].flip(3))], UNREAD),
        (lambda: [up(), hooked(conv(), "full_backward_hook", lambda *_: None)], UNREAD),
        (lambda: [up(), hooked(nn.ZeroPad2d(1)), conv(padding=0)], UNREAD),
        (lambda: [up(), rebound(conv())], UNREAD),
        (lambda: [rebound(up()), conv()], "No pair"),
        (lambda: [Backwards(up(), conv())], UNREAD),
        (lambda: [Shifted(), conv()], UNREAD),
        (lambda: [up(), nn.ReLU(), conv()], UNREAD),
        (lambda: [up(), conv(stride=2)], "stride"),
        (lambda: [up(), conv(groups=2)], "groups"),
        (lambda: [up(), conv(padding=0)], "changes the size"),
        (lambda: [up(), nn.ZeroPad2d(1), conv(2, padding=0)], "even size"),
        (lambda: [up(), nn.ReflectionPad2d(1), conv(5, padding=1)], "two ways"),
        (lambda: [up(), nn.ConstantPad2d(1, 0.5), conv(padding=0)], "this padding"),
        (lambda: [up(), conv(padding_mode="circular")], "this padding"),
        (lambda: [up(mode="bicubic"), conv()], "bicubic"),
        (lambda: [Interpolate(size=(8, 8)), conv()], "whole factor"),
        (lambda: [nn.LeakyReLU(0.2), PixelNorm(negative_slope=0.5)], "already"),
        (lambda: [nn.Identity(), nn.LeakyReLU(0.2, inplace=True), PixelNorm()], "in place"),
    ],
)
def test_sequentials_that_are_left_alone(layers, reason):
    model = nn.Sequential(*layers())
    report, _ = checked_fuse(model)
    assert not report.changed and reason in str(report)
    assert not calls(model)["resize_conv2d"]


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


@pytest.mark.skipif(build_info().cpu not in ("avx2", "avx512"), reason="timed on x86 alone")
def test_plain_convolutions_use_the_kernel_where_it_wins():
    widths = [(3, 32), (32, 32), (32, 16), (16, 32), (32, 3)]
    twin = nn.Sequential(*(nn.Conv2d(*pair, 3, padding=1) for pair in widths))
    report, x = fuse(model := copy.deepcopy(twin)), torch.randn(4, 3, 8, 8)
    torch.testing.assert_close(model(x), twin(x))
    assert [entry.layers for entry in report.changed] == [("1",), ("4",)]
    assert calls(model, x)["resize_conv2d"] == 2 and not calls(model, x[:1])["resize_conv2d"]
    fuse(model, plain_convs=False)
    assert not calls(model, x)["resize_conv2d"]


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
    try:
        results(copy.deepcopy(model).double(), order=1)
    except RuntimeError:  # The image has shrunk to nothing.
        reject()
    report, _ = checked_fuse(model, order=1)
    firsts = {model.get_submodule(entry.layers[0]) for entry in report.entries}
    assert sum(isinstance(layer, (nn.Upsample, Interpolate)) for layer in firsts) == resizes
