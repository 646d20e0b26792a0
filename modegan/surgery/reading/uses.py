"""Every place in a model's own code that can reach each of its modules."""

import dis
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType

from torch import nn

from modegan.surgery.modules import child_named, runs_as
from modegan.surgery.reading.references import CONTAINERS, RETURN_SELF, WALKS, Reader
from modegan.surgery.reading.source import methods, names_in, nested, source_of, unwrapped

UNREADABLE = "code whose source is not available"
# A forward pass names these on tensors. On a module they only move it, or say where it is.
_UPKEEP = {*RETURN_SELF, "device", "dtype"}


class Uses:
    """`sites[module]` holds syntax nodes, Sequentials that run it, and descriptions.

    `slots[module]` counts the places in which it is a child.
    """

    def __init__(self, model: nn.Module) -> None:
        self.sites: defaultdict[nn.Module, set[object]] = defaultdict(set)
        self.slots = Counter(child for m in model.modules() for child in m._modules.values())
        self.assigned: set[tuple[nn.Module, str]] = set()  # Attributes that methods set.
        self.bypassed: set[tuple[nn.Module, str]] = set()  # Methods called past their class.
        self.replaced: set[nn.Module] = set()  # Layers that a forward pass puts others in for.
        self._read: set[tuple[nn.Module, FunctionType, bool]] = set()
        self.call(model, "the model's caller")
        for module in model.modules():
            if isinstance(module, nn.Sequential) and not runs_as(module, nn.Sequential):
                for child in module.children():
                    self.call(child, "an overridden forward")
            for name, value in vars(module).items():
                if name != "_modules":
                    self._attribute(module, value, f"the attribute {name!r}")
            own = methods(type(module))
            reached = ["forward"]  # And the methods that it names, and so on.
            for name in reached:
                named = {n for m, f in own if m == name for n in names_in(f)}
                reached += named.difference(reached, _UPKEEP)
            for name, function in own:
                self.method(module, function, name in reached)

    def call(self, module: nn.Module, site: object) -> None:
        """The site calls the module as a whole, or would notice another in its place."""
        self.sites[module].add(site)
        if isinstance(module, nn.Sequential):
            for child in module.children():
                self.call(child, module)

    def lose(self, module: nn.Module, site: object) -> None:
        """The module goes to code that is not followed, which may call any part of it."""
        for part in module.modules():
            self.sites[part].add(site)

    def _attribute(self, owner: nn.Module, value: object, site: str, depth: int = 3) -> None:
        """Looks for modules in a plain attribute, where a swap would not reach them."""
        inner: Iterable[object] = ()
        if isinstance(value, nn.Module):
            self.lose(value, site)
        elif isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            self.bypassed.add((value.__self__, value.__name__))
            self.call(value.__self__, site)
        elif isinstance(value, FunctionType):
            for function in unwrapped(value):
                self._unreadable(owner, function)
        elif isinstance(value, partial):
            inner = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, (list, tuple, set, dict)):
            inner = value.values() if isinstance(value, dict) else value
        for item in inner if depth else ():
            self._attribute(owner, item, site, depth - 1)

    def method(self, owner: nn.Module, function: FunctionType, in_forward: bool) -> None:
        """Reads a function whose first argument is `owner`."""
        if (owner, function, in_forward) in self._read:
            return
        self._read.add((owner, function, in_forward))
        for code in nested(function.__code__):
            stores = [op for op in dis.get_instructions(code) if op.opname == "STORE_ATTR"]
            self.assigned.update((owner, op.argval) for op in stores)
        if (source := source_of(function)) is None:
            self._unreadable(owner, function)
        elif source.parameters:
            Reader(self, owner, source, in_forward).read()

    def _unreadable(self, owner: nn.Module, function: FunctionType) -> None:
        """Bytecode still tells a plain call of a child from any other mention of it."""
        for code in nested(function.__code__):
            if isinstance(owner, CONTAINERS) or WALKS.intersection(code.co_names):
                for module in owner.children():
                    self.lose(module, UNREADABLE)
            for op in dis.get_instructions(code):
                loads = op.opname in ("LOAD_ATTR", "LOAD_METHOD")
                if loads and (child := child_named(owner, op.argval)) is not None:
                    flagged = sys.version_info >= (3, 12) and (op.arg or 0) % 2
                    called = op.opname == "LOAD_METHOD" or flagged
                    (self.call if called else self.lose)(child, UNREADABLE)
