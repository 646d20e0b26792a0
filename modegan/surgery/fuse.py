"""Swaps pairs of layers for the one layer that equals them."""

import ast
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from modegan.layers.normalization import PixelNorm
from modegan.layers.resize_conv import ResizeConv2d
from modegan.surgery import operations, rewrite
from modegan.surgery.flow import RETURNED, Call, Flow, Step, aliases, as_resize
from modegan.surgery.modules import check_model, intercepted, runs_as
from modegan.surgery.operations import Leaky, Resize, Skip
from modegan.surgery.report import Entry, Report
from modegan.surgery.source import Source, methods, names_in, quote, source_of, unwrapped
from modegan.surgery.uses import UNREADABLE, Uses

_RESIZERS = {"interpolate", "upsample", "upsample_nearest", "upsample_bilinear"}


def fuse(model: nn.Module) -> Report:
    """Swaps upsample-then-convolve pairs for `ResizeConv2d`, in place, where that is exact.

    A LeakyReLU is likewise folded into a `PixelNorm` that follows it. Outputs, gradients,
    state-dict keys and Parameter objects stay as they were. The model is read, never run, and
    whatever cannot be proved equal is left alone. The report says which is which.

    >>> model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(8, 4, 3, padding=1))
    >>> fuse(model)
    fused 0 + 1: nearest x2
    1 changed, 0 skipped. The model computes what it did before.
    """
    check_model(model)
    return _Surgeon(model).run()


def _methods(module: nn.Module) -> list[tuple[FunctionType, Source | None]]:
    """Returns the user's functions that run as methods of the module, each with its source."""
    done = {plan.method for plan in rewrite.plans_of(module)}
    return [(f, source_of(f)) for name, f in methods(type(module)) if name not in done]


class _Surgeon:
    def __init__(self, model: nn.Module) -> None:
        self.uses, self.model = Uses(model), model
        self.names = {module: name for name, module in model.named_modules()}
        self.upsamplers = [
            m for m in self.names if isinstance(m, nn.Upsample) or as_resize(self.uses, m)
        ]
        self.idle: set[object] = set()  # Calls on branches that the model's settings rule out.
        # By the call that comes first in a pair.
        self.entries: dict[object, Entry] = {}
        self.overwritten: set[object] = set()

    def run(self) -> Report:
        roots: list[tuple[nn.Module, Source | None]] = []
        for module in self.names:
            if runs_as(module, nn.Sequential) and "forward" not in vars(module):
                roots.append((module, None))
            if module not in self.upsamplers:
                roots += [(module, s) for _, s in _methods(module) if s and s.parameters]
        for root in roots:  # Only the caller of a block can see what becomes of its input.
            for step in Flow(self.uses, *root, assume=False).steps:
                written = max(alias.changed_at for alias in aliases(step.input)) > step.clock
                if written and not getattr(step.operation, "inplace", False):
                    self.overwritten.add(step.call)
        # Inner blocks come first, so that a pair is fused within the least code that holds it.
        for owner, source in reversed(roots):
            self.method(owner, source)
        self.list_the_rest()
        order = {name: index for index, (name, _) in enumerate(self.model.named_modules())}
        gone = {name for module, name in self.names.items() if type(module) is nn.Identity}
        entries = dict.fromkeys(
            entry
            for key, entry in self.entries.items()
            if entry.status == "fused" or not (entry.layers[0] in gone or key in self.idle)
        )
        return Report(tuple(sorted(entries, key=lambda e: order.get(e.layers[-1], len(order)))))

    def method(self, owner: nn.Module, source: Source | None) -> None:
        drops: list[tuple[Step, list[str], nn.Module]] = []
        certain = Flow(self.uses, owner, source, assume=False)
        flows = [certain]
        if source and (assumed := Flow(self.uses, owner, source, assume=True)).guards:
            flows.append(assumed)
            self.idle.update(Call(owner, node, None) for node in assumed.dead)
        for flow in flows:
            for step in flow.steps:
                key, earlier = step.call, self.entries.get(step.call)
                if step.operation is None or (earlier and earlier.status == "fused"):
                    continue
                chain = _chain(step)
                if isinstance(step.operation, Leaky) and not isinstance(chain[-1].layer, PixelNorm):
                    continue
                layers = tuple(self.name(flow, link) for link in chain)
                try:
                    fused, drop = self.prove(flow, certain, chain)
                except Skip as skip:
                    # The innermost reason is the most exact, once the tensor's fate is in sight.
                    if not earlier or earlier.detail.endswith(RETURNED) or key.caller is owner:
                        self.entries[key] = Entry(layers, "skipped", str(skip))
                    continue
                if drop:
                    drops.append((step, [*flow.guards, *(step.guards or ())], fused))
                for link in chain[drop:]:
                    self.put(link, fused if link is chain[-1] else nn.Identity())
                self.entries[key] = Entry(layers, "fused", _describe(fused))
        if source and drops:
            rewrite.apply(owner, [*rewrite.plans_of(owner), _plan(owner, source, drops)])

    def prove(self, flow: Flow, certain: Flow, chain: list[Step]) -> tuple[nn.Module, bool]:
        """Returns the layer for the chain's last slot, and whether a call must be dropped."""
        first, last = chain[0], chain[-1]
        if isinstance(first.operation, Resize):
            first.operation.options()
        if first.layer and (problem := intercepted(first.layer)):
            raise Skip(f"it {problem}")
        if isinstance(first.operation, Leaky) and isinstance(last.layer, PixelNorm):
            fused = operations.leaky_pixel_norm(first.operation, last.layer)
            if first.operation.inplace and not all(
                value.fresh and len(value.users) == 1 for value in aliases(first.input)
            ):
                raise Skip("it works in place, on a tensor that other code may see")
        elif isinstance(first.operation, Resize) and isinstance(last.layer, nn.Conv2d):
            pad = chain[1].layer if len(chain) == 3 else None
            fused = operations.resize_conv(first.operation, pad, last.layer)
        else:
            users = [self.use(flow, user) for user in last.output.users] or ["is not used"]
            raise Skip(f"its output {' and '.join(dict.fromkeys(users))}")

        # Padding moves into the convolution for good, so it may rest on no assumption.
        basis = certain if len(chain) == 3 else flow
        for link in chain[1:]:
            if link.call.slot and link.call.slot[0]._modules[link.call.slot[1]] is not link.layer:
                raise Skip(f"{self.name(flow, link)} is shared")
            if problem := self.sharing(basis, link, alone=link is last):
                raise Skip(f"{self.name(flow, link)} {problem}")
        if len(chain) == 3 and not any(
            step.layer is chain[1].layer and _chain(step)[-1].layer is last.layer
            for step in certain.steps
        ):
            raise Skip("a branch lies between the padding and the convolution")
        if any(link.output.cast for link in chain[:-1]) and getattr(fused, "mode", "") != "nearest":
            raise Skip("its output is cast to another type")
        own_write = getattr(first.operation, "inplace", False) is True
        if last.clock != first.clock + own_write or first.call in self.overwritten:
            raise Skip("its input may be written to while the fused layer needs it")

        sharing = self.sharing(flow, first, alone=False) if first.layer else None
        if first.layer and not sharing and not flow.guards:
            return fused, False
        if first.guards is None or flow.source is None:
            raise Skip(f"it {sharing or 'is called in a loop, or in another block than its pair'}")
        if problem := rewrite.obstacle(flow.owner, flow.source):
            raise Skip(problem)
        if (flow.owner, flow.source.node.name) in self.uses.bypassed:
            raise Skip(f"{flow.source.node.name} is also called past its class")
        if last.layer not in set(flow.owner.modules()):
            raise Skip(f"{self.name(flow, last)} belongs to another module")
        return fused, True

    def sharing(self, flow: Flow, step: Step, alone: bool) -> str | None:
        """Says who else would notice a new layer in the step's slot. With `alone`, in any slot."""
        assert step.layer is not None
        if problem := intercepted(step.layer):
            return problem
        if step.layer not in self.names:
            return "is not part of this model"
        # Another Sequential that holds the same layer runs its own slot.
        others = {
            site
            for site in flow.others(step.layer, step.call.site)
            if not isinstance(site, nn.Module) or site is (step.call.slot or [None])[0]
        }
        repeated = sum(other.call.slot == step.call.slot for other in flow.steps) > 1
        if others and not repeated:
            return f"is shared with {self.places(others)}"
        return "is shared" if repeated or (alone and self.uses.slots[step.layer] > 1) else None

    def put(self, step: Step, layer: nn.Module) -> None:
        assert step.call.slot is not None and step.layer is not None
        parent, name = step.call.slot
        parent._modules[name], layer.training = layer, step.layer.training
        self.names[layer] = f"{self.names[parent]}.{name}".lstrip(".")

    def list_the_rest(self) -> None:
        """Adds the upsamplings that no flow came to."""
        seen = {name for entry in self.entries.values() for name in entry.layers}
        for module, name in self.names.items():
            if module in self.upsamplers:
                if name not in seen:
                    sites = self.places(self.uses.sites[module])
                    why = f"cannot be followed through {sites}" if sites else "is never called"
                    self.entries[module] = Entry((name,), "skipped", f"it {why}")
                continue
            for attribute, value in vars(module).items():
                inner = value.func if isinstance(value, partial) else None
                if operations.of_function(inner) is Resize or any(
                    _RESIZERS & names_in(function) for function in unwrapped(value)
                ):
                    where = f"{name}.{attribute}".lstrip(".")
                    why = "it is a stored function, which cannot be followed"
                    self.entries[module, where] = Entry((where,), "skipped", why)
            for function, source in _methods(module):
                names = names_in(function)
                if source is None and (_RESIZERS - set(module._modules)) & names:
                    where = f"{name}.{function.__name__}".lstrip(".")
                    self.entries[module, where] = Entry((where,), "skipped", f"it is {UNREADABLE}")
                for node in ast.walk(source.node) if source and _RESIZERS & names else ():
                    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                    if called.rpartition(".")[2] in _RESIZERS - set(dir(module)):
                        where = self.line(module, node)
                        entry = Entry((where,), "skipped", "its output cannot be followed")
                        self.entries.setdefault(Call(module, node, None), entry)

    def name(self, flow: Flow, step: Step) -> str:
        if step.call.slot is None:
            return self.line(step.call.caller, step.call.site)
        return f"{self.names.get(step.call.slot[0], '')}.{step.call.slot[1]}".lstrip(".")

    def line(self, module: nn.Module, call: Any) -> str:
        where = self.names.get(module) or type(module).__name__
        return f"{ast.unparse(call.func)} ({where}, line {call.lineno})"

    def use(self, flow: Flow, user: Step | str) -> str:
        if isinstance(user, str):
            return user
        what = f" ({type(user.layer).__name__})" if user.layer is not None else ""
        problem = user.layer is not None and intercepted(user.layer)
        return f"goes into {self.name(flow, user)}{what}" + (
            f", which {problem}" if problem else ""
        )

    def places(self, sites: set[object]) -> str:
        return " and ".join(sorted(set(map(self.place, sites)))[:3])

    def place(self, site: object) -> str:
        if isinstance(site, nn.Module):
            return self.names.get(site) or type(site).__name__
        return f"`{quote(site)}`" if isinstance(site, ast.AST) else str(site)


def _chain(step: Step) -> list[Step]:
    """The step, a padding if there is one, and the layer that alone uses the result."""
    chain = [step]
    while len(chain) < 3:
        match chain[-1].output.users:
            case [Step(layer=nn.Conv2d() | PixelNorm() as layer) as user] if isinstance(
                layer, PixelNorm
            ) == isinstance(step.operation, Leaky) and not isinstance(layer, ResizeConv2d):
                return [*chain, user]
            case [Step() as user] if len(chain) == 1 and operations.padding_mode(user.layer):
                if isinstance(step.operation, Leaky):
                    break
                chain.append(user)
            case _:
                break
    return chain


def _describe(layer: nn.Module) -> str:
    if isinstance(layer, PixelNorm):
        return f"PixelNorm with negative_slope={layer.negative_slope}"
    padding = "" if layer.padding_mode == "zeros" else f", {layer.padding_mode} padding"
    return f"{layer.mode} x{layer.scale_factor}{padding}"


def _plan(
    owner: nn.Module, source: Source, drops: list[tuple[Step, list[str], nn.Module]]
) -> rewrite.Plan:
    paths = {module: path for path, module in owner.named_modules()}
    takers = []
    for _, _, layer in drops:
        name, neutral = (
            ("negative_slope", None) if isinstance(layer, PixelNorm) else ("scale_factor", 1)
        )
        takers.append((paths[layer], name, getattr(layer, name), neutral))
    calls = [step.call.site for step, _, _ in drops if isinstance(step.call.site, ast.Call)]
    return rewrite.Plan(
        source.node.name,
        rewrite.digest(source),
        tuple(rewrite.position(call, source.node) for call in calls),
        tuple(dict.fromkeys(guard for _, guards, _ in drops for guard in guards)),
        tuple(takers),
    )
