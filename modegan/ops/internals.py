"""The private names of PyTorch that the ops use, and a public fallback for each."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

MISSING: str | None = None  # If one of these three is missing, every op runs its reference.
try:
    below_autograd = torch._C._AutoDispatchBelowAutograd
    _in_torch_func = torch._C._are_functorch_transforms_active
    is_batched_grad = torch._C._functorch.is_legacy_batchedtensor
except AttributeError as error:
    MISSING = error.name

has_global_hooks = getattr(nn.modules.module, "_has_any_global_hook", lambda: True)


def is_transformed(tensors: list[Tensor]) -> bool:
    """Whether `torch.func` or forward-mode differentiation may be at work on the tensors."""
    if MISSING or _in_torch_func():
        return True
    if getattr(forward_ad, "_current_level", 0) < 0:  # No dual tensor is alive.
        return False
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def is_needed(node: Any) -> bool:
    """Whether the running backward pass may need this node's gradient. True is always safe."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except (RuntimeError, AttributeError):  # It refuses a leaf whose gradient was asked for.
        return True


def has_hooks(module: nn.Module) -> bool:
    """Whether hooks or a `forward` of its own may see the module's calls. True is always safe."""
    own = any(getattr(module, name, True) for name in HOOK_TABLES)
    return own or "forward" in vars(module) or bool(has_global_hooks())
