"""`modegan check`."""

import sys

import emulator
import pytest
from cases import reference_only

from modegan import __main__ as command
from modegan import check
from modegan.ops import dispatch


def run(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["modegan", "check"])
    with pytest.raises(SystemExit) as stop:
        command.main()
    return stop.value.code


def test_this_build_passes(monkeypatch, capsys):
    assert run(monkeypatch) == 0
    output = capsys.readouterr().out
    assert all(
        name in output
        for name in [
            "pixel_norm",
            "stddev",
            "mode_seeking",
            "resize_conv2d",
            "BuildInfo",
            "All ops agree",
        ]
    )


def test_the_emulated_cuda_kernels_pass(monkeypatch):
    with emulator.active():
        assert run(monkeypatch) == 0


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_derivative_fails(factor, monkeypatch, capsys):
    kernel = dispatch.OPS["pixel_norm"].kernel
    right = kernel.gradient
    monkeypatch.setattr(kernel, "gradient", lambda *args: [factor * right(*args)[0]])
    monkeypatch.setattr(check, "OPS", {"pixel_norm": dispatch.OPS["pixel_norm"]})
    with reference_only():  # The command tests the kernels even while they are off.
        assert run(monkeypatch) == 1
    assert "mismatches" in capsys.readouterr().out


def test_a_build_without_kernels_fails(monkeypatch, capsys):
    monkeypatch.setattr("modegan.ops.library.LOADED", False)
    assert run(monkeypatch) == 1
    out = capsys.readouterr().out
    assert "Install g++" in out and "Nothing was checked on cpu" in out and "agree" not in out


def test_kernels_that_do_not_launch_are_each_reported(monkeypatch, capsys):
    with emulator.active(fault="launch"):
        assert run(monkeypatch) == 1
    assert capsys.readouterr().out.count("did not launch") == 16
