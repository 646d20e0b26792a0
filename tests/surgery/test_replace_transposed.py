"""`replace_transposed` against shapes from PyTorch and fits from a general solver."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize

from modegan import ResizeConv2d, replace_transposed

MODES = ["nearest", "bilinear"]


@st.composite
def transposed(draw):
    def pair(strategy):
        return draw(st.tuples(strategy, strategy) | strategy.map(lambda n: (n, n)))

    stride = draw(st.sampled_from([(2, 2), (3, 3), (4, 4), (1, 2), (3, 2)]))
    return dict(
        kernel_size=pair(st.integers(1, 5)),
        stride=stride,
        padding=pair(st.integers(0, 2)),
        output_padding=tuple(draw(st.integers(0, s - 1)) for s in stride),
        dilation=draw(st.integers(1, 2)),
        groups=draw(st.integers(1, 2)),
        bias=draw(st.booleans()),
    )


@given(transposed(), st.sampled_from(MODES))
def test_the_shape_is_kept_and_no_weight_fits_better(options, mode):
    old = nn.ConvTranspose2d(2, 4, **options).double()
    model = nn.Sequential(copy.deepcopy(old))
    report = replace_transposed(model, mode)
    assert report.needs_training and "needs training" in str(report)
    assert isinstance(model[0], ResizeConv2d) and model[0].mode == mode
    x = torch.randn(2, 2, 5, 6, dtype=torch.float64)
    assert model(x).shape == old(x).shape and model(x[0]).shape == old(x[0]).shape

    # Squared error over impulses is convex in the weight, so no gradient means the best fit.
    impulses = F.pad(torch.eye(2, dtype=torch.float64)[..., None, None], (12,) * 4)
    (model(impulses) - old(impulses)).square().sum().backward()
    assert model[0].weight.grad.abs().max() < 1e-9


def test_a_resize_conv_in_disguise_is_recovered():
    kernel = torch.randn(4, 3, 3, 3, dtype=torch.float64)
    model = nn.Sequential(nn.ConvTranspose2d(3, 4, 4, 2, 1, bias=False).double())
    impulses = F.pad(torch.eye(3, dtype=torch.float64)[..., None, None], (1,) * 4)
    drawn = F.conv2d(F.interpolate(impulses, scale_factor=2), kernel, padding=1)
    model[0].weight.data = drawn[..., 1:5, 1:5].clone()
    x = torch.randn(2, 3, 5, 4, dtype=torch.float64)
    before = model(x)
    assert "error of 0.00" in str(replace_transposed(model))
    torch.testing.assert_close(model[0].weight.data, kernel)
    torch.testing.assert_close(model(x), before)


@pytest.mark.parametrize("mode", MODES)
def test_the_checkerboard_goes(mode):
    model, flat = nn.Sequential(nn.ConvTranspose2d(4, 1, 3, 2, 1, 1)), torch.ones(1, 4, 8, 8)
    assert model(flat)[..., 3:-3, 3:-3].std() > 0.05
    replace_transposed(model, mode=mode)
    assert model(flat)[..., 3:-3, 3:-3].std() < 1e-6


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
    ],
)
def test_an_optimiser_that_was_built_before_trains_the_new_layer(wrap):
    model, x = nn.Sequential(wrap(nn.ConvTranspose2d(3, 5, 4, 2, 1))), torch.randn(2, 3, 4, 4)
    optimizer, keys = torch.optim.Adam(model.parameters()), set(model.state_dict())
    kept = model(x).sum()  # A graph that still knows the old shapes.
    kept.backward()
    assert replace_transposed(model).changed and set(model.state_dict()) == keys
    before = [p.detach().clone() for p in model.parameters()]
    model(x).square().sum().backward()
    optimizer.step()
    assert not any(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize(
    "make", [partial(optim.Adam, fused=True), partial(optim.SGD, momentum=0.9), optim.Adagrad]
)
def test_an_optimiser_that_has_taken_steps_goes_on(make):
    model, x = nn.Sequential(nn.ConvTranspose2d(4, 4, 2, 2)), torch.randn(2, 4, 4, 4)
    optimizer = make(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    replace_transposed(model)
    twin = copy.deepcopy(model)
    for m, o in [(model, optimizer), (twin, make(twin.parameters()))]:
        m(x).square().sum().backward()
        o.step()
    torch.testing.assert_close(model[0].weight, twin[0].weight)


def test_type_mode_and_frozen_weights_are_kept():
    layer = nn.ConvTranspose2d(3, 3, 4, 2, 1).bfloat16().requires_grad_(False)
    model, state = nn.Sequential(layer, layer).eval(), torch.get_rng_state()
    replace_transposed(model, kernel_size=5)
    assert model[0] is model[1] and not model[0].training and model[0].kernel_size == (5, 5)
    assert model[0].weight.dtype == torch.bfloat16 and not model[0].weight.requires_grad
    assert torch.equal(state, torch.get_rng_state())


def test_output_size_pickling_and_compiling():
    model, x = nn.Sequential(nn.ConvTranspose2d(3, 2, 3, 2, 1)), torch.randn(2, 3, 4, 4)
    replace_transposed(model)
    torch.testing.assert_close(model[0](x, output_size=(2, 2, 8, 8))[..., :7, :7], model(x))
    with pytest.raises(ValueError, match=r"7 to 8, got \(9, 8\)"):
        model[0](x, (9, 8))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), pickle.loads(pickle.dumps(model))(x))


def test_what_is_left_alone():
    layers = [nn.ConvTranspose2d(2, 2, 4, stride) for stride in (1, 2, 2, 2)]
    layers[1].register_forward_hook(lambda *_: None)
    parametrize.register_parametrization(layers[2], "weight", nn.Tanh())
    encoder = nn.Conv2d(2, 2, 4, 2)
    encoder.weight = layers[3].weight
    model = nn.Sequential(*layers, encoder)
    report = replace_transposed(model)
    assert list(model)[:4] == layers and not report.needs_training
    for entry, word in zip(report.skipped, ["stride", "hooks", "param", "shared"], strict=True):
        assert word in entry.detail
    assert "model itself" in str(replace_transposed(nn.ConvTranspose2d(2, 2, 4, 2)))


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.embedding = nn.ConvTranspose2d(2, 2, 4, 2, 1), nn.Embedding(1, 1)
        self.blocks = nn.Sequential(nn.ConvTranspose2d(2, 2, 4, 2, 1))

    def initialise(self):
        nn.init.normal_(self.conv.weight)

    @property
    def kernel(self):
        return self.conv.weight


class Tools:
    @staticmethod
    def scaled(layer, x):
        return F.conv_transpose2d(x, layer.weight * 2, stride=2, padding=1)


def tied(layer, x):
    return F.conv2d(x, layer.weight, stride=2, padding=1)


@pytest.mark.parametrize(
    "forward, replaced",
    [
        (lambda self, x: F.conv_transpose2d(x, self.conv.weight * 2, stride=2), ["blocks.0"]),
        (lambda self, x: F.conv_transpose2d(x, self.kernel, stride=2), ["blocks.0"]),
        (lambda self, x: self.conv(x).view(-1, 4 * self.conv.stride[0]), ["blocks.0"]),
        (lambda self, x: F.conv2d(x, self.blocks[0].weight), []),
        (lambda self, x: [tied(layer, x) for layer in self.blocks], []),
        (lambda self, x: Tools.scaled(self.conv, x), []),
        (lambda self, x: self.conv(x * self.embedding.weight), ["conv", "blocks.0"]),
        (lambda self, x: self.conv(x.to(self.conv.weight.dtype)), ["conv", "blocks.0"]),
    ],
)
def test_a_layer_that_is_read_directly_is_left_alone(forward, replaced):
    model, x = type("Model", (Parent,), {"forward": forward})(), torch.randn(1, 2, 4, 4)
    before = torch.cat([y.flatten() for y in model(x)])
    report = replace_transposed(nn.Sequential(model))
    assert [entry.layers[0] for entry in report.changed] == [f"0.{name}" for name in replaced]
    assert all("Model.forward may read" in entry.detail for entry in report.skipped)
    after = torch.cat([y.flatten() for y in model(x)])
    assert after.shape == before.shape and ("conv" in replaced or torch.equal(after, before))


def test_a_reader_need_not_be_forward():
    class Decoder(Parent):
        def decode(self, x):
            return F.conv_transpose2d(x, self.conv.weight, stride=2)

    assert "skipped conv: Decoder.decode may read" in str(replace_transposed(Decoder()))


@pytest.mark.parametrize("options", [{"mode": "bicubic"}, {"kernel_size": 4}], ids=str)
def test_bad_options_are_named_and_change_nothing(options):
    model = nn.Sequential(layer := nn.ConvTranspose2d(2, 2, 4, 2))
    with pytest.raises(ValueError, match=f"got '?{next(iter(options.values()))}"):
        replace_transposed(model, **options)
    assert model[0] is layer and layer.weight.shape == (2, 2, 4, 4)
