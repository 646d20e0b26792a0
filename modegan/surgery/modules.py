"""Looks at modules and their slots, without reading any code."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules import module as registry
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# These only compute the weight before a call.
_WEIGHT_HOOKS = (SpectralNorm, WeightNorm, BasePruningMethod)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def child_named(module: nn.Module, name: str) -> nn.Module | None:
    children = module._modules  # In a scripted module, this has no `get`.
    return children[name] if name in children else None  # noqa: SIM401


def kind(module: nn.Module) -> type[nn.Module]:
    """The module's class, not the one that a parametrization made for it."""
    return parametrize.type_before_parametrizations(module)


def intercepted(module: nn.Module) -> str | None:
    """Says why calling the module does more than run its class's forward."""
    tables = [getattr(module, name) for name in HOOKS]
    tables += [getattr(registry, f"_global{name}") for name in HOOKS]
    if any(not isinstance(hook, _WEIGHT_HOOKS) for table in tables for hook in table.values()):
        return "has hooks"
    # Such a hook is tied to this very object, and would break on the one that replaces it.
    if any(getattr(h, "with_module", False) for h in module._load_state_dict_pre_hooks.values()):
        return "has hooks"
    if "forward" in vars(module) or type(module).__call__ is not nn.Module.__call__:
        return "has an overridden forward"
    return None


def runs_as(module: nn.Module, stock: type[nn.Module]) -> bool:
    """Whether the module is of that class, or of a subclass that computes nothing of its own."""
    return isinstance(module, stock) and all(
        getattr(type(module), name, None) is getattr(stock, name, None)
        for name in ("forward", "_conv_forward", "__iter__")
    )


def foreign(module: nn.Module, stock: type[nn.Module]) -> str | None:
    """Says why a module of the class `stock` cannot be swapped for one of ours."""
    if not runs_as(module, stock):
        return "has an overridden forward"
    if kind(module) is not stock:
        return f"is a {kind(module).__name__}, whose own methods would be lost"
    return intercepted(module)


def swap_everywhere(model: nn.Module, swaps: Mapping[Any, nn.Module]) -> None:
    """Puts each new layer in every slot of its old one."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in swaps:
                parent._modules[name] = swaps[child]
