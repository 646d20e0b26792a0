"""Steps through one call of a method, as an interpreter would, and adds what it finds to a flow.

Syntax that has no case here is `opaque`: it uses every tensor that it names.
"""

import ast
import inspect
from collections.abc import Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING

import torch
from torch import nn

from modegan.surgery import operations
from modegan.surgery.modules import runs_as
from modegan.surgery.operations import UNKNOWN
from modegan.surgery.reading.references import child_at
from modegan.surgery.reading.settings import combined, equals, is_literal, testable, unchanged
from modegan.surgery.reading.source import Source, walk
from modegan.surgery.reading.values import Call, Known, Step, Value
from modegan.surgery.reading.variables import Variables, stored_in

if TYPE_CHECKING:
    from modegan.surgery.reading.flow import Flow

_CASTS = ("to", "contiguous", "float", "half", "bfloat16", "double", "type")
_VIEWS = {"data", "detach", "view", "view_as", "reshape", "flatten", "unflatten", "squeeze"}
_VIEWS |= {"unsqueeze", "permute", "transpose", "T", "mT", "narrow", "select", "chunk", "split"}
_FRESH_FUNCTIONS = (torch.conv2d, torch.conv_transpose2d, torch.nn.functional.linear)
_BINDERS = (ast.NamedExpr, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_JUMPS = (ast.Break, ast.Continue, ast.Return, ast.Raise)


class Frame:
    def __init__(self, flow: "Flow", owner: nn.Module, source: Source, assume: bool) -> None:
        self.flow, self.owner, self.source, self.assume = flow, owner, source, assume
        self.variables = Variables(source)
        self.returns: list[Value] = []
        # Calls can only be taken out of the flow's own method, and only if each makes one step.
        self.can_drop = owner is flow.owner

    def run(self, argument: Value) -> Value:
        node, function, code = self.source.node, self.source.function, self.variables.code
        suspends = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
        if suspends or {"locals", "vars", "eval", "exec"}.intersection(code.co_names):
            argument.goes_into(node)
            return self.flow.anything()
        this, *others = self.source.parameters
        self.variables.held[this] = Known(self.owner, this)
        defaults = reversed(function.__defaults__ or ())
        for name, default in zip(reversed(others[1:]), defaults, strict=False):
            if self.assume and is_literal(default):
                self.variables.held[name] = Known(default, name)
        if others:
            self.variables.bind(others[0], argument, node)
        if self.block(node.body) and len(self.returns) == 1:
            return _tensor(self.returns[0])
        for returned in self.returns:
            returned.users.append("is returned on some branch")
        return Value()

    # Statements. The first three return whether every path through them leaves the method.

    def block(self, statements: list[ast.stmt]) -> bool:
        for index, statement in enumerate(statements):
            if self.statement(statement):
                if self.assume:
                    self.flow.dead.update(walk(statements[index + 1 :]))
                return True
        return False

    def statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Return(value=value):
                self.returns.append(self.evaluate(value) if value else Value())
            case ast.If():
                return self.branch(node.test, node.body, node.orelse)
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                self.variables.bind(name, self.evaluate(value), node)
            case ast.Assign(value=value) | ast.AugAssign(value=value):
                self.evaluate(value).goes_into(node)
                self.opaque(node.targets if isinstance(node, ast.Assign) else [node.target])
            case ast.Expr(value=value):
                self.evaluate(value)
            case ast.Assert(test=test, msg=message):
                self.evaluate(test).goes_into(test)
                self.variables.mention([message] if message else [])
            case ast.For() | ast.While():
                self.loop(node)
            case ast.With(items=items, body=body):
                self.opaque(items)
                self.repeat(node, body)  # A context may swallow an error and so leave early.
            case ast.Break() | ast.Continue():
                self.variables.jump()
            case ast.Pass():
                pass
            case _:
                self.opaque([node])
        return isinstance(node, (ast.Return, ast.Raise))

    def branch(self, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt]) -> bool:
        condition = self.evaluate(test)
        if self.assume and (known := testable(condition)):
            self.flow.guards.append(f"{'' if known.value else 'not '}({known.text})")
            self.flow.dead.update(walk(orelse if known.value else body))
            return self.block(body if known.value else orelse)
        condition.goes_into(test)
        before, paths = self.variables.held, []
        for side in (body, orelse):
            self.variables.held = dict(before)
            if not self.block(side):
                paths.append(self.variables.held)
        self.variables.merge(paths, f"depends on a branch on `{ast.unparse(test)}`")
        return not paths

    def loop(self, node: ast.For | ast.While) -> None:
        if isinstance(node, ast.While):
            self.repeat(node, [ast.Assert(node.test), *node.body])
        elif not self.unroll(node, items := self.evaluate(node.iter)):
            items.goes_into(node.iter)
            self.repeat(node, node.body)
        if node.orelse:
            self.opaque(node.orelse)

    def unroll(self, node: ast.For, items: Value) -> bool:
        """Reads a plain loop over layers once for each of them. Returns whether it is one."""
        layers = items.value if isinstance(items, Known) else None
        if not (
            isinstance(layers, nn.Module)
            and (runs_as(layers, nn.Sequential) or runs_as(layers, nn.ModuleList))
            and isinstance(node.target, ast.Name)
            and not any(isinstance(inner, _JUMPS) for inner in ast.walk(node))
        ):
            return False
        before, self.assume, self.can_drop = (self.assume, self.can_drop), False, False
        for name, layer in layers._modules.items():
            self.variables.bind(node.target.id, Known(layer, None, slot=(layers, name)), node)
            self.block(node.body)
        self.assume, self.can_drop = before
        return True

    def repeat(self, node: ast.stmt, body: list[ast.stmt]) -> None:
        """Reads statements that may run in part, or any number of times."""
        variables = self.variables
        why = f"crosses the edge of `{ast.unparse(node).splitlines()[0]}`"
        entering = {
            name: Value(bases=[variables.held.get(name, Value())], merged_by=why)
            for name in stored_in([node])
        }
        variables.held.update(entering)
        before = dict(variables.held)
        self.flow.anything()
        self.block(body)
        self.flow.anything()
        for name, value in entering.items():
            if value.was_read and not isinstance(node, ast.With):
                variables.load(name).users.append(why)  # The next run reads what this one leaves.
        variables.merge([before, variables.held], why)

    def opaque(self, nodes: Sequence[ast.AST]) -> Value:
        """Allows for anything that the code can do to the variables that it names."""
        self.variables.mention(nodes)
        for node in walk(nodes):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                target = node
                while isinstance(target, (ast.Subscript, ast.Attribute, ast.Call)):
                    target = target.func if isinstance(target, ast.Call) else target.value
                if isinstance(target, ast.Name):
                    self.flow.write(self.variables.load(target.id))
            elif isinstance(node, ast.Return):
                self.returns += [Value(), Value()]  # With two, neither is taken for the result.
            elif isinstance(node, (ast.Break, ast.Continue)):
                self.variables.jump()
        self.variables.held.update({name: Value() for name in stored_in(nodes)})
        return self.flow.anything()

    # Expressions.

    def evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value=value):
                return Known(value, ast.unparse(node), constant=True)
            case ast.Name(id=name):
                return self.variables.load(name)
            case ast.Attribute(value=base, attr=name):
                return self.attribute(self.evaluate(base), name, node)
            case ast.Call():
                return self.call(node)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                # The same as a branch that assigns a variable which no program can name.
                result_of = partial(ast.Assign, [ast.Name("", ast.Store())])
                self.branch(test, [result_of(body)], [result_of(orelse)])
                result = self.variables.load("")
                del self.variables.held[""]
                return result
            case ast.Subscript(value=base, slice=index):
                container = self.evaluate(base)
                if isinstance(container, Known) and (child := child_at(container.value, index)):
                    text = container.text and f"{container.text}[{ast.unparse(index)}]"
                    return Known(child[1], text, slot=(container.value, child[0]))
                container.goes_into(node)
                self.evaluate(index).goes_into(node)
                return Value(bases=[container])
        if isinstance(node, _BINDERS):
            return self.opaque([node])
        parts = [self.evaluate(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
        for part in parts:
            part.goes_into(node)
        return combined(node, parts) or Value(fresh=isinstance(node, ast.BinOp))

    def attribute(self, base: Value, name: str, node: ast.expr) -> Value:
        if not isinstance(base, Known):
            if name not in ("dtype", "device"):  # Upsampling changes neither.
                base.goes_into(node)
            return Value(bases=[base] if name in _VIEWS else [])
        holder, text = base.value, base.text and f"{base.text}.{name}"
        if isinstance(holder, nn.Module) and name in holder._modules:
            return Known(holder._modules[name], text, slot=(holder, name))
        varies = name == "training" or (self.owner, name) in self.flow.uses.assigned
        if varies and not isinstance(holder, ModuleType):  # In the ordinary course of training.
            return Value()
        if name in getattr(holder, "__dict__", {}):
            return Known(vars(holder)[name], text)
        value = inspect.getattr_static(holder, name, UNKNOWN)
        return Known(value, text) if is_literal(value) else Value()

    def call(self, node: ast.Call) -> Value:
        receiver, name = None, ""  # The tensor whose method is called, and the called attribute.
        if isinstance(node.func, ast.Attribute):
            base, name = self.evaluate(node.func.value), node.func.attr
            receiver = None if isinstance(base, Known) else base
            callee = Value() if receiver and name in _CASTS else self.attribute(base, name, node)
        else:
            callee = self.evaluate(node.func)
        keywords = [keyword.arg for keyword in node.keywords]
        arguments = [self.evaluate(n) for n in (*node.args, *(k.value for k in node.keywords))]
        unpacks = None in keywords or any(isinstance(n, ast.Starred) for n in node.args)
        plain = node.args and not unpacks
        if plain and isinstance(callee, Known) and (output := self.step(node, callee, arguments)):
            return output

        for argument in arguments:
            argument.goes_into(node)
        if receiver and name in _CASTS:
            receiver.cast = True  # Casts commute with nearest upsampling, so follow through them.
            return receiver
        callee.goes_into(node)
        self.flow.effects = True
        function = callee.value if isinstance(callee, Known) else None
        code = function.__code__ if isinstance(function, FunctionType) else None
        given = [*keywords, *(code.co_varnames[: len(node.args)] if code else ())]
        if name.endswith("_") or "inplace" in given:
            for target in [receiver] if receiver else arguments[:1]:
                self.flow.write(target)
        # A function that is given no tensor, such as a version check, writes to none.
        if not (code and all(map(testable, arguments))):
            self.flow.clock += 1
        fresh = any(function is other for other in _FRESH_FUNCTIONS)
        return Value(fresh=fresh, bases=[callee] if name in _VIEWS else [])

    def step(self, node: ast.Call, callee: Known, arguments: list[Value]) -> Value | None:
        """Follows the call of a layer, or of a function in `operations`. None for any other."""
        x, options = _tensor(arguments[0]), arguments[1:]
        call = Call(self.owner, node, callee.slot)
        if callee.slot and isinstance(callee.value, nn.Module) and not options:
            guards = unchanged(callee.value, callee.text) if self.can_drop else None
            return self.flow.call(callee.value, call, x, guards)
        settings = [testable(option) for option in options]
        values = [k.value if k and is_literal(k.value) else UNKNOWN for k in settings]
        count = len(node.args) - 1
        named = {str(k.arg): value for k, value in zip(node.keywords, values[count:], strict=True)}
        if (operation := operations.of_call(callee.value, values[:count], named)) is None:
            return None
        for option in options:
            option.goes_into(node)
        guards = [equals(k.text, k.value) for k in settings if k and not k.constant]
        if callee.text and callee.text.startswith(f"{self.source.parameters[0]}."):
            guards.append(equals(f"{callee.text}.__name__", callee.value.__name__))
        step = Step(x, operation, None, call, guards if self.can_drop else None, self.flow.clock)
        if step.in_place:
            self.flow.write(x)
        return self.flow.add(step)


def _tensor(value: Value) -> Value:
    """A `Known` must not leave its frame, outside which its text means something else."""
    return Value() if isinstance(value, Known) else value
