"""Fuses pairs under `torch.compile`.

Dynamo cannot see all writes to a tensor, so it traces a pair both fused and unfused. AOTAutograd,
which does see them, runs `choose`, and then drops the other version as dead code.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.surgery.eager import hook_table
from modegan.surgery.pairs import FIRST, RULES, Origin, Pair
from modegan.surgery.report import Skip

CASTS = Tensor.to, Tensor.float, Tensor.contiguous


def call(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Returns func(x, *args, **kwargs), for a function that has a rule."""
    origin = Origin(x.clone()) if func is F.leaky_relu else recall(func, x)
    try:
        found = RULES[func](origin, *args, **kwargs)
    except Skip:
        found = None
    if isinstance(found, Pair):
        fused = found.fused(origin.source.to(x.dtype), *found.parameters)
        if origin.source is x:
            return fused
        # The inner choice keeps the unfused version out of the backward pass.
        return choose(x, fused, func(choose(x, x.detach(), x), *args, **kwargs))
    if found is None:
        return func(x, *args, **kwargs)
    y = mark(func(x, *args, **kwargs), None if func in FIRST else x)
    y.modegan_origin = tuple(found)  # A plain tuple, as the model may return y.
    return y


def cast(func: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Copies x's origin to its cast, since Dynamo does not see when that is x itself."""
    y = func(x, *args, **kwargs)
    if hasattr(x, "modegan_origin"):
        y.modegan_origin = x.modegan_origin
    return y


def recall(func: Any, x: Tensor) -> Origin:
    origin = Origin(*getattr(x, "modegan_origin", (x,)))
    return origin if origin.serves(func) else Origin(x)


def _state(x: Any) -> tuple[int, bool]:
    """Unlike the version counter, this one also counts writes through `.data`."""
    return torch._functionalize_mutation_counter(x.elem), x.requires_grad


def _intact(x: Any) -> bool:
    return hasattr(x, "modegan_state") and x.modegan_state == _state(x)


def mark(x: Any, parent: Any) -> Any:
    # Only AOTAutograd's tensors have `elem`, so no mark is left on a tensor outside the graph.
    if hasattr(x, "elem") and (parent is None or _intact(parent)):
        own = [hook_table(x)] if x.requires_grad else []
        x.modegan_state, x.modegan_hooks = _state(x), getattr(parent, "modegan_hooks", []) + own
    return x


def choose(x: Any, fused: Tensor, unfused: Tensor) -> Tensor:
    return _Switch.apply(fused, unfused, x.modegan_hooks) if _intact(x) else unfused


class _Switch(torch.autograd.Function):
    """Returns the fused result. If an intermediate has a hook, backward runs unfused."""

    @staticmethod
    def forward(ctx: Any, fused: Tensor, unfused: Tensor, tables: Any) -> Tensor:
        ctx.tables = tables
        return fused.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hooked = any(table() for table in ctx.tables)
        return (None, grad, None) if hooked else (grad, None, None)
