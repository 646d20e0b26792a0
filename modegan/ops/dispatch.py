"""Chooses between an op's kernel and its reference."""

import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from modegan.ops import library, selftest, tracing
from modegan.ops.autograd import Kernel, tensors_in

OPS: dict[str, "Op"] = {}
_SELF_TESTED = {"cuda"}
_lock = threading.RLock()
_missing: dict[torch.device, str | None] = {}

_setting = os.environ.get("MODEGAN_KERNELS") or "1"
if _setting not in ("0", "1"):
    raise ValueError(f"MODEGAN_KERNELS must be 0 or 1, got {_setting!r}")
_enabled = _setting == "1"


def use_kernels(enabled: bool) -> bool:
    """Turns the native kernels on or off in all threads, and returns the earlier setting.

    While they are off, every op runs in plain PyTorch. `MODEGAN_KERNELS=0` starts with them off.

    >>> before = use_kernels(False)
    >>> use_kernels(before)
    False
    """
    global _enabled
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, got {enabled!r}")
    before, _enabled = _enabled, enabled
    return before


@dataclass
class Op:
    """Runs a kernel where it applies, and its reference everywhere else.

    On a GPU the kernel applies to the calls that are `faster_on_gpu`, once it has passed its
    self-test on the `examples`, for that device and dtype.
    """

    kernel: Kernel
    examples: selftest.Examples
    faster_on_gpu: Callable[..., bool] | None = None
    passed: set[tuple[torch.device, torch.dtype]] = field(default_factory=set)
    failed: bool = False

    def __post_init__(self) -> None:
        OPS[self.kernel.name] = self

    def __call__(self, *args: Any) -> Any:
        kernel, tensors = self.kernel, tensors_in(args)
        x = tensors[0]
        if not (
            _enabled
            and tracing.untraced(_has_kernels, x.device)
            and tracing.are_plain(tensors)
            and (x.device.type not in _SELF_TESTED or self._suits_gpu(x, args))
        ):
            return kernel.reference(*args)
        if torch.compiler.is_dynamo_compiling():
            return kernel.operator(*args)
        return kernel.record(args, tensors)  # Skips the dispatcher, to save its overhead.

    def _suits_gpu(self, x: torch.Tensor, args: tuple[Any, ...]) -> bool:
        if self.faster_on_gpu and not self.faster_on_gpu(*args):
            return False
        return tracing.untraced(_passes_self_test, self.kernel.name, x.device, x.dtype)


def _has_kernels(device: torch.device) -> bool:
    # ROCm calls its devices "cuda" too.
    if device.type != "cpu" and not (device.type == "cuda" and torch.version.cuda):
        return False
    if device not in _missing:
        missing, known = library.missing_kernels(device), list(_missing.values())
        _missing[device] = missing
        if missing and missing not in known:
            warnings.warn(f"modegan runs its slower PyTorch reference: {missing}", stacklevel=6)
    return _missing[device] is None


def _passes_self_test(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    op = OPS[name]
    if op.failed or (device, dtype) in op.passed:
        return not op.failed
    if not tracing.may_synchronize(device):  # The self-test is put off to a later call.
        return False
    with _lock:
        if op.failed or (device, dtype) in op.passed:  # Another thread came first.
            return not op.failed
        if fault := selftest.find_fault(op.kernel, op.examples, device, dtype):
            op.failed = True
            warnings.warn(
                f"modegan's {name} kernel failed its self-test, so this op runs in plain PyTorch "
                "from now on. MODEGAN_KERNELS=0 turns all kernels off. Please report this with the "
                f"output of `nvidia-smi` and `modegan check`.\n{fault}\n{library.describe(device)}",
                stacklevel=7,
            )
            return False
        op.passed.add((device, dtype))
        return True
