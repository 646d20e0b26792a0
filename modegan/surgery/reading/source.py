"""The methods of a model's classes, and their syntax trees."""

import ast
import dis
import linecache
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType

from modegan.surgery.operations import UNKNOWN

PLANS = "_modegan_plans"  # The attribute that marks a class made by `rewrite`.


@dataclass(frozen=True)
class Source:
    """A function, its definition, and the text of the file that it is in."""

    function: FunctionType
    node: ast.FunctionDef
    text: str

    @property
    def parameters(self) -> list[str]:
        return [arg.arg for arg in (*self.node.args.posonlyargs, *self.node.args.args)]

    def outer(self, name: str) -> object:
        """What a name stands for in the function's closure or module. UNKNOWN if it is local."""
        function, code = self.function, self.function.__code__
        if name in code.co_varnames or name in code.co_cellvars:
            return UNKNOWN
        if name in code.co_freevars and function.__closure__:
            with suppress(ValueError):  # An empty cell.
                return function.__closure__[code.co_freevars.index(name)].cell_contents
            return UNKNOWN
        return function.__globals__.get(name, UNKNOWN)


def is_library(function: FunctionType) -> bool:
    """PyTorch's modules and ours call their children whole, so their code need not be read."""
    return function.__globals__.get("__name__", "").partition(".")[0] in ("torch", "modegan")


def unwrapped(member: object, seen: tuple[object, ...] = ()) -> Iterator[FunctionType]:
    """Yields the user's functions behind a class's attribute, through any decorators."""
    member = member.fget if isinstance(member, property) else member
    if not isinstance(member, FunctionType) or member in seen:
        return
    if not is_library(member):
        yield member
    inner = [getattr(member, "__wrapped__", None)]
    for cell in member.__closure__ or ():
        with suppress(ValueError):  # An empty cell.
            inner.append(cell.cell_contents)
    for function in {id(f): f for f in inner}.values():
        yield from unwrapped(function, (*seen, member))


def methods(cls: type) -> list[tuple[str, FunctionType]]:
    """The user's functions in a class and its bases, constructors left out."""
    return [
        (name, function)
        for base in cls.__mro__
        if not (base.__module__.startswith("torch.nn.") or PLANS in vars(base))
        for name, member in vars(base).items()
        if name != "__init__"
        for function in unwrapped(member)
    ]


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names_in(function: FunctionType) -> set[str]:
    return {name for code in nested(function.__code__) for name in code.co_names}


def definition(tree: ast.Module, code: CodeType) -> ast.FunctionDef | None:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                return node
    return None


def counterpart(file: CodeType, code: CodeType) -> CodeType:
    """Picks `code` out of a new compilation of its file, which is never run."""
    key = code.co_name, code.co_firstlineno
    return next(c for c in nested(file) if (c.co_name, c.co_firstlineno) == key)


@lru_cache(maxsize=16)
def _parse(text: str, filename: str) -> tuple[ast.Module, CodeType]:
    tree = ast.parse(text)
    return tree, compile(tree, filename, "exec", dont_inherit=True)


def source_of(function: FunctionType) -> Source | None:
    """None if there is no file, or if it has been edited and no longer says what runs."""
    return _source_of(function, function.__code__)  # Reloaders swap a function's code.


@lru_cache(maxsize=4096)
def _source_of(function: FunctionType, code: CodeType) -> Source | None:
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        tree, file = _parse(text, code.co_filename)
        node, again = definition(tree, code), counterpart(file, code)
    except (SyntaxError, ValueError, StopIteration):
        return None
    if node is None:
        return None
    asserts = {  # pytest compiles these in its own way.
        line
        for statement in ast.walk(node)
        if isinstance(statement, ast.Assert)
        for line in range(statement.lineno, (statement.end_lineno or 0) + 1)
    }
    same = _meaning(code, asserts) == _meaning(again, asserts)
    return Source(function, node, text) if same else None


def _meaning(code: CodeType, ignored: set[int]) -> list[object]:
    """The instructions, less what varies with the rest of the file or notebook cell."""
    lines = {i: line for start, end, line in code.co_lines() for i in range(start, end)}
    meaning: list[object] = [code.co_varnames[: code.co_argcount], code.co_freevars]
    for op in dis.get_instructions(code):
        if op.opname in ("PUSH_NULL", "EXTENDED_ARG", "NOP") or lines.get(op.offset) in ignored:
            continue
        argument = op.argval
        if op.opcode in dis.hasjrel or op.opcode in dis.hasjabs:
            argument = lines.get(argument)
        elif isinstance(argument, CodeType):
            argument = _meaning(argument, ignored)
        elif op.opname == "KW_NAMES" and op.arg is not None:
            argument = code.co_consts[op.arg]
        meaning.append((op.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
    return meaning


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def quote(node: ast.AST) -> str:
    text = ast.unparse(node).splitlines()[0]
    return text if len(text) <= 60 else f"{text[:57]}..."
