"""Where each tensor goes, within one method and the blocks that it calls."""

import ast
import inspect
from types import FunctionType

from torch import nn

from modegan.layers.normalization import PixelNorm
from modegan.surgery import operations
from modegan.surgery.modules import intercepted, runs_as
from modegan.surgery.operations import Resize
from modegan.surgery.reading.frame import Frame
from modegan.surgery.reading.source import Source, is_library, source_of
from modegan.surgery.reading.uses import Uses
from modegan.surgery.reading.values import RETURNED, Call, Step, Value

_FRESH_LAYERS = (nn.modules.conv._ConvNd, nn.Linear, nn.modules.batchnorm._NormBase, nn.GroupNorm)


class Flow:
    """The steps of one method of `owner`, or with no `source` of a Sequential.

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
            output = self._sequential(owner, self.input)
        else:
            output = Frame(self, owner, source, assume).run(self.input)
        output.users.append(RETURNED)

    def others(self, module: nn.Module, site: object) -> set[object]:
        """The places besides `site` that can reach the module."""
        return self.uses.sites[module] - self.dead - {site}

    def call(
        self, layer: nn.Module, call: Call, value: Value, guards: list[str] | None = None
    ) -> Value:
        """Steps into a block that only this call can reach. Any other layer is one step."""
        plain = not intercepted(layer)
        operation = operations.of_module(layer) or as_resize(self.uses, layer)
        if plain and runs_as(layer, nn.Identity):
            return value
        private = self.uses.slots[layer] == 1 and not self.others(layer, call.site)
        if plain and private and not (operation or isinstance(layer, (nn.Conv2d, PixelNorm))):
            if runs_as(layer, nn.Sequential):
                return self._sequential(layer, value)
            if source := _readable_forward(layer):
                return Frame(self, layer, source, assume=False).run(value)
        output = self.add(Step(value, operation, layer, call, guards, self.clock))
        stock = plain and type(layer).forward.__module__.startswith(("torch.", "modegan."))
        output.fresh = stock and isinstance(layer, _FRESH_LAYERS)
        if stock and isinstance(layer, (nn.Flatten, nn.Unflatten)):
            output.bases, output.fresh = [value], value.fresh
        elif getattr(layer, "inplace", False) is True:
            self.write(value)
        elif not (output.fresh or (plain and (operation or operations.padding_mode(layer)))):
            self.clock += 1
        return output

    def add(self, step: Step) -> Value:
        self.steps.append(step)
        step.input.users.append(step)
        return step.output

    def write(self, value: Value) -> None:
        self.clock += 1
        for alias in value.aliases():
            alias.changed_at = self.clock

    def anything(self) -> Value:
        """Notes that code runs which may do anything, and returns its result."""
        self.clock += 1
        self.effects = True
        return Value()

    def _sequential(self, sequential: nn.Module, value: Value) -> Value:
        for name, layer in sequential._modules.items():
            if layer is not None:
                value = self.call(layer, Call(sequential, sequential, (sequential, name)), value)
        return value


def as_resize(uses: Uses, layer: nn.Module) -> Resize | None:
    """Recognises a module of the user's that does nothing but call `F.interpolate`."""
    source = _readable_forward(layer)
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


def _readable_forward(module: nn.Module) -> Source | None:
    """The source of a forward that can be called on one tensor, and is not behind a decorator."""
    forward = inspect.getattr_static(module, "forward")
    if not isinstance(forward, FunctionType) or is_library(forward):
        return None
    source = source_of(forward)
    return source if source and len(source.parameters) > 1 else None
