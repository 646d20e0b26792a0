"""The private names of PyTorch that `fuse` uses. If one is missing, models run unfused."""

import importlib
import warnings
from functools import cache
from operator import attrgetter
from types import SimpleNamespace

import torch
from torch import nn

from modegan.ops.internals import HOOK_TABLES

NAMES = (
    "torch.overrides._get_current_function_mode",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._functionalize_mutation_counter",
    "torch._dynamo.eval_frame.FrameAction.SKIP",
    "torch._dynamo.eval_frame.FrameExecStrategy",
    "torch._dynamo.eval_frame.set_code_exec_strategy",
    "torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer",
    "torch.Tensor._version",
    "conv._compiled_call_impl",
    *(f"conv.{table}" for table in HOOK_TABLES),
)

# Our own layers call this even in a model that runs unfused.
innermost_mode = getattr(torch.overrides, "_get_current_function_mode", lambda: None)


@cache
def available() -> bool:
    """Whether PyTorch has all of them. It warns once if not."""
    importlib.import_module("torch._dynamo")  # Too slow for `import modegan`.
    owners = SimpleNamespace(torch=torch, conv=nn.Conv2d(1, 1, 1, device="meta"))
    for name in NAMES:
        try:
            attrgetter(name)(owners)
        except AttributeError:
            lack = f"{name}, which torch {torch.__version__} lacks"
            warnings.warn(f"models run unfused: modegan.fuse needs {lack}.", stacklevel=1)
            return False
    return True
