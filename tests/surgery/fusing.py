"""What the tests of `fuse` share: small models, and the comparison with an untouched copy."""

import copy
import sys
import textwrap
import types
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from modegan import fuse


def up(**options):
    return nn.Upsample(**{"scale_factor": 2, **options})


def conv(size=3, **options):
    return nn.Conv2d(2, 2, size, **{"padding": size // 2, **options})


def images():
    return torch.randn(2, 2, 4, 3, dtype=torch.float64, requires_grad=True)


def results(model, *args, call=None, order=2):
    """Outputs, derivatives up to the given order, and the input as the model has left it."""
    torch.manual_seed(1)
    x = images()
    passed, leaves = x.clone(), [x, *model.parameters()]
    outputs = call(model, passed) if call else model(passed, *args)
    found = [[outputs] if isinstance(outputs, torch.Tensor) else list(outputs)]
    for n in range(1, order + 1):
        loss = sum((y * torch.randn(y.shape, dtype=y.dtype)).square().mean() for y in found[-1])
        options = {"create_graph": n < order, "materialize_grads": True}
        found.append(torch.autograd.grad(loss, leaves, **options))
    return found, passed


def assert_same(model, twin, *args, **options):
    for training in (True, False):
        got, want = (results(m.train(training), *args, **options) for m in (model, twin))
        torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)


def checked_fuse(model, twin=None, **options):
    """Returns the report and the untouched copy."""
    model.double()
    twin = copy.deepcopy(model) if twin is None else twin.double()
    twin.load_state_dict(model.state_dict())
    modules, parameters = list(model.modules()), list(model.named_parameters())
    report = fuse(model)
    assert list(model.modules()) == modules
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(p)) for n, p in parameters]
    assert list(model.state_dict()) == list(twin.state_dict())
    assert_same(model, twin, **options)
    return report, twin


class Calls(TorchDispatchMode):
    """Counts operators at the dispatcher, by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


def calls(model, x=None):
    """The operators of a forward and a backward pass."""
    with Calls() as seen:
        y = model(images().clone() if x is None else x)
        y = y if isinstance(y, torch.Tensor) else y[0]
        if y.requires_grad:
            y.sum().backward()
    return seen.counts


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


HEADER = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from modegan import PixelNorm

def helper(module, x):
    return module.a(x)

def initial(layer, x, outputs):
    outputs.append(layer(x))

class Tools:
    run = staticmethod(helper)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
        self.up, self.pad = nn.Upsample(scale_factor=2), nn.ReplicationPad2d(1)
        self.bare, self.flag, self.scale = nn.Conv2d(2, 2, 3), True, 2
        self.act, self.act_, self.norm = nn.LeakyReLU(0.2), nn.LeakyReLU(0.3, True), PixelNorm()
        self.main = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2, 2, 1), nn.Tanh())

    def other(self, x):
        return getattr(self, "a")(x), *(layer(x) for layer in self.main.children())

    def forward(self, x):
"""


UP = "F.interpolate(x, scale_factor=2)"


def define(body, name="typed_at_a_prompt"):
    """A model with the given body for its forward. Its class has no source file."""
    sys.modules[name] = module = types.ModuleType(name)
    exec(HEADER + textwrap.indent(body, " " * 8), vars(module))
    return module.Model()


# Version 0.2.0 took calls out of this forward, for tests/stored/surgery-0.2.pt.
STORED = f"""\
x = self.norm(F.leaky_relu(self.a({UP} if self.flag else x), 0.1))
return self.bare(self.pad(F.interpolate(x, None, 2, "bilinear"))) + self.main(x)"""
