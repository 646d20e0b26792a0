"""What code may do while PyTorch compiles, exports, transforms or captures it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from modegan.ops.internals import is_transformed


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Returns function(*args). `torch.compile` runs it once, as it traces, and keeps the result."""
    if not torch.compiler.is_dynamo_compiling():
        return function(*args)
    from modegan.ops.constant import call  # Imports the compiler, which takes a second.

    return call(function, *args)


def is_exporting() -> bool:
    return untraced(_is_exporting)


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # If torch 2.11 traces this, it is always true.


def are_plain(tensors: list[Tensor]) -> bool:
    """Whether tensors are ordinary ones, in eager mode or under `torch.compile`."""
    plain = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
    return plain and not (is_tracing() or is_transformed(tensors) or is_exporting())


def may_synchronize(device: torch.device) -> bool:
    """Whether the host may wait for the device. It may not while a CUDA graph is captured."""
    return device.type != "cuda" or not (
        torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode()
    )
