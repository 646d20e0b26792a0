"""A fused model on a PyTorch that lacks one of the private names."""

import copy
import pickle
import runpy
from operator import attrgetter

import pytest
import torch
from fusing import assert_same, calls, conv, images, up
from torch import nn

from modegan import EqualizedConv2d, PixelNorm, fuse
from modegan.surgery import internals, mode


@pytest.fixture
def remove(monkeypatch):
    def forget():
        internals.available.cache_clear()
        mode._prepare_compiler.cache_clear()

    def remove(name):
        if name in internals.NAMES:
            owner, _, last = name.removeprefix("torch.").rpartition(".")
            monkeypatch.delattr(attrgetter(owner)(torch) if owner else torch, last)
        else:
            monkeypatch.setattr(internals, "NAMES", (*internals.NAMES, name))
        monkeypatch.setattr(
            mode, "innermost_mode", runpy.run_path(internals.__file__)["innermost_mode"]
        )
        forget()

    assert internals.available()
    yield remove
    forget()


def generator():
    layers = up(), conv(padding_mode="reflect"), nn.LeakyReLU(), PixelNorm()
    return nn.Sequential(*layers, up(), EqualizedConv2d(2, 2, 3, padding=1)).double()


# PyTorch itself needs the attributes of tensors and modules, so a made-up one stands for those.
@pytest.mark.parametrize(
    "name",
    [
        "torch.overrides._get_current_function_mode",
        "torch._C._autograd._top_saved_tensors_default_hooks",
        "torch._functionalize_mutation_counter",
        "torch._dynamo.eval_frame.FrameExecStrategy",
        "torch._dynamo.eval_frame.set_code_exec_strategy",
        "torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer",
        "conv._renamed",
    ],
)
def test_new_and_stored_models_run_unfused(name, remove):
    twin = generator()
    fuse(earlier := copy.deepcopy(twin))
    assert calls(earlier)["resize_conv2d"] == 2
    stored = pickle.dumps(earlier)
    remove(name)
    with pytest.warns(UserWarning, match=f"models run unfused: .*{name}"):
        report = fuse(model := copy.deepcopy(twin))
    for unfused in model, pickle.loads(stored):
        assert_same(unfused, twin)
        assert not calls(unfused)["resize_conv2d"]
    assert not report.entries and "runs unfused" in repr(report)


def test_a_compiled_model_runs_unfused(remove):
    remove("torch._functionalize_mutation_counter")
    twin, x = generator(), images()
    with pytest.warns(UserWarning, match="models run unfused"):
        fuse(model := copy.deepcopy(twin))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), twin(x))
