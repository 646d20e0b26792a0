"""What each variable of a method holds, at the statement that is being read."""

import ast
from collections.abc import Iterable

from modegan.surgery.operations import UNKNOWN
from modegan.surgery.reading.source import Source, walk
from modegan.surgery.reading.values import Known, Value


class Variables:
    def __init__(self, source: Source) -> None:
        self.source, self.code = source, source.function.__code__
        self.held: dict[str, Value] = {}

    def bind(self, name: str, value: Value, node: ast.AST) -> None:
        # A nested function or another scope can read such a variable at any time.
        if name and (name not in self.code.co_varnames or name in self.code.co_cellvars):
            value.goes_into(node)
            value = Value()
        self.held[name] = value

    def load(self, name: str) -> Value:
        if name not in self.held:
            outer = self.source.outer(name)
            return Value() if outer is UNKNOWN else Known(outer, name)
        self.held[name].read()
        return self.held[name]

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
