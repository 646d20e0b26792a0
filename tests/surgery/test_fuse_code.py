"""Pairs in a model's own code, and callers that reach past it."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from fusing import UP, Block, Calls, assert_same, calls, checked_fuse, conv, define, results, up
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.jit._script import script  # Public in torch 2.11, and no longer in 2.16.

from modegan import fuse

# Each forward, with the number of kernel calls in training mode that take the place of a pair.
FORWARDS = [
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
    (f"for _ in range(2):\n    x = self.a({UP})\nreturn x", 2),
    (f"with torch.enable_grad():\n    y = self.a({UP})\nreturn y", 1),
    (f"with torch.no_grad():\n    u = {UP}\nreturn self.a(u)", 1),
    (f"x = self.a({UP})\nreturn x + 1 if self.training else x", 1),
    ("for layer in self.main:\n    x = layer(x)\nreturn x", 1),
    ("def visit(m):\n    for c in m.children(): visit(c)\nvisit(self)\nreturn self.main(x)", 1),
    ("for m in self.modules():\n    if hasattr(m, 'no'): m.no()\nreturn self.main(x)", 1),
    ("y = self.main(x)\nside = x.shape[2]\nside *= 2\nreturn y.view(2, 2, side, -1)", 1),
    ("return helper(self, self.main(x))", 1),
    (f"return self.a({UP}).relu_()", 1),
    (f"return F.conv2d({UP}, weight=self.a.weight * 2, padding='same')", 1),
    # Sizes and scales.
    ("return self.a(F.interpolate(x, (8, 6)))", 1),
    ("return self.a(F.interpolate(x, size=[12, 9], mode='bilinear', align_corners=True))", 1),
    ("return self.a(F.interpolate(x, (9, 6)))", 0),
    ("return self.a(F.interpolate(x, scale_factor=2.1, mode='bilinear'))", 0),
    ("return self.a(F.interpolate(x, scale_factor=len(x)))", 1),
    ("global k\nk = len(x)\nreturn self.a(F.interpolate(x, None, k))", 1),
    ("setattr(self, 'scale', 3)\nreturn self.a(F.interpolate(x, None, self.scale))", 1),
    ("return self.a(F.interpolate(x, None, 2, 'bilinear').float().double())", 0),
    ("return self.main(x[0]), self.a(self.up(x[0]))", 0),
    # The upsampled tensor is used twice.
    (f"u = {UP}\nreturn self.a(u) + u", 1),
    (f"u = {UP}\nreturn u.square() + self.a(u)", 1),
    ("u = self.up(x)\nreturn self.a(u), self.b(u)", 2),
    (f"u = {UP}\nreturn self.a(u).view(u.shape)", 1),
    (f"self.kept = u = {UP}\nreturn self.a(u), self.kept", 1),
    (f"f = lambda: u\nu = {UP}\nreturn self.a(u), f()", 1),
    (f"p = self.pad({UP})\nreturn self.bare(p), p.sin()", 1),
    # The convolution has other callers.
    (f"return self.a({UP}), self.a(x)", 1),
    (f"return self.a({UP}), helper(self, x), helper(x=x, module=self), Tools.run(self, x)", 1),
    (f"return self.a({UP}), {{0: self}}[0].a(x), self.double().a(x), self.a.forward(x)", 1),
    (f"return self.a({UP}), self.__dict__['_modules']['a'](x), getattr(self, 'ab'[0])(x)", 1),
    (f"ys = []\ninitial(self.a, x, ys)\nreturn self.a({UP}), *ys", 1),
    (f"return self.a({UP}), *[m(x) for m in (self.a, self.b)]", 1),
    ("def run(m):\n    return m(x + 1)\nreturn self.a(self.up(x + 1)), run(self.a)", 1),
    (f"return self.a({UP}) * self.a.padding[0]", 1),
    ("return self.main(x) * (type(self.main[0]) is nn.Upsample), *self.other(x)", 1),
    ("self.main[0] = nn.Upsample(scale_factor=3)\nreturn self.main(x)", 1),
    ("self.up = nn.Upsample(scale_factor=3)\nreturn self.a(self.up(x))", 1),
    ("return self.main(x), self.main[1](x)", 1),
    ("return self.main[:1](x), self.main[1:](x)", 0),
    ("ys = []\nfor m in self.main:\n    x = m(x)\n    ys.append(x)\nreturn ys", 1),
    ("return [x := m(x) for _, m in enumerate(self.main.children())]", 1),
    # Control flow.
    (f"if self.training:\n    x = {UP}\nreturn self.a(x)", 1),
    (f"x = {UP}\nreturn self.a(x) if self.training else x", 1),
    ("if not self.b.training:\n    x = self.up(x)\nreturn self.a(x)", 0),
    (f"self.flag = not self.flag\nif not self.flag:\n    x = {UP}\nreturn self.a(x)", 1),
    (f"if x.abs().sum() > 0:\n    x = {UP}\nreturn self.a(x)", 1),
    ("x = self.pad(self.up(x))\nreturn self.bare(x) if self.flag else x", 1),
    ("if self.flag:\n    return self.bare(self.pad(self.up(x)))\nreturn self.bare(x)", 1),
    (f"u = {UP}\ntry:\n    return self.a(u)\nfinally:\n    pass", 1),
    (f"u = x\nfor _ in range(2):\n    y = u\n    u = {UP}\n    z = self.a(u)\nreturn y, z", 2),
    (f"for i in range(2):\n    x = {UP}\n    if i: break\n    x = self.a(x)\nreturn x", 1),
    # Writes to the pair's input.
    (f"u = {UP}\nx.mul_(2)\nreturn self.a(u)", 1),
    (f"v = x[:1]\nu = {UP}\nv += 1\nreturn self.a(u)", 1),
    ("return self.main(x), self.act_(x)", 1),
    ("return self.main(x), F.relu(x, True)", 1),
    ("return self.main(x), x.data.mul_(2)", 1),
    ("return self.main(x), x.view(-1).mul_(2)", 1),
    ("y = self.main(x)\nx[0][0] = 1\nreturn y", 1),
    # Writes to the tensor in between, and hooks on it.
    (f"u = {UP}\nu[0, 0, 0] = 1\nreturn self.a(u)", 0),
    (f"u = {UP}\nu.mT.mul_(2)\nreturn self.a(u)", 0),
    (f"u = {UP}\nu[0].data.mul_(2)\nreturn self.a(u)", 0),
    (f"u = {UP}\nu.data = u.data + 1\nreturn self.a(u)", 0),
    (f"u = {UP}\nu.detach().numpy()[0] = 1\nreturn self.a(u)", 0),
    (f"u = {UP}\nu.detach_()\nreturn self.a(u)", 0),
    (f"u = {UP}\nu.add_(1)\nreturn self.bare(self.pad(u))", 0),
    (f"u = {UP}\nu.register_hook(lambda grad: 2 * grad)\nreturn self.a(u)", 1),
    (f"y = self.bare(self.pad(u := {UP}))\nu.register_hook(lambda grad: 2 * grad)\nreturn y", 1),
    # Checkpoints around a block, a function, and each half of a pair.
    ("return checkpoint(self.main, x, use_reentrant=False)", 1),
    (f"return checkpoint(lambda x: self.a({UP}), x, use_reentrant=False)", 0),
    (f"return self.a({UP}), checkpoint(helper, self, x, use_reentrant=False)", 1),
    (f"return checkpoint(self.a, {UP}, use_reentrant=False)", 0),
    ("return self.a(checkpoint(self.up, x, use_reentrant=False))", 0),
    ("return checkpoint(self.norm, self.act(x), use_reentrant=False)", 0),
    # LeakyReLU and pixel norm.
    ("return self.norm(self.act(x))", 1),
    ("return self.act(self.norm(self.act(x)))", 1),
    ("return self.norm(self.act(x)), self.norm(x)", 1),
    ("h = self.act(x)\nh += 1\nreturn self.norm(h)", 0),
    ("return self.norm(self.act_(x))", 0),
    ("y = self.a(x)\nreturn self.norm(self.act_(y)), y", 0),
    (f"return self.norm(F.leaky_relu(self.a({UP}), 0.1, inplace=True))", 1),
    ("return self.norm(self.up(x)), self.a(self.act(x))", 0),
]


@pytest.mark.parametrize("body, count", FORWARDS)
def test_forwards(body, count):
    model = define(body)
    # A hook's effect on second derivatives depends on how the first ones were computed.
    checked_fuse(model, order=1 if "register_hook" in body else 2)
    report = fuse(model.train())
    with Calls() as seen:
        results(model, order=0)
    convolutions = seen.counts["resize_conv2d"]
    assert convolutions + sum("PixelNorm" in entry.detail for entry in report.changed) == count


@pytest.mark.heavy
@pytest.mark.parametrize("body", [body for body, _ in FORWARDS])
def test_compiled_forwards(body):
    torch.compiler.reset()
    twin = define(body).double()
    fuse(model := copy.deepcopy(twin))
    got, want = (results(torch.compile(m, backend="aot_eager"), order=1) for m in (model, twin))
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write, count", [("x", 1), ("h", 1), ("u", 0)])
def test_writes_without_autograd(grad_mode, write, count):
    body = f"u, h = {UP}, self.act(x)\n{write}.sub_(1)\nreturn self.a(u), self.norm(h)"
    twin = define(body).double()
    fuse(model := copy.deepcopy(twin))
    with grad_mode():
        assert_same(model, twin, order=0)
        assert calls(model)["resize_conv2d"] == count


@pytest.mark.parametrize("alias", ["x", "x.data", "x.detach().numpy()"])
def test_a_write_between_an_activation_and_its_norm(alias):
    model = define(f"alias = {alias}\nh = self.act(x)\nalias -= 1\nreturn self.norm(h)")
    assert len(checked_fuse(model, order=0)[0].changed) == 1


def test_an_activation_and_its_norm_save_one_tensor_for_two():
    def saved(model):
        tensors = []
        with torch.autograd.graph.saved_tensors_hooks(tensors.append, lambda _: None):
            model(torch.randn(2, 2, 4, 3, dtype=torch.float64, requires_grad=True))
        return len({tensor.data_ptr() for tensor in tensors})

    _, twin = checked_fuse(model := define("return self.norm(self.act(x))"))
    assert (saved(model), saved(twin)) == (1, 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_parts_read_and_write_real_tensors():
    model = define(f"u = {UP}\nreturn self.b(u.clone()), self.a(self.act(u))")
    model.b, model.act = script(model.b), script(nn.ReLU(inplace=True))
    assert not checked_fuse(model)[0].changed
    with pytest.raises(TypeError, match="got RecursiveScriptModule"):
        fuse(model.b)


def test_the_tensor_in_between_keeps_its_gradient():
    def saliency(model, x):
        kept = []
        for layer in model.up, model.pad, model.act:
            layer.register_forward_hook(lambda _, __, output: kept.append(output))
        y = model(x)
        return torch.autograd.grad(y.sin().sum(), kept[:3], create_graph=True)

    model = define("return self.norm(self.act(self.bare(self.pad(self.up(x)))))")
    assert len(checked_fuse(model, call=saliency)[0].changed) == 2


def test_the_backward_pass_is_fused_too():
    model = define("return self.norm(self.act(self.bare(self.pad(self.up(x)))))")
    checked_fuse(model)
    seen = calls(model)
    assert seen["resize_conv2d_backward"] == 1
    assert not [name for name in seen if name.startswith(("convolution", "leaky_relu_back"))]
    assert not seen["upsample_nearest2d_backward"]


def test_the_report_names_each_call():
    model = define(f"y = self.a({UP})\nu = self.up(x)\nreturn y + u, self.b(self.grow(x))")
    model.grow = functools.partial(F.interpolate, scale_factor=3)
    assert "No pair yet" in str(fuse(model))
    line = type(model).forward.__code__.co_firstlineno
    assert str(checked_fuse(model)[0]).splitlines() == [
        f"fused forward:{line + 1} + a: nearest x2",
        "skipped up: no convolution reads its output as it is",
        f"fused forward:{line + 3} + b: nearest x3",
        "2 changed, 1 skipped. The model computes what it did before.",
    ]


class Managed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), nn.Sequential(up(), conv())])

    def features(self, x):
        return [x := layer(x) for layer in self.blocks[1].children()]

    def forward(self, x):
        assert type(self.blocks[0]) is Block and type(self.blocks[1]) is nn.Sequential
        for block in self.blocks:
            x = block(x)
        return x


class Decorated(Managed):
    forward = torch.enable_grad()(Managed.forward)


class OwnCopy(Managed):
    def __copy__(self):
        return self

    def __init_subclass__(cls):
        raise AssertionError("fuse has made a subclass")


class Bypassed(Managed):
    def forward(self, x):
        return self.blocks[1].forward(Block.forward(self.blocks[0], x))


@pytest.mark.parametrize("cls", [Managed, Decorated, OwnCopy, Bypassed])
def test_classes_of_any_kind(cls):
    report, twin = checked_fuse(model := cls())
    assert len(report.changed) == 2
    assert_same(model, twin, call=cls.features)
    assert calls(model.blocks[0])["resize_conv2d"] == 1


def test_a_lightning_module():
    class System(pytest.importorskip("pytorch_lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.generator = nn.Sequential(up(), conv())

        def forward(self, x):
            return self.generator(x)

    assert len(checked_fuse(System())[0].changed) == 1


@st.composite
def programs(draw):
    """Statements over two variables, any of which may use a tensor or a layer a second time."""
    name = st.sampled_from("xxy")
    first = st.sampled_from(["self.up({})", "F.interpolate({}, None, self.scale)", "self.act({})"])
    second = st.sampled_from(
        [
            *("self.a({})", "self.b({})", "self.bare(self.pad({}))", "self.norm({})"),
            *("self.main({})", "self.other({})[0]", "helper(self, {})", "self.main[1]({})"),
            "checkpoint(self.a, {}, use_reentrant=False)",
        ]
    )
    test = st.sampled_from(["self.flag", "not self.flag", "self.training", "x.mean() > 0"])
    lines = ["y = x + 1"]
    for _ in range(draw(st.integers(1, 2))):
        for call in (first, second):
            line = f"{draw(name)} = {draw(call).format(draw(name))}"
            guard = draw(st.sampled_from(["", "", "", "if {}: ", "for _ in range(2): "]))
            lines.append(guard.format(draw(test)) + line)
            lines += draw(st.sampled_from([[], [], [], [f"{draw(name)}.data[0, 0, 0] += 1"]]))
    return "\n".join([*lines, f"return {draw(st.sampled_from(['x', 'x', 'x, y']))}"])


OUTSIDE_CALLERS = [
    lambda model, x: model.other(x),
    lambda model, x: model.forward(x),
    lambda model, x: [model.up(x), model.a(x), model.norm(x), model.bare(model.pad(x))],
    lambda model, x: [model.main(x), model.main[1:](x), model.main(x[0])],
]


@settings(max_examples=60)
@given(programs(), st.sampled_from(OUTSIDE_CALLERS))
def test_generated_forwards(body, caller):
    model = define(body)
    # A write through `.data` corrupts what PyTorch has saved, so only the outputs are defined.
    order = 0 if ".data" in body else 1
    _, twin = checked_fuse(model, order=order)
    assert_same(model, twin, call=caller, order=order)
    for m in (model, twin):
        m.flag, m.scale = False, 1
    assert_same(model, twin, order=order)
