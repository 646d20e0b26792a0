"""Finds the modules that each expression of one method may stand for, on any path.

The order of statements plays no part: a variable stands for all that is ever assigned to it.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatch
from inspect import getattr_static, isfunction
from typing import TYPE_CHECKING

from torch import nn

from modegan.surgery.modules import child_named
from modegan.surgery.reading.source import Source, names_in, unwrapped, walk

if TYPE_CHECKING:
    from modegan.surgery.reading.uses import Uses

References = set[tuple[nn.Module, int]]  # A module, inside that many Python collections.

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# How many collections each of these puts around the members of its argument.
_WRAPPERS = dict.fromkeys(("list", "tuple", "reversed", "iter", "children", "values"), 1)
_WRAPPERS |= dict.fromkeys(("zip", "enumerate", "named_children", "items"), 2)
_DESCENDANTS = {"get_submodule": 0, "modules": 1, "named_modules": 2}
WALKS = {*_DESCENDANTS, "_modules", "children", "named_children", "getattr"}
_ONLY_LOOK = ("isinstance", "hasattr", "len", "type", "id", "print", "super")
RETURN_SELF = {"to", "cpu", "cuda", "type", "float", "double", "half", "bfloat16"}
RETURN_SELF |= {"train", "eval", "apply", "requires_grad_"}
_UNCHANGED = ("weight", "bias", "in_channels", "out_channels", "kernel_size", "groups", "training")


class Reader:
    """Tells `uses` where a method of `owner` calls a module, or loses sight of one."""

    def __init__(self, uses: "Uses", owner: nn.Module, source: Source, in_forward: bool) -> None:
        self.uses, self.owner, self.source, self.in_forward = uses, owner, source, in_forward
        # A walk over all modules, apart from forward, is upkeep: initialising, moving, saving.
        self.upkeep = not in_forward and not WALKS.isdisjoint(names_in(source.function))
        self.names: defaultdict[str, References] = defaultdict(set)
        self.names[source.parameters[0]] = {(owner, 0)}
        inner = walk(source.node.body)
        self.functions = {node.name: node for node in inner if isinstance(node, ast.FunctionDef)}

    def read(self) -> None:
        known = None  # In a loop, a name can be read above the line that binds it.
        while known != (known := sum(map(len, self.names.values()))):
            self.union(self.source.node.body)

    def visit(self, node: ast.AST) -> References:
        match node:
            case ast.Name(id=name):
                return set(self.names[name])
            case ast.Attribute(value=value, attr=name):
                return self.attribute(self.visit(value), name, node)
            case ast.Subscript(value=value, slice=index):
                self.visit(index)
                return self.item(self.visit(value), index)
            case ast.Expr(value=ast.Call(func=function) as call) if "init" in ast.unparse(function):
                self.call(call, harmless=not self.in_forward)  # Initialisers call no layer.
            case ast.Call():
                return self.call(node)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return _wrapped(self.union(items), 1)
            case ast.Starred(value=value):
                return _members(self.visit(value))
            case ast.BoolOp(values=values):
                return self.union(values)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                self.visit(test)
                return self.union([body, orelse])
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self.bind(target, self.visit(value))
            case ast.ListComp(elt=item, generators=loops) | ast.GeneratorExp(item, loops):
                self.union(loops)
                return _wrapped(self.visit(item), 1)
            case ast.For(target=target, iter=value):
                self.bind(target, _members(self.visit(value)))
                self.union([*node.body, *node.orelse])
            case ast.comprehension(target=target, iter=value, ifs=tests):
                self.bind(target, _members(self.visit(value)))
                self.union(tests)
            case ast.If() | ast.While() | ast.Assert() | ast.Compare() | ast.UnaryOp() | ast.Expr():
                self.union(ast.iter_child_nodes(node))
            case _:
                self.lose(self.union(ast.iter_child_nodes(node)), node)
        return set()

    def union(self, nodes: Iterable[ast.AST]) -> References:
        return {reference for node in nodes for reference in self.visit(node)}

    def lose(self, references: References, site: ast.AST) -> None:
        """Apart from forward, a module hands itself out to be saved, logged or initialised."""
        for module, _ in () if self.upkeep else references:
            if self.in_forward or module is not self.owner or isinstance(module, CONTAINERS):
                self.uses.lose(module, site)

    def bind(self, target: ast.expr, references: References) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] |= references
        elif isinstance(target, (ast.Tuple, ast.List)):
            for item in target.elts:
                self.bind(item, _members(references))
        elif isinstance(target, ast.Starred):
            self.bind(target.value, _wrapped(references, 1))
        else:
            self.lose(references, target)
            # A layer that a method replaces cannot be relied on, unless that is how it was made.
            constructors = unwrapped(type(self.owner).__init__)
            builds = any(self.source.node.name in names_in(each) for each in constructors)
            for module, _ in self.visit(target):
                if self.in_forward or not (builds and isinstance(module, nn.Conv2d)):
                    self.uses.call(module, target)
                if self.in_forward:
                    self.uses.replaced.add(module)

    def attribute(self, references: References, name: str, node: ast.AST) -> References:
        found: References = set()
        for module, depth in references:
            calls = name in ("forward", "__call__") or fnmatch(name, "register_*hook")
            calls |= self.in_forward and name == "__class__" and module is not self.owner
            opens = self.in_forward and name in ("__dict__", "__getattr__", "apply")
            if opens or depth:  # A collection has only methods, such as pop.
                self.lose({(module, depth)}, node)
            elif (child := child_named(module, name)) is not None:
                found.add((child, 0))
            elif name == "_modules":
                found |= {(child, 1) for child in module.children()}
            elif calls or (module is not self.owner and _may_change(module, name)):
                self.uses.call(module, node)
        return found

    def item(self, references: References, index: ast.expr) -> References:
        if isinstance(index, ast.Slice):
            return _wrapped(_members(references), 1)
        found: References = set()
        for module, depth in references:
            child = None if depth else child_at(module, index)
            found |= _members({(module, depth)}) if child is None else {(child[1], 0)}
        return found

    def call(self, node: ast.Call, harmless: bool = False) -> References:
        function, name = node.func, ast.unparse(node.func).rpartition(".")[2]
        arguments = self.union([*node.args, *(keyword.value for keyword in node.keywords)])
        if (result := self.known_call(node, name, arguments)) is not None:
            return result
        if self.follows_owner(node, name) and not isinstance(self.owner, CONTAINERS):
            arguments = self.union([*node.args[1:], *(keyword.value for keyword in node.keywords)])
        for module, _ in self.visit(function):
            self.uses.call(module, node)
        # These depend on a module as a whole, and leave its inside to it.
        whole = name == "data_parallel" or ("checkpoint" in name and "sequential" not in name)
        if whole:
            self.lose(arguments & {(self.owner, 0)}, function)  # It goes on to a function.
        if whole or (self.in_forward and name in ("isinstance", "type")):
            for module, _ in arguments:
                if not (name == "isinstance" and isinstance(module, nn.Conv2d)):  # It stays one.
                    self.uses.call(module, function)
        elif not (harmless or name in _ONLY_LOOK):
            self.lose(arguments, function)
        if isinstance(function, ast.Attribute) and name in RETURN_SELF:
            return self.visit(function.value)
        return set()

    def follows_owner(self, node: ast.Call, name: str) -> bool:
        """Whether the owner is the first argument, of a function that gets read as its method."""
        first = (self.owner, 0) in self.union(node.args[:1])
        if isinstance(node.func, ast.Attribute):
            holder = ast.unparse(node.func.value)
            given = (self.owner, 0) in self.union([*node.args, *(k.value for k in node.keywords)])
            if (given or holder.startswith("super(")) and name != self.source.node.name:
                self.uses.bypassed.add((self.owner, name))
            bases = (c for c in type(self.owner).__mro__ if c.__name__ == holder.split(".")[-1])
            return first and any(isfunction(getattr_static(c, name, None)) for c in bases)
        helpers = list(unwrapped(self.source.outer(name))) if first else []
        for helper in helpers:
            self.uses.method(self.owner, helper, self.in_forward)
        return bool(helpers)

    def known_call(self, node: ast.Call, name: str, arguments: References) -> References | None:
        """The result of a call that only passes modules on. None for any other call."""
        match node.func, node.args:
            case ast.Attribute(value=receiver), _ if name in _WRAPPERS and not arguments:
                return _wrapped(_members(self.visit(receiver)), _WRAPPERS[name])
            case ast.Attribute(value=receiver), _ if name in _DESCENDANTS:
                roots = self.visit(receiver)
                return {(m, _DESCENDANTS[name]) for root, _ in roots for m in root.modules()}
            case ast.Name(id="setattr"), [holder, _, value]:
                for module, _ in self.visit(holder) - {(self.owner, 0)}:
                    self.uses.call(module, node)
                self.lose(arguments if self.in_forward else self.visit(value), node)
                return set()
            case ast.Name(), args if name in self.functions:  # Its body is read with the method's.
                signature = self.functions[name].args
                parameters = [p.arg for p in ast.walk(signature) if isinstance(p, ast.arg)]
                in_order = len(args) == len(parameters) == len(signature.args)
                for index, parameter in enumerate(parameters):
                    self.names[parameter] |= self.visit(args[index]) if in_order else arguments
                return set()
            case ast.Name(), _ if name in _WRAPPERS:
                return _wrapped(_members(arguments), _WRAPPERS[name])
            case ast.Name(id="getattr"), [holder, ast.Constant(value=key), *default]:
                return self.attribute(self.visit(holder), str(key), node) | self.union(default)
            case ast.Name(id="getattr"), [holder, _, *default]:
                return _members(self.visit(holder)) | self.union(default)
        return None


def child_at(container: nn.Module, index: ast.expr) -> tuple[str, nn.Module] | None:
    """The name and the module that a constant index picks out."""
    if type(container) not in CONTAINERS:
        return None
    try:
        key = ast.literal_eval(index)
        name = key if isinstance(key, str) else list(container._modules)[key]
    except (ValueError, TypeError, IndexError):
        return None
    child = child_named(container, name)
    return None if child is None else (name, child)


def _may_change(module: nn.Module, name: str) -> bool:
    """Whether the attribute may differ on the module that takes this one's place."""
    present = name in vars(module) or hasattr(type(module), name)
    return present and not (name in _UNCHANGED or hasattr(nn.Module, name))


def _members(references: References) -> References:
    return {
        (member, max(depth - 1, 0))
        for module, depth in references
        for member in ([module] if depth else module.children())
    }


def _wrapped(references: References, levels: int) -> References:
    # The bound ends the search in code such as `layers = [layers]`.
    return {(module, min(depth + levels, 8)) for module, depth in references}
