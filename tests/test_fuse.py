"""`fuse` against a copy of the model that it has not touched."""

import copy
import functools
import importlib.util
import io
import pickle
import sys
import textwrap
import uuid
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from modegan import EqualizedConv2d, PixelNorm, ResizeConv2d, fuse


def up(**options):
    return nn.Upsample(**{"scale_factor": 2, **options})


def conv(size=3, **options):
    return nn.Conv2d(2, 2, size, **{"padding": size // 2, **options})


def results(model, *args):
    torch.manual_seed(1)
    x = torch.randn(2, 2, 4, 3, dtype=torch.float64, requires_grad=True)
    passed = x.clone()
    outputs = model(passed, *args)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    loss = sum((y * torch.randn(y.shape, dtype=y.dtype)).sum() for y in outputs)
    grads = torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)
    return outputs, grads, passed


def assert_same(model, twin, *args):
    for training in (True, False):
        got, want = (results(m.train(training), *args) for m in (model, twin))
        torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)


def checked_fuse(model, twin=None, **options):
    """Returns the report and the untouched copy."""
    model.double()
    twin = copy.deepcopy(model) if twin is None else twin.double()
    twin.load_state_dict(model.state_dict())
    parameters = list(model.named_parameters())
    report = fuse(model, **options)
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(p)) for n, p in parameters]
    assert list(model.state_dict()) == list(twin.state_dict())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs unfused")
        assert_same(model, twin)
    return report, twin


def upsamplings(model):
    """Counts, at the dispatcher, the upsampled tensors that one call forms."""
    found = []

    class Count(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            found.append("upsample" in str(function))
            return function(*args, **(kwargs or {}))

    with Count():
        model(torch.randn(2, 2, 4, 3, dtype=torch.float64))
    return sum(found)


class Interpolate(nn.Module):
    def __init__(self, scale_factor=2, mode="nearest", size=None):
        super().__init__()
        self.function = F.interpolate
        self.scale_factor, self.mode, self.size = scale_factor, mode, size

    def forward(self, x):
        if self.size is not None:
            return self.function(x, self.size, mode=self.mode)
        return self.function(x, scale_factor=self.scale_factor, mode=self.mode)


class Block(nn.Module):
    def __init__(self, scale=2):
        super().__init__()
        self.scale, self.convolve, self.conv = scale, True, conv()

    def forward(self, x, size=None):
        assert x.shape[1] == 2
        x = F.interpolate(x, scale_factor=self.scale) if size is None else F.interpolate(x, size)
        if self.convolve:
            x = self.conv(x)
        return x


class PaddedConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.pad, self.conv, self.norm = nn.ReflectionPad2d(1), conv(padding=0), nn.BatchNorm2d(2)

    def forward(self, x):
        x = self.conv(self.pad(x))
        return self.norm(x) if self.norm else x


HEADER = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from modegan import PixelNorm

def helper(module, x):
    return module.a(x)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
        self.up, self.pad = nn.Upsample(scale_factor=2), nn.ReplicationPad2d(1)
        self.bare, self.flag, self.scale = nn.Conv2d(2, 2, 3), True, 2
        self.act, self.act_, self.norm = nn.LeakyReLU(0.2), nn.LeakyReLU(0.3, True), PixelNorm()
        self.main = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2, 2, 1), nn.Tanh())

    def forward(self, x):
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Returns a function that imports a model with the given body for its forward."""

    def build(body, name=None):
        path = tmp_path / f"{name or f'model_{uuid.uuid4().hex}'}.py"
        path.write_text(HEADER + textwrap.indent(body, " " * 8) + "\n")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        exec(compile(path.read_text(), str(path), "exec"), vars(module))
        return module.Model()

    return build


UP = "F.interpolate(x, scale_factor=2)"
FUSED_FORWARDS = [
    (f"return self.a({UP})", 1),
    ("return self.a(self.up(x))", 1),
    ("return self.bare(self.pad(torch.nn.functional.interpolate(x, None, 2.0, 'bilinear')))", 1),
    ("return self.a(F.interpolate(x, scale_factor=(self.scale, 2), mode='nearest-exact'))", 1),
    ("return self.b(self.up(self.a(self.up(x)).relu()))", 2),
    (f"return self.a(self.up(x)) + self.b({UP}), self.main(x)", 3),
    (f"if self.flag:\n    x = {UP}\nreturn self.a(x)", 1),
    (f"x = {UP}\nreturn self.a(x) if self.flag else x", 1),
    (f"x = {UP}\nif x.dtype == torch.half:\n    x = x.float()\nreturn self.a(x)", 1),
    (f"return self.a({UP}.to(x.dtype).contiguous())", 1),
    (f"for _ in range(2):\n    x = self.a({UP})\nreturn x", 1),
    (f"with torch.enable_grad():\n    y = self.a({UP})\nreturn y", 1),
    (f"x = self.a({UP})\nreturn x + 1 if self.training else x", 1),
    ("for layer in self.main:\n    x = layer(x)\nreturn x", 1),
    ("return checkpoint(self.main, x, use_reentrant=False)", 1),
    ("def visit(m):\n    for c in m.children(): visit(c)\nvisit(self)\nreturn self.main(x)", 1),
    ("for m in self.modules():\n    if hasattr(m, 'no'): m.no()\nreturn self.main(x)", 1),
    ("return self.norm(self.act(x))", 1),
    ("return self.act(self.norm(self.act(x)))", 1),
    ("return self.norm(self.act_(self.a(x)))", 1),
    (f"return self.norm(F.leaky_relu(self.a({UP}), 0.1, inplace=True))", 2),
]
SKIPPED_FORWARDS = [
    (f"u = {UP}\nreturn self.a(u) + u", "goes into `self.a(u) + u`"),
    ("u = self.up(x)\nreturn self.a(u), self.b(u)", "goes into a (Conv2d) and goes into b"),
    (f"u = {UP}\nreturn self.a(u).view(u.shape)", "`u.shape`"),
    (f"self.kept = u = {UP}\nreturn self.a(u), self.kept", "goes into"),
    (f"return self.a({UP}), self.a(x)", "a is shared"),
    (f"return self.a({UP}), helper(self, x)", "a is shared"),
    (f"return self.a({UP}), getattr(self, 'ab'[0])(x)", "a is shared"),
    (f"return self.a({UP}), *[m(x) for m in (self.a, self.b)]", "a is shared"),
    ("def run(m):\n    return m(x + 1)\nreturn self.a(self.up(x + 1)), run(self.a)", "a is shared"),
    (f"return self.a({UP}), self.a.forward(x)", "a is shared"),
    (f"return self.a({UP}) * self.a.padding[0]", "a is shared"),
    (f"if self.training:\n    x = {UP}\nreturn self.a(x)", "self.training"),
    (f"x = {UP}\nreturn self.a(x) if self.training else x", "self.training"),
    ("if not self.b.training:\n    x = self.up(x)\nreturn self.a(x)", "self.b.training"),
    (f"self.flag = not self.flag\nif self.flag:\n    x = {UP}\nreturn self.a(x)", "self.flag"),
    (f"if x.sum() > 0:\n    x = {UP}\nreturn self.a(x)", "x.sum() > 0"),
    ("global k\nk = len(x)\nreturn self.a(F.interpolate(x, None, k))", "only known when it runs"),
    ("return self.a(F.interpolate(x, (8, 6)))", "size"),
    ("return self.a(F.interpolate(x, scale_factor=len(x)))", "only known when it runs"),
    (f"u = {UP}\nx.mul_(2)\nreturn self.a(u)", "written to"),
    (f"v = x[:1]\nu = {UP}\nv += 1\nreturn self.a(u)", "written to"),
    ("return self.main(x), self.act_(x)", "written to"),
    (f"f = lambda: u\nu = {UP}\nreturn self.a(u), f()", "goes into"),
    (f"u = {UP}\ntry:\n    return self.a(u)\nfinally:\n    pass", "goes into `try:`"),
    (f"try:\n    return self.a({UP})\nfinally:\n    pass", "cannot be followed"),
    (f"u = x\nfor _ in range(2):\n    y = u\n    u = {UP}\n    z = self.a(u)\nreturn y, z", "edge"),
    (f"for i in range(2):\n    x = {UP}\n    if i: break\n    x = self.a(x)\nreturn x", "jump"),
    (
        "if self.flag:\n    return self.bare(self.pad(self.up(x)))\nreturn self.bare(x)",
        "bare is shared",
    ),
    ("return self.main(x) * isinstance(self.main[0], nn.Upsample)", "isinstance"),
    ("self.main[0] = nn.Upsample(scale_factor=3)\nreturn self.main(x)", "shared"),
    ("self.up = nn.Upsample(scale_factor=3)\nreturn self.a(self.up(x))", "replaces it"),
    ("return self.main(x), self.main[1](x)", "main.1 is shared"),
    ("return self.main[:1](x), self.main[1:](x)", "main.1 is shared"),
    ("ys = []\nfor m in self.main:\n    x = m(x)\n    ys.append(x)\nreturn ys", "shared"),
    ("return [x := m(x) for _, m in enumerate(self.main.children())]", "shared"),
    ("return self.norm(self.act_(x))", "in place"),
    ("y = self.a(x)\nreturn self.norm(self.act_(y)), y", "in place"),
    ("return self.norm(self.act(x)), self.norm(x)", "norm is shared"),
]


def about(body, entries):
    """The model's `main` and `up` are in every report, used or not."""
    unused = [name for name in ("main", "up") if f"self.{name}" not in body]
    return [entry for entry in entries if not entry.layers[0].startswith(tuple(unused))]


@pytest.mark.parametrize("body, count", FUSED_FORWARDS)
def test_pairs_in_a_forward(body, count, write):
    model = write(body)
    report, _ = checked_fuse(model)
    assert len(about(body, report.changed)) == count and not about(body, report.skipped)
    assert upsamplings(model) == 0


@pytest.mark.parametrize("body, reason", SKIPPED_FORWARDS)
def test_forwards_that_cannot_be_proved(body, reason, write):
    report, _ = checked_fuse(write(body))
    assert not about(body, report.changed)
    assert reason in " ".join(entry.detail for entry in about(body, report.skipped))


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


def test_a_parametrization_can_be_removed_afterwards():
    model = nn.Sequential(up(), parametrizations.weight_norm(conv()))
    _, twin = checked_fuse(model)
    for m in (model, twin):
        nn.utils.parametrize.remove_parametrizations(m[1], "weight")
    assert_same(model, twin)


class Managed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), nn.Sequential(up(), conv())])

    def describe(self):
        return [repr(module) for module in self.modules()]

    def forward(self, x):
        for _, block in enumerate(self.blocks):
            x = block(x)
        return x


class Probed(Managed):
    def features(self, x):
        return [x := layer(x) for layer in self.blocks[1].children()]


@pytest.mark.parametrize("cls, count", [(Managed, 2), (Probed, 1)])
def test_other_methods_count_when_they_call_a_layer(cls, count):
    assert len(checked_fuse(cls())[0].changed) == count


def test_initialisers_still_find_the_convolution():
    def initialise(module):
        if type(module).__name__.startswith("Conv"):
            nn.init.ones_(module.weight)

    model = nn.Sequential(up(), conv())
    fuse(model)
    assert model.apply(initialise)[1].weight.eq(1).all()


def test_a_convolution_that_is_held_outside_keeps_its_meaning():
    outside = conv()
    fuse(nn.Sequential(up(), outside))
    assert outside(torch.randn(1, 2, 4, 4)).shape == (1, 2, 4, 4)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "again",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
)
def test_a_fused_model_copies_pickles_and_compiles(again, write):
    shared = write("return self.b(self.up(self.a(self.up(x))))")
    model = nn.Sequential(Block(), shared, up(), conv(), nn.LeakyReLU(0.2), PixelNorm())
    report, twin = checked_fuse(model)
    assert len(report.changed) == 6
    torch.testing.assert_close(results(again(model)), results(twin))
    assert isinstance(model[0], Block) and upsamplings(saved_and_loaded(model)) == 0


@pytest.mark.parametrize(
    "change, args",
    [
        (lambda block: setattr(block, "scale", 3), ()),
        (lambda block: setattr(block, "convolve", False), ()),
        (lambda block: setattr(block, "conv", nn.Tanh()), ()),
        (lambda block: None, ((5, 7),)),
    ],
)
def test_a_changed_setting_undoes_the_fusion(change, args):
    model = Block()
    _, twin = checked_fuse(model)
    untouched = copy.deepcopy(model)
    change(model), change(twin)
    with pytest.warns(UserWarning, match="Block.forward runs unfused"):
        assert_same(model, twin, *args)
    assert_same(saved_and_loaded(model), twin)
    assert upsamplings(untouched) == 0


def test_a_pickle_outlives_an_edit_of_its_class(write):
    model = write(f"return self.a({UP})", "edited")
    checked_fuse(model)
    stored = pickle.dumps(model)
    twin = write(f"return self.a({UP} + 1)", "edited").double()
    twin.load_state_dict(model.state_dict())
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_same(pickle.loads(stored), twin)


def test_a_file_that_was_edited_after_its_import_is_not_believed(write, tmp_path):
    model = write(f"return self.a({UP} + 1)", "stale")
    (tmp_path / "stale.py").write_text(f"{HEADER}        return self.a({UP})\n")
    report, _ = checked_fuse(model)
    assert "skipped forward: it is code whose source is not available" in str(report)


@pytest.mark.parametrize("body, count", [("self.main(x)", 1), ("self.main[1](self.main(x))", 0)])
def test_without_source_only_sequentials_that_are_called_whole_are_fused(body, count):
    exec(f"{HEADER}        return {body}", variables := {})
    assert len(checked_fuse(variables["Model"]())[0].changed) == count


def test_a_model_that_version_0_1_pickled_still_opens(write):
    """The stored model is this one and a `ConvTranspose2d`, after both kinds of surgery."""
    write(f"return self.a({UP} if self.flag else x) + self.main(x)", "stored_model")
    model, x, y = torch.load(Path(__file__).parent / "stored/surgery-0.1.pt", weights_only=False)
    torch.testing.assert_close(model(x), y)
    assert upsamplings(model) == 0


def test_a_model_that_has_grown_is_fused_again(write):
    model = write(f"x = self.a({UP})\nfor block in self.main: x = block(x)\nreturn x")
    report, twin = checked_fuse(model)
    grown = nn.Sequential(up(), conv()).double()
    model.main.append(grown), twin.main.append(copy.deepcopy(grown))
    assert len(report.changed) == 2 and len(fuse(model).changed) == 1
    assert_same(model, twin)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_part_is_passed_over():
    model = Managed()
    model.blocks[0] = torch.jit.script(nn.Sequential(conv()))
    assert len(checked_fuse(model)[0].changed) == 1


def test_a_lightning_module():
    class System(pytest.importorskip("pytorch_lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.generator = nn.Sequential(up(), conv())

        def forward(self, x):
            return self.generator(x)

    assert len(checked_fuse(System())[0].changed) == 1


def test_plain_convolutions_on_request():
    shared, others = conv(padding_mode="reflect"), [conv(1), conv(stride=2), hooked(conv())]
    model = nn.Sequential(up(), conv(), shared, shared, *others)
    report, _ = checked_fuse(model, plain_convs=True)
    assert [entry.layers for entry in report.changed] == [("0", "1"), ("2",)]
    assert isinstance(model[2], ResizeConv2d) and model[2] is model[3]
    assert model[2].padding == (1, 1) and list(model)[4:] == others and len(report.skipped) == 3


def test_a_stored_function_is_reported():
    model = nn.Sequential()
    model.grow = functools.partial(F.interpolate, scale_factor=2)
    assert [entry.layers for entry in fuse(model).skipped] == [("grow",)]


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


@st.composite
def programs(draw):
    """Statements over two variables, any of which may use a tensor or a layer a second time."""
    name = st.sampled_from("xxy")
    first = st.sampled_from(["self.up({})", "F.interpolate({}, None, self.scale)", "self.act({})"])
    second = st.sampled_from(
        ["self.a({})", "self.b({})", "self.bare(self.pad({}))", "self.norm({})", "self.main({})"]
    )
    test = st.sampled_from(["self.flag", "not self.flag", "self.training", "x.mean() > 0"])
    lines = ["y = x + 1"]
    for _ in range(draw(st.integers(1, 2))):
        for call in (first, second):
            line = f"{draw(name)} = {draw(call).format(draw(name))}"
            guard = draw(st.sampled_from(["", "", "", "if {}: ", "for _ in range(2): "]))
            lines.append(guard.format(draw(test)) + line)
    return "\n".join([*lines, f"return {draw(st.sampled_from(['x', 'x', 'x, y']))}"])


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@settings(max_examples=60)
@given(body=programs())
def test_generated_forwards(body, write):
    model = write(body)
    _, twin = checked_fuse(model)
    for m in (model, twin):
        m.flag, m.scale = False, 1
    assert_same(model, twin)
