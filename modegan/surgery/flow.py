"""Follows tensors through a method by reading it, without running any of it.

Whatever is not understood counts as a use of every tensor that it names.
"""

import ast
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import NamedTuple

import torch
from torch import nn

from modegan.layers.normalization import PixelNorm
from modegan.surgery import operations
from modegan.surgery.modules import intercepted, runs_as
from modegan.surgery.operations import UNKNOWN, Leaky, Resize
from modegan.surgery.settings import Known, Slot, combined, equals, is_literal, testable, unchanged
from modegan.surgery.source import Source, is_library, quote, source_of
from modegan.surgery.uses import Uses, child_at

RETURNED = "is returned"
_CASTS = ("to", "contiguous", "float", "half", "bfloat16", "double", "type")
# These return new memory, which nothing else can see yet.
_FRESH_LAYERS = (nn.modules.conv._ConvNd, nn.Linear, nn.modules.batchnorm._NormBase, nn.GroupNorm)
_FRESH_FUNCTIONS = (torch.conv2d, torch.conv_transpose2d, torch.nn.functional.linear)


@dataclass(eq=False)
class Value:
    """Something that only exists at run time. `users` holds steps, and words for other uses."""

    users: list["Step | str"] = field(default_factory=list)
    fresh: bool = False
    cast: bool = False
    changed_at: int = -1  # The clock at the last write in place.
    # After a branch or a loop: the values that this may be, and the words for that.
    merged: list["Value"] = field(default_factory=list)
    why: str = ""
    read: bool = False


class Call(NamedTuple):
    """Which module makes a call, at which of `Uses.sites`, and of the layer in which slot."""

    caller: nn.Module
    site: object
    slot: Slot | None


@dataclass(eq=False)
class Step:
    """A call of one layer, or of a function in `operations`, on one tensor."""

    input: Value
    operation: Resize | Leaky | None
    layer: nn.Module | None
    call: Call
    guards: list[str] | None  # If the method itself can drop the call: what must hold for that.
    clock: int
    output: Value = field(default_factory=Value)


def readable_forward(module: nn.Module) -> Source | None:
    """The source of a forward that can be called on one tensor, and is not behind a decorator."""
    forward = inspect.getattr_static(module, "forward")
    if not isinstance(forward, FunctionType) or is_library(forward):
        return None
    source = source_of(forward)
    return source if source and len(source.parameters) > 1 else None


class Flow:
    """The steps of one method of `owner`, or of a Sequential, and of the blocks that it calls.

    With `assume`, branches on the owner's settings are taken as they are set now. `guards` then
    lists what was assumed, and `dead` the code that was passed over.
    """

    def __init__(self, uses: Uses, owner: nn.Module, source: Source | None, assume: bool) -> None:
        self.uses, self.owner, self.source = uses, owner, source
        self.steps: list[Step] = []
        self.guards: list[str] = []
        self.dead: set[ast.AST] = set()
        self.clock = 0  # Advances whenever a tensor might be written to.
        self.effects = False  # Whether anything runs but steps.
        self.input = Value()
        if source is None:
            self.output = self.chain(owner, self.input)
        else:
            self.output = _Frame(self, owner, source, assume).run(self.input)
        self.output.users.append(RETURNED)

    def others(self, module: nn.Module, site: object) -> set[object]:
        """The places besides `site` that can reach the module."""
        return self.uses.sites[module] - self.dead - {site}

    def chain(self, sequential: nn.Module, value: Value) -> Value:
        for name, layer in sequential._modules.items():
            if layer is not None:
                value = self.call(layer, Call(sequential, sequential, (sequential, name)), value)
        return value

    def call(
        self, layer: nn.Module, call: Call, value: Value, guards: list[str] | None = None
    ) -> Value:
        plain = not intercepted(layer)
        operation = operations.of_module(layer) or as_resize(self.uses, layer)
        if plain and runs_as(layer, nn.Identity):
            return value
        private = self.uses.slots[layer] == 1 and not self.others(layer, call.site)
        if plain and private and not (operation or isinstance(layer, (nn.Conv2d, PixelNorm))):
            if runs_as(layer, nn.Sequential):
                return self.chain(layer, value)
            if source := readable_forward(layer):
                return _Frame(self, layer, source, assume=False).run(value)
        output = self.step(Step(value, operation, layer, call, guards, self.clock))
        stock = plain and type(layer).forward.__module__.startswith(("torch.", "modegan."))
        output.fresh = stock and isinstance(layer, _FRESH_LAYERS)
        if stock and isinstance(layer, (nn.Flatten, nn.Unflatten)):
            output.merged, output.fresh = [value], value.fresh
        elif getattr(layer, "inplace", False) is True:
            self.write(value)
        elif not (output.fresh or (plain and (operation or operations.padding_mode(layer)))):
            self.clock += 1
        return output

    def step(self, step: Step) -> Value:
        self.steps.append(step)
        step.input.users.append(step)
        return step.output

    def write(self, value: Value) -> None:
        self.clock += 1
        for alias in aliases(value):
            alias.changed_at = self.clock


def as_resize(uses: Uses, layer: nn.Module) -> Resize | None:
    """Recognises a module of the user's that does nothing but call `F.interpolate`."""
    source = readable_forward(layer)
    if source is None or layer._modules or layer._parameters or layer._buffers:
        return None
    flow = Flow(uses, layer, source, assume=True)
    match flow.steps:
        case [Step(operation=Resize() as resize, guards=list(guards)) as step] if (
            flow.input.users == [step]
            and step.output.users == [RETURNED]
            and not (flow.effects or flow.clock or flow.input.cast or step.output.cast)
        ):
            # The module is about to go, and its own settings with it. Globals would stay.
            conditions = ast.parse(f"[{', '.join(guards + flow.guards)}]")
            names = {n.id for n in ast.walk(conditions) if isinstance(n, ast.Name)}
            return resize if names <= set(source.parameters) else None
    return None


def aliases(value: Value) -> list[Value]:
    found = [value]
    for known in found:
        found += [other for other in known.merged if other not in found]
    return found


class _Frame:
    """Steps through the statements of one call."""

    def __init__(self, flow: Flow, owner: nn.Module, source: Source, assume: bool) -> None:
        self.flow, self.owner, self.source, self.assume = flow, owner, source, assume
        self.code = source.function.__code__
        self.names: dict[str, Value | Known] = {}
        self.returns: list[Value | Known] = []
        self.unrolling = 0

    def run(self, value: Value) -> Value:
        node, (this, *others) = self.source.node, self.source.parameters
        suspends = self.code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
        if suspends or {"locals", "vars", "eval", "exec"}.intersection(self.code.co_names):
            self.use(value, node)
            return self.unknown()
        self.names[this] = Known(self.owner, this)
        defaults = reversed(self.source.function.__defaults__ or ())
        for name, default in zip(reversed(others[1:]), defaults, strict=False):
            if self.assume and is_literal(default):
                self.names[name] = Known(default, name)
        if others:
            self.bind(others[0], value, node)
        if self.block(node.body) and len(self.returns) == 1:
            return self.tensor(self.returns[0])
        for returned in self.returns:
            if isinstance(returned, Value):
                returned.users.append("is returned on some branch")
        return Value()

    def block(self, statements: list[ast.stmt]) -> bool:
        """Returns whether every path through the statements leaves the method."""
        for index, statement in enumerate(statements):
            if self.statement(statement):
                self.pass_over(statements[index + 1 :])
                return True
        return False

    def pass_over(self, nodes: Iterable[ast.AST]) -> None:
        if self.assume:
            self.flow.dead.update(inner for node in nodes for inner in ast.walk(node))

    def statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Return(value=value):
                self.returns.append(self.evaluate(value) if value else Value())
                return True
            case ast.If():
                return self.branch(node.test, node.body, node.orelse)
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                self.bind(name, self.evaluate(value), node)
            case ast.Expr(value=value):
                self.evaluate(value)
            case ast.Assert(test=test) if not any(
                isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)
            ):
                self.use(self.evaluate(test), test)
                self.mention([node.msg] if node.msg else [])
            case ast.For() | ast.While():
                self.loop(node)
            case ast.With(items=items, body=body):
                self.opaque(items)
                self.loop_body(node, body)  # A context may swallow an error and so leave early.
            case ast.AugAssign(target=target, value=value):
                self.use(self.evaluate(value), node)
                self.opaque([target])
            case ast.Assign(targets=targets, value=value):
                self.use(self.evaluate(value), node)
                self.opaque(targets)
            case ast.Break() | ast.Continue():
                self.leave()
            case ast.Pass():
                pass
            case _:
                self.opaque([node])
        return isinstance(node, ast.Raise)

    def branch(self, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt]) -> bool:
        condition = self.evaluate(test)
        if self.assume and (known := testable(condition)):
            self.flow.guards.append(f"{'' if known.value else 'not '}({known.text})")
            self.pass_over(orelse if known.value else body)
            return self.block(body if known.value else orelse)
        self.use(condition, test)
        before, outcomes = self.names, []
        for side in (body, orelse):
            self.names = dict(before)
            if not self.block(side):
                outcomes.append(self.names)
        self.merge(outcomes, f"depends on a branch on `{ast.unparse(test)}`")
        return not outcomes

    def merge(self, outcomes: list[dict[str, Value | Known]], why: str) -> None:
        self.names = {}
        for name in {name for names in outcomes for name in names}:
            first, *rest = options = [names.get(name) for names in outcomes]
            if first is not None and all(other is first for other in rest):
                self.names[name] = first
            else:
                values = [option for option in options if isinstance(option, Value)]
                self.names[name] = Value(merged=values, why=why)

    def loop(self, node: ast.For | ast.While) -> None:
        if isinstance(node, ast.While):
            self.loop_body(node, [ast.Assert(node.test), *node.body])
        else:
            items = self.evaluate(node.iter)
            layers = items.value if isinstance(items, Known) else None
            jumps = ast.Break, ast.Continue, ast.Return, ast.Raise
            if (
                isinstance(layers, nn.Module)
                and (runs_as(layers, nn.Sequential) or runs_as(layers, nn.ModuleList))
                and isinstance(node.target, ast.Name)
                and not any(isinstance(inner, jumps) for inner in ast.walk(node))
            ):
                self.unrolling, assume, self.assume = self.unrolling + 1, self.assume, False
                for name, layer in layers._modules.items():
                    self.bind(node.target.id, Known(layer, None, slot=(layers, name)), node)
                    self.block(node.body)
                self.unrolling, self.assume = self.unrolling - 1, assume
            else:
                self.use(items, node.iter)
                self.loop_body(node, node.body)
        if node.orelse:
            self.opaque(node.orelse)

    def loop_body(self, node: ast.stmt, body: list[ast.stmt]) -> None:
        """Reads statements that may run in part, or any number of times."""
        why = f"crosses the edge of `{ast.unparse(node).splitlines()[0]}`"
        entering = {}
        for name in _stored([node]):
            before = self.names.get(name)
            entering[name] = Value(merged=[before] if isinstance(before, Value) else [], why=why)
        self.names.update(entering)
        before_body = dict(self.names)
        self.unknown()
        self.block(body)
        self.unknown()
        for name, value in entering.items():
            if value.read and not isinstance(node, ast.With):
                self.load(name, why)  # What the body leaves is read at the top of its next run.
        self.merge([before_body, self.names], why)

    def leave(self) -> None:
        """At a jump, any tensor may be read from wherever that leads."""
        for name in self.names:
            self.load(name, "is kept across a jump")

    def bind(self, name: str, value: Value | Known, node: ast.AST) -> None:
        # A nested function or another scope can read such a variable at any time.
        if name and (name not in self.code.co_varnames or name in self.code.co_cellvars):
            self.use(value, node)
            value = Value()
        self.names[name] = value

    def load(self, name: str, use: str | None = None) -> Value | Known:
        value = self.names.get(name)
        if value is None:
            return self.outer(name)
        if isinstance(value, Value):
            for alias in aliases(value) if value.why and not value.read else ():
                alias.read = True
                for option in alias.merged if alias.why else ():
                    option.users.append(alias.why)
            if use:
                value.users.append(use)
        return value

    def outer(self, name: str) -> Value | Known:
        function, code = self.source.function, self.code
        if name in code.co_varnames or name in code.co_cellvars:
            return Value()
        try:
            if name in code.co_freevars and function.__closure__:
                return Known(function.__closure__[code.co_freevars.index(name)].cell_contents, name)
            return Known(function.__globals__[name], name)
        except (KeyError, ValueError):
            return Value()

    def use(self, value: Value | Known, node: ast.AST) -> None:
        if isinstance(value, Value):
            value.users.append(f"goes into `{quote(node)}`")

    def tensor(self, value: Value | Known) -> Value:
        return value if isinstance(value, Value) else Value()

    def unknown(self) -> Value:
        self.flow.clock += 1
        self.flow.effects = True
        return Value()

    def mention(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            for inner in ast.walk(node):
                if isinstance(inner, ast.Name):
                    self.load(inner.id, f"goes into `{quote(node)}`")

    def opaque(self, nodes: Iterable[ast.AST]) -> Value:
        """Allows for anything that the code can do to the variables that it names."""
        nodes = list(nodes)
        inside = [inner for node in nodes for inner in ast.walk(node)]
        self.mention(nodes)
        for inner in inside:
            writes = isinstance(getattr(inner, "ctx", None), ast.Store)
            target = inner.value if isinstance(inner, ast.Subscript) else inner
            value = self.names.get(target.id) if isinstance(target, ast.Name) else None
            if writes and isinstance(value, Value):
                self.flow.write(value)
            if isinstance(inner, ast.Return):
                self.returns += [Value(), Value()]
            if isinstance(inner, (ast.Break, ast.Continue)):
                self.leave()
        self.names.update({name: Value() for name in _stored(nodes)})
        return self.unknown()

    def evaluate(self, node: ast.expr) -> Value | Known:
        match node:
            case ast.Constant(value=value):
                return Known(value, ast.unparse(node), constant=True)
            case ast.Name(id=name):
                return self.load(name)
            case ast.Attribute(value=base, attr=name):
                return self.attribute(self.evaluate(base), name, node)
            case ast.Call():
                return self.call(node)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                # The same as a branch that assigns a variable which no program can name.
                result_of = partial(ast.Assign, [ast.Name("", ast.Store())])
                self.branch(test, [result_of(body)], [result_of(orelse)])
                result = self.load("")
                del self.names[""]
                return result
            case ast.Subscript(value=base, slice=index):
                container = self.evaluate(base)
                if isinstance(container, Known) and (child := child_at(container.value, index)):
                    text = container.text and f"{container.text}[{ast.unparse(index)}]"
                    return Known(child[1], text, slot=(container.value, child[0]))
                self.use(container, node)
                self.use(self.evaluate(index), node)
                return Value()
            case ast.NamedExpr() | ast.Lambda() | ast.ListComp() | ast.SetComp():
                return self.opaque([node])
            case ast.DictComp() | ast.GeneratorExp():
                return self.opaque([node])
        parts = [self.evaluate(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
        for part in parts:
            self.use(part, node)
        known = [part for part in map(testable, parts) if part]
        setting = combined(node, known) if len(known) == len(parts) else None
        return setting or Value(fresh=isinstance(node, ast.BinOp))

    def attribute(self, base: Value | Known, name: str, node: ast.expr) -> Value | Known:
        if isinstance(base, Value):
            if name not in ("dtype", "device"):
                self.use(base, node)
            return Value()
        holder, text = base.value, base.text and f"{base.text}.{name}"
        if isinstance(holder, ModuleType):
            return Known(vars(holder)[name], text) if name in vars(holder) else Value()
        if isinstance(holder, nn.Module) and name in holder._modules:
            return Known(holder._modules[name], text, slot=(holder, name))
        # These change in the ordinary course of training.
        if name == "training" or (self.owner, name) in self.flow.uses.assigned:
            return Value()
        stored = getattr(holder, "__dict__", {})
        if name in stored:
            return Known(stored[name], text)
        value = inspect.getattr_static(holder, name, UNKNOWN)
        return Known(value, text) if is_literal(value) else Value()

    def call(self, node: ast.Call) -> Value | Known:
        receiver, name = None, ""
        if isinstance(node.func, ast.Attribute):
            receiver, name = self.evaluate(node.func.value), node.func.attr
            cast = isinstance(receiver, Value) and name in _CASTS
            callee = Value() if cast else self.attribute(receiver, name, node)
        else:
            cast, callee = False, self.evaluate(node.func)
        positional = [self.evaluate(argument) for argument in node.args]
        named = [(keyword.arg, self.evaluate(keyword.value)) for keyword in node.keywords]
        arguments = [*positional, *(value for _, value in named)]
        unpacks = any(isinstance(a, ast.Starred) for a in node.args) or None in dict(named)
        function = callee.value if isinstance(callee, Known) else None
        if isinstance(callee, Known) and positional and not unpacks:
            if callee.slot and isinstance(function, nn.Module) and len(arguments) == 1:
                guards = self.droppable(unchanged(function, callee.text))
                call = Call(self.owner, node, callee.slot)
                return self.flow.call(function, call, self.tensor(arguments[0]), guards)
            if operations.of_function(function) and (step := self.inline(node, callee, arguments)):
                output = self.flow.step(step)
                if isinstance(step.operation, Leaky) and step.operation.inplace:
                    self.flow.write(step.input)
                return output

        for argument in arguments:
            self.use(argument, node)
        if cast and isinstance(receiver, Value):
            receiver.cast = True  # Casts commute with nearest upsampling, so follow through them.
            return receiver
        self.use(callee, node)
        self.flow.effects = True
        target = receiver if isinstance(receiver, Value) else next(iter(arguments), None)
        if isinstance(target, Value) and (name.endswith("_") or "inplace" in dict(named)):
            self.flow.write(target)
        if not (isinstance(function, FunctionType) and all(map(testable, arguments))):
            self.flow.clock += 1
        return Value(fresh=any(function is fresh for fresh in _FRESH_FUNCTIONS))

    def inline(self, node: ast.Call, callee: Known, arguments: list[Value | Known]) -> Step | None:
        x, *options = arguments
        settings = [testable(option) for option in options]
        values = [
            known.value if known and is_literal(known.value) else UNKNOWN for known in settings
        ]
        count = len(node.args) - 1
        named = {str(k.arg): value for k, value in zip(node.keywords, values[count:], strict=True)}
        try:
            operation = operations.of_function(callee.value)(*values[:count], **named)  # type: ignore[misc]
        except TypeError:
            return None
        for option in options:
            self.use(option, node)
        guards = [equals(k.text, k.value) for k in settings if k and not k.constant]
        if callee.text and callee.text.startswith(f"{self.source.parameters[0]}."):
            guards.append(equals(f"{callee.text}.__name__", callee.value.__name__))
        call = Call(self.owner, node, None)
        return Step(self.tensor(x), operation, None, call, self.droppable(guards), self.flow.clock)

    def droppable(self, guards: list[str] | None) -> list[str] | None:
        return guards if self.owner is self.flow.owner and not self.unrolling else None


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that the code may bind or delete."""
    names = set()
    for inner in (inner for node in nodes for inner in ast.walk(node)):
        if isinstance(inner, ast.Name) and not isinstance(inner.ctx, ast.Load):
            names.add(inner.id)
        elif isinstance(inner, (ast.Global, ast.Nonlocal)):
            names.update(inner.names)
        elif isinstance(
            name := getattr(inner, "asname", None) or getattr(inner, "name", None), str
        ):
            names.add(name)
    return names
