"""Which pairs `fuse` can prove from a model's own code."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from fusing import HEADER, UP, Block, assert_same, checked_fuse, conv, up, upsamplings, write
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from modegan import fuse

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
    ("y = self.main(x)\nside = x.shape[2]\nside *= 2\nreturn y.view(2, 2, side, -1)", 1),
    ("return helper(self, self.main(x))", 1),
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
    (f"return self.a({UP}), helper(x=x, module=self)", "a is shared"),
    (f"return self.a({UP}), Tools.run(self, x)", "a is shared"),
    (f"return self.a({UP}), checkpoint(helper, self, x, use_reentrant=False)", "a is shared"),
    (f"return self.a({UP}), {{0: self}}[0].a(x)", "a is shared"),
    (f"return self.a({UP}), self.double().a(x)", "a is shared"),
    (f"return self.a({UP}), self.__dict__['_modules']['a'](x)", "a is shared"),
    (f"ys = []\ninitial(self.a, x, ys)\nreturn self.a({UP}), *ys", "a is shared"),
    ("setattr(self, 'scale', 3)\nreturn self.a(F.interpolate(x, None, self.scale))", "setattr"),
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
    ("return self.a(F.interpolate(x, None, 2, 'bilinear').float().double())", "cast"),
    ("x = self.pad(self.up(x))\nreturn self.bare(x) if self.flag else x", "a branch lies between"),
    ("return self.a(F.interpolate(x, scale_factor=len(x)))", "only known when it runs"),
    (f"u = {UP}\nx.mul_(2)\nreturn self.a(u)", "written to"),
    (f"v = x[:1]\nu = {UP}\nv += 1\nreturn self.a(u)", "written to"),
    ("return self.main(x), self.act_(x)", "written to"),
    ("return self.main(x), F.relu(x, True)", "written to"),
    ("return self.main(x), x.data.mul_(2)", "written to"),
    ("return self.main(x), x.view(-1).mul_(2)", "written to"),
    ("y = self.main(x)\nv = x[:1]\nv += 1\nreturn y", "written to"),
    ("y = self.main(x)\nx[0][0] = 1\nreturn y", "written to"),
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
def test_pairs_in_a_forward(body, count, tmp_path):
    model = write(tmp_path, body)
    report, _ = checked_fuse(model)
    assert len(about(body, report.changed)) == count and not about(body, report.skipped)
    assert upsamplings(model) == 0


@pytest.mark.parametrize("body, reason", SKIPPED_FORWARDS)
def test_forwards_that_cannot_be_proved(body, reason, tmp_path):
    report, _ = checked_fuse(write(tmp_path, body))
    assert not about(body, report.changed)
    assert reason in " ".join(entry.detail for entry in about(body, report.skipped))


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


def logged(method):
    def wrapper(self, x):
        return method(self, x)

    return wrapper


class Derived(Managed):
    def to(self, *args):
        nn.Module.to(self, *args)
        return self

    @property
    def device(self):
        return copy.copy(self).blocks[0].conv.weight.device

    @logged
    def forward(self, x):
        return Managed.forward(self, x.to(x.device))


@pytest.mark.parametrize("cls, count", [(Managed, 2), (Probed, 1), (Derived, 2)])
def test_other_methods_count_when_they_call_a_layer(cls, count):
    assert len(checked_fuse(cls())[0].changed) == count


class Decorated(Block):
    forward = torch.enable_grad()(Block.forward)


class OwnCopy(Block):
    def __copy__(self):
        return self


class Registered(Block):
    def __init_subclass__(cls):
        raise AssertionError("fuse has made a subclass")


class Bypassed(Block):
    def twice(self, x):
        return Block.forward(self, Block.forward(self, x))


@pytest.mark.parametrize(
    "cls, reason",
    [
        (Decorated, "is decorated"),
        (OwnCopy, "in its own way"),
        (Registered, "takes note of its subclasses"),
        (Bypassed, "past its class"),
    ],
)
def test_methods_that_cannot_be_rewritten(cls, reason):
    report, _ = checked_fuse(cls())
    assert not report.changed and reason in str(report)


def test_a_file_that_was_edited_after_its_import_is_not_believed(tmp_path):
    model = write(tmp_path, f"return self.a({UP} + 1)", "stale")
    (tmp_path / "stale.py").write_text(f"{HEADER}        return self.a({UP})\n")
    report, _ = checked_fuse(model)
    assert "skipped forward: it is code whose source is not available" in str(report)


def test_asserts_that_pytest_has_rewritten_are_no_edit():
    class Checked(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = conv()

        def forward(self, x):
            assert x.shape[1] == 2
            return self.conv(nn.functional.interpolate(x, scale_factor=2))

    assert len(checked_fuse(Checked())[0].changed) == 1


@pytest.mark.parametrize("body, count", [("self.main(x)", 1), ("self.main[1](self.main(x))", 0)])
def test_without_source_only_sequentials_that_are_called_whole_are_fused(body, count):
    exec(f"{HEADER}        return {body}", variables := {})
    assert len(checked_fuse(variables["Model"]())[0].changed) == count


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


def test_a_stored_function_is_reported():
    model = nn.Sequential()
    model.grow = functools.partial(F.interpolate, scale_factor=2)
    assert [entry.layers for entry in fuse(model).skipped] == [("grow",)]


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
def test_generated_forwards(body, tmp_path):
    model = write(tmp_path, body)
    _, twin = checked_fuse(model)
    for m in (model, twin):
        m.flag, m.scale = False, 1
    assert_same(model, twin)
