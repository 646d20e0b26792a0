"""The part of `tracing.untraced` that needs the compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar


def call(function: Callable[..., Any], *args: Any) -> Any:
    # With dynamic=True, floats are symbolic until they are guarded.
    return _call(function, *[guard_scalar(x) if isinstance(x, float) else x for x in args])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _call(function: Callable[..., Any], *args: Any) -> Any:
    return torch.compiler.disable(function)(*args)
