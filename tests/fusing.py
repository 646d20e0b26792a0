"""What the tests of `fuse` share: small models, and the comparison with an untouched copy."""

import copy
import sys
import textwrap
import types
import uuid
import warnings

import torch
import torch.nn.functional as F
from torch import nn

from modegan import fuse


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
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            found.append("upsample" in str(function))
            return function(*args, **(kwargs or {}))

    with Count():
        model(torch.randn(2, 2, 4, 3, dtype=torch.float64))
    return sum(found)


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

    def forward(self, x):
"""


UP = "F.interpolate(x, scale_factor=2)"


def write(folder, body, name=None):
    """Imports a model that has the given body for its forward."""
    path = folder / f"{name or f'model_{uuid.uuid4().hex}'}.py"
    path.write_text(HEADER + textwrap.indent(body, " " * 8) + "\n")
    sys.modules[path.stem] = module = types.ModuleType(path.stem)
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module.Model()
