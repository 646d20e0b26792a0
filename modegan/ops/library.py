"""Loads the compiled library, and reports on it."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

import torch

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
_PATH = Path(__file__).parent.parent / "libmodegan_cpu.so"

# A library that is present but broken raises here, with the loader's own message.
LOADED = _PATH.exists()
if LOADED:
    torch.ops.load_library(str(_PATH))

_instruction_set: str | None = None


@dataclass(frozen=True)
class BuildInfo:
    """`cpu` is the instruction set in use, or None if the kernels were not compiled."""

    cpu: str | None
    cuda_archs: tuple[str, ...] = ()


def build_info() -> BuildInfo:
    """Says which native kernels this installation has."""
    return BuildInfo(_instruction_set)


def limit_instruction_set(name: str) -> None:
    """Switches the CPU kernels to the best instruction set that is here, up to `name`."""
    global _instruction_set
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"MODEGAN_CPU must be one of {INSTRUCTION_SETS}, got {name!r}")
    if LOADED:
        chosen = ctypes.CDLL(str(_PATH)).modegan_limit_isa(INSTRUCTION_SETS.index(name))
        _instruction_set = INSTRUCTION_SETS[chosen]


limit_instruction_set(os.environ.get("MODEGAN_CPU") or INSTRUCTION_SETS[-1])
