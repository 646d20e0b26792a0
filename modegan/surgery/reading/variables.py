"""What each variable of a method holds, at the statement that is being read."""

import ast
from collections.abc import Iterable
from types import FunctionType

from modegan.surgery.reading.source import walk
from modegan.surgery.reading.values import Known, Value


class Variables:
    def __init__(self, function: FunctionType) -> None:
        self.function, self.code = function, function.__code__
        self.held: dict[str, Value] = {}

    def bind(self, name: str, value: Value, node: ast.AST) -> None:
        # A nested function or another scope can read such a variable at any time.
        if name and (name not in self.code.co_varnames or name in self.code.co_cellvars):
            value.goes_into(node)
            value = Value()
        self.held[name] = value

    def load(self, name: str) -> Value:
        value = self.held.get(name) or self._outer(name)
        value.read()
        return value

    def mention(self, nodes: Iterable[ast.AST]) -> None:
        """Counts a use of every variable that the code names."""
        for node in nodes:
            for inner in ast.walk(node):
                if isinstance(inner, ast.Name):
                    self.load(inner.id).goes_into(node)

    def jump(self) -> None:
        """At a break or a continue, any tensor may be read from wherever that leads."""
        for name in self.held:
            self.load(name).users.append("is kept across a jump")

    def merge(self, paths: list[dict[str, Value]], why: str) -> None:
        """Goes on from a place where several paths meet."""
        self.held = {}
        for name in {name for held in paths for name in held}:
            options = [held.get(name) for held in paths]
            values = [option for option in options if option]
            same = len(set(options)) == 1
            self.held[name] = values[0] if same else Value(bases=values, merged_by=why)

    def _outer(self, name: str) -> Value:
        function, code = self.function, self.code
        if name in code.co_varnames or name in code.co_cellvars:
            return Value()
        try:
            if name in code.co_freevars and function.__closure__:
                return Known(function.__closure__[code.co_freevars.index(name)].cell_contents, name)
            return Known(function.__globals__[name], name)
        except (KeyError, ValueError):
            return Value()


def stored_in(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that the code may bind or delete."""
    names = set()
    for node in walk(nodes):
        declared = getattr(node, "asname", None) or getattr(node, "name", None)
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            names.update(node.names)
        elif isinstance(declared, str):  # By import, def, class, except or match.
            names.add(declared)
    return names
