"""The CUDA kernels under sanitizers, and proof that the emulator catches faults."""

import os
import subprocess
import sys

import emulator
import pytest
import torch
from cases import LARGE, assert_matches_oracle, each, resize

# Each width of pack in both layouts, misaligned inputs, and the kernels of second derivatives.
SANITIZED = (
    "values_and_gradients and not (strided or tall or torch.float16 or float64"
    " or offset and float32) or large_inputs and not resize"
)


def sanitized(selection, file=None, old="", new=""):
    """Runs tests on a sanitized build of the source, with one planted fault or none."""
    copy = emulator.BUILD / "sanitized_csrc"
    for path in filter(lambda path: path.is_file(), emulator.CSRC.rglob("*")):
        text = path.read_text()
        if path.name == file:
            assert text.count(old) == 1
            text = text.replace(old, new)
        emulator.write_if_changed(copy / path.relative_to(emulator.CSRC), text)
    # The C++ runtime comes first too, or the sanitizer cannot find what throws exceptions.
    names = "libasan.so", "libstdc++.so"
    preload = [
        subprocess.check_output(["c++", f"-print-file-name={n}"], text=True).strip() for n in names
    ]
    if not os.path.isabs(preload[0]):
        pytest.skip("the compiler has no libasan")
    env = dict(
        SANITIZED_SOURCE=str(copy),
        LD_PRELOAD=" ".join(preload),
        ASAN_OPTIONS="detect_leaks=0",
        CUDA_VISIBLE_DEVICES="",
    )
    tests = emulator.HERE.parent / "ops/test_ops.py"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qxs",
        "-p",
        "no:cacheprovider",
        tests,
        "-k",
        f"emulator and ({selection})",
    ]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_no_kernel_leaves_its_buffers_or_its_alignment():
    code, output = sanitized(SANITIZED)
    assert code == 0, output


def test_an_off_by_one_is_caught():
    code, output = sanitized(
        "values_and_gradients and stddev-classes",
        "groups.cu",
        "other < samples",
        "other <= samples",
    )
    assert code != 0
    assert "heap-buffer-overflow" in output


def test_a_removed_barrier_is_caught():
    line = "T* pairs ="
    code, output = sanitized(
        "values_and_gradients and wide",
        "resize_conv_fold.cu",
        f"__syncthreads();\n    {line}",
        line,
    )
    assert code != 0
    assert "AssertionError: error" in output


@each(LARGE)
def test_grids_of_full_size(case):
    with emulator.active(most_blocks=2**31 - 1):
        assert_matches_oracle(case, case.inputs(torch.float32))


def test_a_large_batch_goes_in_parts():
    case = resize("", (3, 2, 40, 50), (16, 2, 7, 7), mode="bilinear", scale_factor=1)
    with emulator.active():
        assert_matches_oracle(case, case.inputs(torch.float64, "channels_last"))


@each([case for case in LARGE if case.name in ("resize_conv-thrice", "resize_conv-packed")])
def test_64_bit_indices(case):
    with emulator.active(largest_int=0):
        assert_matches_oracle(case, case.inputs(torch.float32, "channels_last"))


def test_an_infinity_reaches_only_the_outputs_that_read_it():
    case = resize("", (1, 1, 9, 9), (5, 1, 3, 3), mode="bilinear")
    inputs = [x.detach().abs() for x in case.inputs()]
    inputs[0][0, 0, 4, 4] = torch.inf
    with emulator.active():
        torch.testing.assert_close(case(*inputs), case.oracle(*inputs))
