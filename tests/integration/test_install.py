"""Builds of a copy of the source, and what importing them does."""

import os
import runpy
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import setuptools
import torch

import modegan
from modegan.ops import dispatch, library

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys, torch
before = set(sys.modules)
import modegan
assert {name.split(".")[0] for name in set(sys.modules) - before} <= {"modegan", "torch"}
assert "torch._dynamo" not in sys.modules
print("imported", modegan.build_info().cpu, file=sys.stderr)
x = torch.randn(4, 2, 3, 3, requires_grad=True)
for _ in range(2):
    modegan.MMMLoss()(modegan.PixelNorm()(modegan.ResizeConv2d(2, 2)(x))).backward()
assert x.grad.any()
"""


def python(*args, cwd, **env):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "a checkout"
    for name in ("modegan", "csrc"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(source, **env):
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--target", source.parent / "site"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For ninja.
    return python("-m", "pip", "install", *flags, source, cwd=source.parent, PATH=path, **env)


def test_the_native_library_is_under_test():
    assert modegan.build_info().cpu in ("portable", "avx2", "avx512")


def test_import_needs_no_compiler_and_obeys_modegan_cpu():
    result = python(
        "-W", "error::UserWarning", "-c", PROGRAM, cwd=ROOT, PATH="", MODEGAN_CPU="portable"
    )
    assert (result.returncode, result.stderr) == (0, "imported portable\n")
    assert "got 'sse9'" in python("-c", PROGRAM, cwd=ROOT, MODEGAN_CPU="sse9").stderr


def test_install_without_a_compiler_warns_once_at_first_use(source):
    assert install(source, CXX="no-such-compiler").returncode == 0
    result = python("-W", "always::UserWarning", "-c", PROGRAM, cwd=source.parent / "site")
    assert result.returncode == 0
    assert result.stderr.startswith("imported None\n")
    assert result.stderr.count("Install g++") == 1
    assert (source.parent / "site/modegan/py.typed").exists()
    assert "Tag: py3-none-" in next(source.parent.glob("site/*.dist-info/WHEEL")).read_text()


def test_a_compiler_that_fails_fails_the_install(source):
    result = install(source, CXX="false", CUDA_HOME=str(source))
    assert result.returncode != 0
    assert "ninja: build stopped" in result.stdout + result.stderr


@pytest.mark.heavy
def test_install_with_a_compiler_is_native_inside_the_checkout_and_out(source):
    assert install(source, CXXFLAGS="-O0", CUDA_HOME=str(source)).returncode == 0  # Without CUDA.
    for folder in (source, source.parent / "site"):
        result = python("-c", PROGRAM, cwd=folder)
        assert (result.returncode, result.stderr) == (0, f"imported {modegan.build_info().cpu}\n")


@pytest.mark.parametrize("version, asked", [("2.13.0+cpu", []), ("2.10.0", ["torch>=2.11"])])
def test_under_uv_only_a_missing_or_old_torch_is_fetched_for_the_build(source, version, asked):
    build, active = source.parent / "build", source.parent / "active"
    venv.create(active)
    venv.create(build)  # As uv does it, with setuptools and without torch.
    for pattern in "setuptools*", "_distutils_hack":
        for found in Path(setuptools.__file__).parents[1].glob(pattern):
            (next(build.glob("lib/*/site-packages")) / found.name).symlink_to(found)
    (folder := active / "lib/python3.11/site-packages/torch").joinpath("include").mkdir(
        parents=True
    )
    (folder / "version.py").write_text(f"__version__ = {version!r}")
    path = os.pathsep.join(
        [str(build / "bin"), "/usr/bin", str(active / "bin"), os.environ["PATH"]]
    )
    program = "from setuptools.build_meta import *; print(get_requires_for_build_wheel())"
    output = subprocess.check_output(
        [build / "bin/python", "-c", program], cwd=source, env={"PATH": path, "UV": "uv"}, text=True
    )
    assert output.splitlines()[-1] == str(asked)


def test_an_unknown_cuda_architecture_is_named(source):
    if not modegan.build_info().cuda_archs:
        pytest.skip("there is no CUDA toolchain")
    result = install(source, TORCH_CUDA_ARCH_LIST="8.0;sm90")
    assert result.returncode != 0
    assert "got 'sm90'" in result.stdout + result.stderr


@pytest.mark.parametrize(
    "known, chosen, archs",
    [
        ("70 75 80 86 90", "", "75 80 90"),
        ("75 80 90 100 103 120", "", "75 80 90 100 120"),
        ("", "Hopper;Blackwell", "90 100 120"),
    ],
)
def test_the_architectures_that_are_built(known, chosen, archs, tmp_path, monkeypatch):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\nprintf 'sm_%s\\n' {known}\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", chosen)
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    assert runpy.run_path(ROOT / "setup.py")["cuda_targets"](nvcc)[0] == archs.split()


def test_a_cpu_only_torch_leaves_the_cuda_library_alone():
    program = "import torch; torch.version.cuda = None; import modegan; print(modegan.build_info())"
    assert "cuda_archs=()" in python("-c", program, cwd=ROOT).stdout


@pytest.mark.parametrize(
    "archs, advice", [((), "Install nvcc 13.0"), (("sm_90",), "ARCH_LIST=8.6")]
)
def test_a_gpu_without_kernels_gets_one_warning(archs, advice, monkeypatch, recwarn):
    monkeypatch.setattr(library, "CUDA_ARCHS", archs)
    monkeypatch.setattr(dispatch, "_missing", {})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    assert not any(dispatch._has_kernels(torch.device("cuda", i)) for i in (0, 0, 1))
    assert [advice in str(warning.message) for warning in recwarn] == [True]
