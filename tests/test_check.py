"""`modegan check`."""

import sys

import emulator
import pytest

from modegan import __main__ as command
from modegan import check
from modegan.ops import pixel_norm


def run(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["modegan", "check"])
    monkeypatch.setattr(
        check, "race", lambda steps, *_: {k: step() or 1 for k, step in steps.items()}
    )
    with pytest.raises(SystemExit) as stop:
        command.main()
    return stop.value.code


def test_this_build_passes(monkeypatch, capsys):
    assert run(monkeypatch) == 0
    output = capsys.readouterr().out
    assert all(name in output for name in [*check.CASES, "BuildInfo", "All ops agree"])


def test_the_emulated_cuda_kernels_pass(monkeypatch):
    with emulator.active():
        assert run(monkeypatch) == 0


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_derivative_fails(factor, monkeypatch, capsys):
    right = pixel_norm._op.gradient
    monkeypatch.setattr(pixel_norm._op, "gradient", lambda *args: [factor * right(*args)[0]])
    monkeypatch.setattr(check, "CASES", {"pixel_norm": check.CASES["pixel_norm"]})
    assert run(monkeypatch) == 1
    assert "mismatches" in capsys.readouterr().out


def test_a_build_without_kernels_is_not_said_to_agree(monkeypatch, capsys):
    monkeypatch.setattr("modegan.ops.library.LOADED", False)
    assert run(monkeypatch) == 0
    out = capsys.readouterr().out
    assert "install g++" in out and "Nothing was checked on cpu" in out and "agree" not in out
