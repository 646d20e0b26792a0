"""Runs the CUDA library without a GPU: its real kernels, launch arithmetic and host code.

While it is active, it takes the CPU kernels' place in the dispatcher. What the GPU hands to cuDNN
goes to PyTorch's CPU operators.
"""

import contextlib
import functools
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

from torch.utils import cpp_extension

HERE = Path(__file__).parent
CSRC, BUILD = HERE.parents[1] / "csrc", HERE.parents[1] / "build"
SANITIZE = [
    "-fsanitize=address,alignment,bounds",
    "-fno-sanitize-recover=all",
    "--param=asan-stack=0",
]


def build(name, csrc=CSRC, sanitize=False):
    """Compiles what has changed since the last build of this name, and imports the result."""
    folder = BUILD / name
    folder.mkdir(parents=True, exist_ok=True)
    real = {*csrc.glob("*.cpp"), *csrc.glob("cuda/*.cpp"), *csrc.glob("cuda/*.cu")}
    units = []
    # The wrappers have distinct names, and keep nvcc away from the kernels.
    for source in sorted(real - {csrc / "schemas.cpp", csrc / "cuda/backend.cpp"}):
        units.append(folder / f"{source.parent.name}_{source.name}.cpp")
        write_if_changed(units[-1], f'#include "{source}"\n')
    flags = SANITIZE if sanitize else []
    with mock.patch.dict(os.environ, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}"):
        return cpp_extension.load(
            name,
            [str(path) for path in (*units, *sorted(HERE.glob("*.cpp")))],
            extra_cflags=[
                "-std=c++20",
                "-Og",
                "-fvisibility=hidden",
                "-fno-strict-aliasing",
                *flags,
            ],
            extra_ldflags=flags,
            extra_include_paths=[str(HERE), str(csrc)],
            build_directory=str(folder),
        )


def write_if_changed(path, text):
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@functools.cache
def load():
    """With SANITIZED_SOURCE set, builds that folder with sanitizers, which must be preloaded."""
    if source := os.environ.get("SANITIZED_SOURCE"):
        return build("emulator_sanitized", Path(source), sanitize=True)
    return build("emulator")


@contextlib.contextmanager
def active(most_blocks=5, largest_int=2**31 - 1, fault="", sound_launches=0):
    """By default grids are tiny, so that blocks loop over tasks as they would on a huge batch.

    Sizes above `largest_int` take 64-bit indices. After `sound_launches`, the fault "launch" raises
    at each launch, "block" skips the first block, and "shuffle" gives each lane its own value.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        load().start(most_blocks, largest_int, fault, sound_launches)
    try:
        yield
    finally:
        load().stop()
