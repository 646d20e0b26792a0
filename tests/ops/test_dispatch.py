"""The switch for the kernels, and the ways round PyTorch's private names."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
from cases import SMALL, Calls, derivatives, each

import modegan
from modegan.ops import dispatch, internals


def test_the_switch_reaches_compiled_code_too():
    torch.compiler.reset()
    layer, x = modegan.PixelNorm(), torch.randn(2, 3)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    try:
        for enabled in False, True:
            assert modegan.use_kernels(enabled) is not enabled
            with torch.profiler.profile() as profile:
                layer(x), compiled(x)
            assert [e.name for e in profile.events()].count("modegan::pixel_norm") >= 2 * enabled
            assert any("modegan" in e.name for e in profile.events()) == enabled
    finally:
        modegan.use_kernels(True)
    with pytest.raises(TypeError, match="got 'off'"):
        modegan.use_kernels("off")


def test_the_environment_sets_the_switch(monkeypatch):
    program = "import modegan; print(modegan.use_kernels(True))"
    env = os.environ | {"MODEGAN_KERNELS": "0"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env) == b"False\n"
    monkeypatch.setenv("MODEGAN_KERNELS", "off")
    with pytest.raises(ValueError, match="got 'off'"):
        runpy.run_path(dispatch.__file__)


@pytest.mark.parametrize(
    "owner, name",
    [
        (torch._C, "_AutoDispatchBelowAutograd"),
        (torch._C, "_are_functorch_transforms_active"),
        (torch._C._functorch, "is_legacy_batchedtensor"),
    ],
)
def test_without_a_private_name_the_reference_runs(owner, name, monkeypatch):
    assert internals.MISSING is None
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        missing = runpy.run_path(internals.__file__)["MISSING"]
    monkeypatch.setattr(internals, "MISSING", missing)
    monkeypatch.setattr(dispatch, "_missing", {})
    case, inputs = SMALL[0], SMALL[0].inputs()
    with pytest.warns(UserWarning, match=name), Calls() as calls:
        torch.testing.assert_close(
            derivatives(case, inputs, 2), derivatives(case.oracle, inputs, 2)
        )
    assert not calls.seen


@each(SMALL[:1])
def test_without_the_engines_hint_every_gradient_is_computed(case, monkeypatch):
    monkeypatch.delattr(torch._C, "_will_engine_execute_node")
    inputs = case.inputs()
    torch.testing.assert_close(derivatives(case, inputs, 2), derivatives(case.oracle, inputs, 2))
