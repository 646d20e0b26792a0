"""Loads the compiled libraries, and reports on them."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from modegan.ops import internals

INSTRUCTION_SETS = ("portable", "avx2", "avx512")


def _load(backend: str) -> ctypes.CDLL | None:
    """A library that is present but broken raises here, with the loader's own message."""
    path = Path(__file__).parent.parent / f"libmodegan_{backend}.so"
    if not path.exists():
        return None
    torch.ops.load_library(str(path))
    return ctypes.CDLL(str(path))


_cpu = _load("cpu")
_cuda = _load("cuda") if torch.version.cuda else None  # It links to libtorch_cuda.
_instruction_set: str | None = None

LOADED = _cpu is not None
CUDA_ARCHS: tuple[str, ...] = ()
if _cuda is not None:
    _cuda.modegan_cuda_archs.restype = ctypes.c_char_p
    CUDA_ARCHS = tuple(_cuda.modegan_cuda_archs().decode().split())


@dataclass(frozen=True)
class BuildInfo:
    """`cpu` is the instruction set in use, or None. `cuda_archs` are those compiled and loaded."""

    cpu: str | None
    cuda_archs: tuple[str, ...]


def build_info() -> BuildInfo:
    """Says which native kernels this installation has."""
    return BuildInfo(_instruction_set, CUDA_ARCHS)


def describe(device: torch.device) -> str:
    """The device and the software, for a bug report."""
    software = f"torch {torch.__version__}, {build_info()}"
    if device.type != "cuda":
        return f"{device}: {software}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}, {software}"


def missing_kernels(device: torch.device) -> str | None:
    """If a CPU or CUDA device has no kernels, says why, and how to get them."""
    again = "then reinstall modegan with pip's --force-reinstall --no-deps --no-cache-dir."
    if not LOADED:
        return f"it was installed without its compiled kernels. Install g++ or clang++, {again}"
    if internals.MISSING:
        return f"its kernels need {internals.MISSING}, which torch {torch.__version__} lacks."
    if device.type == "cpu":
        return None
    if not CUDA_ARCHS:
        return f"it was installed without CUDA kernels. Install nvcc {torch.version.cuda}, {again}"
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < int(CUDA_ARCHS[0][3:]):
        return f"it has no kernels for this GPU. Set TORCH_CUDA_ARCH_LIST={major}.{minor}, {again}"
    return None


def limit_instruction_set(name: str) -> None:
    """Switches the CPU kernels to the best instruction set that is here, up to `name`."""
    global _instruction_set
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"MODEGAN_CPU must be one of {INSTRUCTION_SETS}, got {name!r}")
    if _cpu is not None:
        _instruction_set = INSTRUCTION_SETS[_cpu.modegan_limit_isa(INSTRUCTION_SETS.index(name))]


limit_instruction_set(os.environ.get("MODEGAN_CPU") or INSTRUCTION_SETS[-1])
