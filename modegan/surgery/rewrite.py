"""Takes calls out of one module's methods, for as long as the reasons for doing so hold.

The module gets a subclass of its own. A pickle holds the first class and the plans as plain tuples,
so `restore`, its arguments and the meaning of a plan must not change.
"""

import ast
import hashlib
import warnings
from abc import ABCMeta
from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from modegan.layers.normalization import PixelNorm
from modegan.surgery.reading.source import (
    PLANS,
    Source,
    counterpart,
    definition,
    methods,
    source_of,
)

Position = tuple[int, int, int, int]


class Plan(NamedTuple):
    method: str
    digest: str  # Of the method's text.
    calls: tuple[Position, ...]  # Each of these is replaced by its first argument.
    guards: tuple[str, ...]  # Expressions that must be true when the method starts.
    # The layers that took those calls over: path, attribute, its value, and its neutral value.
    takers: tuple[tuple[str, str, Any, Any], ...]


def _digest(source: Source) -> str:
    lines = source.text.split("\n")[source.node.lineno - 1 : source.node.end_lineno]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _position(call: ast.Call, method: ast.FunctionDef) -> Position:
    first, last = call.lineno - method.lineno, (call.end_lineno or 0) - method.lineno
    return first, call.col_offset, last, call.end_col_offset or 0


def _plans_of(module: nn.Module) -> tuple[Plan, ...]:
    return vars(type(module)).get(PLANS, ())


def _first_class(module: nn.Module) -> Any:
    return type(module).__bases__[0] if _plans_of(module) else type(module)


def untouched_methods(module: nn.Module) -> list[FunctionType]:
    done = {plan.method for plan in _plans_of(module)}
    return [function for name, function in methods(type(module)) if name not in done]


def obstacle(module: nn.Module, source: Source) -> str | None:
    """Says why this method of the module cannot be rewritten."""
    cls, name = _first_class(module), source.node.name
    if getattr(cls, name, None) is not source.function or name in vars(module):
        return f"{name} is decorated or overridden"
    if any(
        getattr(cls, method, None) is not getattr(nn.Module, method, None)
        for method in ("__reduce__", "__reduce_ex__", "__deepcopy__", "__copy__")
    ):
        return f"{cls.__name__} copies or pickles itself in its own way"
    if type(cls) not in (type, ABCMeta) or any(
        "__init_subclass__" in vars(c) for c in cls.__mro__[:-1]
    ):
        return f"{cls.__name__} takes note of its subclasses"
    return None


def drop_calls(
    module: nn.Module, source: Source, takers: dict[Any, nn.Module], guards: list[str]
) -> None:
    """Takes calls out of a method. `takers` maps each to the layer that now does its work."""
    paths = {layer: path for path, layer in module.named_modules()}
    settings = [
        (paths[layer], "negative_slope", layer.negative_slope, None)
        if isinstance(layer, PixelNorm)
        else (paths[layer], "scale_factor", layer.scale_factor, 1)
        for layer in takers.values()
    ]
    calls = tuple(_position(call, source.node) for call in takers)
    distinct = tuple(dict.fromkeys(guards))
    plan = Plan(source.node.name, _digest(source), calls, distinct, tuple(settings))
    _set_plans(module, [*_plans_of(module), plan])


def _set_plans(module: nn.Module, plans: Iterable[Plan]) -> None:
    module.__class__ = _subclass(_first_class(module), tuple(plans))


def restore(cls: Any, plans: tuple[tuple[Any, ...], ...]) -> nn.Module:
    return object.__new__(_subclass(cls, tuple(Plan(*plan) for plan in plans)))


@lru_cache(maxsize=1024)
def _subclass(cls: Any, plans: tuple[Plan, ...]) -> type[nn.Module]:
    if not plans:
        return cls

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return restore, (cls, tuple(map(tuple, plans))), self.__getstate__()

    members: dict[str, Any] = {plan.method: _guarded(cls, plan) for plan in plans}
    members.update(__module__=cls.__module__, __qualname__=cls.__qualname__, __doc__=cls.__doc__)
    members |= {PLANS: plans, "__reduce_ex__": reduce}
    return type(cls)(cls.__name__, (cls,), members)


def _guarded(cls: type[nn.Module], plan: Plan) -> Callable[..., Any]:
    original = getattr(cls, plan.method)
    short, takers = _shortened(original, plan), plan.takers

    @wraps(original)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if short is not None and all(
            getattr(_at(self, path), name, None) == value for path, name, value, _ in takers
        ):
            result = short(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        _undo(self, plan)
        return original(self, *args, **kwargs)

    return method


def _at(module: Any, path: str) -> nn.Module | None:
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


def _undo(module: nn.Module, plan: Plan) -> None:
    # A method that was bound before an earlier undo still leads here.
    if plan not in _plans_of(module):
        return
    for path, name, value, neutral in plan.takers:
        if getattr(layer := _at(module, path), name, None) == value:
            setattr(layer, name, neutral)
    _set_plans(module, (other for other in _plans_of(module) if other != plan))
    warnings.warn(
        f"{type(module).__name__}.{plan.method} runs unfused from now on: its code, its layers or "
        f"the settings that modegan.fuse relied on have changed ({'; '.join(plan.guards)}).",
        stacklevel=3,
    )


def _shortened(function: object, plan: Plan) -> FunctionType | None:
    """The function without the calls. It returns NotImplemented at once if a guard fails."""
    source = source_of(function) if isinstance(function, FunctionType) else None
    if source is None or _digest(source) != plan.digest:
        return None
    # Compiled within its file, it keeps its line numbers, its closure and its private names.
    old, tree = source.function, ast.parse(source.text)
    method = definition(tree, old.__code__) or source.node

    class Drop(ast.NodeTransformer):
        def visit_Call(self, call: ast.Call) -> ast.AST:
            self.generic_visit(call)
            return call.args[0] if _position(call, method) in plan.calls else call

    Drop().visit(method)
    if plan.guards:
        guard = ast.parse(f"if not ({' and '.join(plan.guards)}): return NotImplemented").body[0]
        for node in ast.walk(guard):
            ast.copy_location(node, method.body[0])
        method.body.insert(0, guard)
    code = counterpart(
        compile(tree, old.__code__.co_filename, "exec", dont_inherit=True), old.__code__
    )
    cells = dict(zip(old.__code__.co_freevars, old.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    new = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, closure)
    new.__kwdefaults__ = old.__kwdefaults__
    return new
