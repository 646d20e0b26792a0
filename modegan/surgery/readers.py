"""Finds code that uses a transposed convolution other than by calling it.

`replace_transposed` has no input to run the model on. So this goes by the names that a method and
its helpers mention, and errs towards finding a reader.
"""

import dis
import inspect
from types import CodeType, ModuleType
from typing import Any

from torch import nn

_CHANGED = "weight", "weight_orig", "weight_v", "kernel_size", "stride", "padding", "dilation"


def direct_reader(model: nn.Module, layer: nn.Module) -> str | None:
    """Names a method above the layer that may read one of the attributes that would change."""
    slots = list(model.named_modules(remove_duplicate=False))
    own, others = (
        {path.rpartition(".")[2] for path, module in slots if (module is layer) == wanted}
        for wanted in (True, False)
    )
    harmless = others - own - {""} | {"self"}  # As in `self.embedding.weight`.
    for cls in dict.fromkeys(type(m) for m in model.modules() if layer in m.modules()):
        for method in ["forward", *sorted(set(dir(cls)) - set(dir(nn.Module)))]:
            words = _words(inspect.getattr_static(cls, method), cls, set())
            if (method == "forward" or "conv_transpose2d" in words) and any(
                word in _CHANGED and before not in harmless and after not in ("device", "dtype")
                for before, word, after in zip(words, words[1:], words[2:], strict=False)
            ):
                return f"{cls.__name__}.{method}"
    return None


def _words(function: Any, cls: type, seen: set[Any]) -> list[str]:
    """The operands of the function's instructions, then those of the functions that they name."""
    if isinstance(function, property):
        function = function.fget
    elif isinstance(function, (staticmethod, classmethod)):
        function = function.__func__
    if not inspect.isfunction(function):
        return []
    function = inspect.unwrap(function)
    if function in seen or str(function.__module__).startswith("torch."):
        return []
    seen.add(function)
    words = _operands(function.__code__)
    names = function.__globals__
    holders = [
        *cls.__mro__,
        *(v for v in map(names.get, words) if isinstance(v, (type, ModuleType))),
    ]
    spaces = [names, *map(vars, holders)]
    helpers = [space[word] for word in set(words) for space in spaces if word in space]
    return words + [word for helper in helpers for word in _words(helper, cls, seen)]


def _operands(code: CodeType) -> list[str]:
    values = [instruction.argval for instruction in dis.get_instructions(code)]
    inner = [word for value in values if isinstance(value, CodeType) for word in _operands(value)]
    return [value if isinstance(value, str) else "" for value in values] + inner
