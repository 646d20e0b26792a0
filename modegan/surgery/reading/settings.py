"""What a method reads that is known before it runs, and guards that check it has not changed."""

import ast
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from modegan.surgery.modules import HOOKS
from modegan.surgery.reading.values import Known, Value


def is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_literal, value))
    finite = type(value) is float and abs(value) < float("inf")
    return finite or value is None or type(value) in (bool, int, str)


def testable(value: Value) -> Known | None:
    """Passes what a guard can look at again, and look at without any effect."""
    if not isinstance(value, Known) or value.text is None:
        return None
    simple = is_literal(value.value) or isinstance(value.value, (nn.Module, FunctionType))
    return value if simple else None


def combined(node: ast.expr, operands: list[Value]) -> Known | None:
    """Works out a comparison, a logical expression or a tuple, from its operands."""
    parts = [part for part in map(testable, operands) if part]
    simple = isinstance(node, (ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple))
    if not simple or len(parts) < len(operands):
        return None

    def spelled(words: Iterable[str]) -> str:
        names = map(ast.Name, words)
        fields = {name: _with_operands(item, names) for name, item in ast.iter_fields(node)}
        return ast.unparse(type(node)(**fields))

    values = {f"part{index}": part.value for index, part in enumerate(parts)}
    try:
        value = eval(spelled(values), values.copy())
    except TypeError:
        return None
    text = spelled(f"({part.text})" for part in parts)
    return Known(value, f"({text})", constant=all(part.constant for part in parts))


def _with_operands(item: Any, operands: Iterator[ast.Name]) -> Any:
    if isinstance(item, list):
        return [_with_operands(inner, operands) for inner in item]
    return next(operands) if isinstance(item, ast.expr) else item


def equals(text: str | None, value: object) -> str:
    return f"{text} {'is' if value is None else '=='} {value!r}"


def unchanged(layer: nn.Module, text: str | None) -> list[str] | None:
    """Guards that hold as long as the layer is what it is now."""
    if text is None:
        return None
    public = {k: v for k, v in vars(layer).items() if k[0] != "_" and k != "training"}
    return [
        equals(f"{text}.__class__.__name__", type(layer).__name__),
        *(f"not {text}.{table}" for table in HOOKS),
        *(equals(f"{text}.{name}", value) for name, value in public.items() if is_literal(value)),
    ]
