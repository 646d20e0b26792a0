"""Checks on modules that both kinds of surgery need."""

from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# PyTorch has no public way to list hooks.
from modegan.ops.internals import HOOK_TABLES

# These only compute the weight before a call.
_WEIGHT_HOOKS = (SpectralNorm, WeightNorm, BasePruningMethod)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def kind(module: nn.Module) -> type[nn.Module]:
    """The module's class, not the one that a parametrization made for it."""
    return parametrize.type_before_parametrizations(module)


def intercepted(module: nn.Module) -> bool:
    """Whether a hook, a compiler or a `forward` of this one instance sees the module's calls."""
    tables = (getattr(module, name) for name in HOOK_TABLES)
    hooks = (h for table in tables for h in table.values() if not isinstance(h, _WEIGHT_HOOKS))
    foreign = any(getattr(hook, "__module__", "") != "modegan.surgery.mode" for hook in hooks)
    return foreign or "forward" in vars(module) or module._compiled_call_impl is not None
