"""Swaps pairs of layers for the one layer that equals them.

`uses` finds who can reach each layer, and `flow` where each tensor goes. This file joins the two
into a proof, and carries out the swap.
"""

import ast

from torch import nn

from modegan.layers.normalization import PixelNorm
from modegan.layers.resize_conv import ResizeConv2d
from modegan.surgery import operations, rewrite
from modegan.surgery.flow import RETURNED, Call, Flow, Step, aliases
from modegan.surgery.listing import Listing
from modegan.surgery.modules import check_model, intercepted, runs_as, swap_everywhere
from modegan.surgery.operations import Leaky, Resize, Skip
from modegan.surgery.report import Entry, Report
from modegan.surgery.source import Source, source_of
from modegan.surgery.uses import Uses

Drop = tuple[Step, list[str], nn.Module]  # A call to take out, its guards, and who takes it over.


def fuse(model: nn.Module, *, plain_convs: bool = False) -> Report:
    """Swaps upsample-then-convolve pairs for `ResizeConv2d`, in place, where that is exact.

    A LeakyReLU is likewise folded into a `PixelNorm` that follows it. Outputs, gradients,
    state-dict keys and Parameter objects stay as they were. The model is read, never run, and
    whatever cannot be proved equal is left alone. The report says which is which.

    With `plain_convs`, other same-size 3x3 convolutions become `ResizeConv2d` too, at scale 1. That
    is as exact, and can be faster on a CPU: time it on your model.

    >>> model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(8, 4, 3, padding=1))
    >>> fuse(model)
    fused 0 + 1: nearest x2
    1 changed, 0 skipped. The model computes what it did before.
    """
    check_model(model)
    surgeon = _Surgeon(model)
    # Inner blocks come first, so that a pair is fused within the least code that holds it.
    for owner, source in reversed(surgeon.methods):
        surgeon.fuse_within(owner, source)
    report = surgeon.listing.report()
    return Report((*report.entries, *_swap_plain_convs(model))) if plain_convs else report


def _swap_plain_convs(model: nn.Module) -> list[Entry]:
    """These keep their meaning, so it does not matter who calls them."""
    entries, swaps = [], {}
    for name, conv in list(model.named_modules())[1:]:
        if not isinstance(conv, nn.Conv2d) or isinstance(conv, ResizeConv2d):
            continue
        try:
            if conv.kernel_size != (3, 3) or conv.groups != 1 or conv.padding_mode == "circular":
                raise Skip("it is not 3x3, or it is grouped or circular")
            swaps[conv] = operations.resize_conv(Resize(scale_factor=1).options(), None, conv)
            vars(swaps[conv])["padding"] = conv.padding  # The model's code may read it.
            entries.append(Entry((name,), "fused", "plain convolution, at scale 1"))
        except Skip as skip:
            entries.append(Entry((name,), "skipped", str(skip)))
    swap_everywhere(model, swaps)
    return entries


class _Surgeon:
    def __init__(self, model: nn.Module) -> None:
        self.uses = Uses(model)
        self.listing = Listing(model, self.uses)
        self.methods: list[tuple[nn.Module, Source | None]] = []  # None is a Sequential's forward.
        for module in model.modules():
            if runs_as(module, nn.Sequential) and "forward" not in vars(module):
                self.methods.append((module, None))
            if module not in self.listing.upsamplers:
                sources = map(source_of, rewrite.untouched_methods(module))
                self.methods += [(module, s) for s in sources if s and s.parameters]
        # Only the caller of a block can see what becomes of its input afterwards.
        self.overwritten = {
            step.call
            for method in self.methods
            for step in Flow(self.uses, *method, assume=False).steps
            if max(alias.changed_at for alias in aliases(step.input)) > step.clock
            and not _in_place(step)
        }

    def fuse_within(self, owner: nn.Module, source: Source | None) -> None:
        entries = self.listing.entries
        drops: list[Drop] = []
        certain = Flow(self.uses, owner, source, assume=False)
        steps = [(certain, step) for step in certain.steps]
        if source and (assumed := Flow(self.uses, owner, source, assume=True)).guards:
            steps += [(assumed, step) for step in assumed.steps]
            self.listing.idle.update(Call(owner, node, None) for node in assumed.dead)
        for flow, step in steps:
            chain, earlier = _chain(step), entries.get(step.call)
            wanted = isinstance(step.operation, Resize) or len(chain) > 1
            if not wanted or (earlier and earlier.status == "fused"):
                continue
            layers = tuple(self.listing.name(link.call) for link in chain)
            try:
                fused = self.equal_layer(chain)
                self.check_slots(flow, certain, chain)
                self.check_tensors(chain, fused)
                drop = self.must_drop(flow, chain)
            except Skip as skip:
                # The innermost reason is the most exact, once the tensor's fate is in sight.
                if not earlier or earlier.detail.endswith(RETURNED) or step.call.caller is owner:
                    entries[step.call] = Entry(layers, "skipped", str(skip))
                continue
            if drop:
                drops.append((step, [*flow.guards, *(step.guards or ())], fused))
            for link in chain[drop:]:
                _put(link, fused if link is chain[-1] else nn.Identity())
            entries[step.call] = Entry(layers, "fused", _describe(fused))
        if source and drops:
            rewrite.apply(owner, [*rewrite.plans_of(owner), _plan(owner, source, drops)])

    def equal_layer(self, chain: list[Step]) -> nn.Module:
        first, last = chain[0], chain[-1]
        if first.layer is not None and (problem := intercepted(first.layer)):
            raise Skip(f"it {problem}")
        if isinstance(first.operation, Leaky) and isinstance(last.layer, PixelNorm):
            return operations.leaky_pixel_norm(first.operation, last.layer)
        assert isinstance(first.operation, Resize)
        options = first.operation.options()
        if not isinstance(last.layer, nn.Conv2d):
            users = [self.listing.use(user) for user in last.output.users] or ["is not used"]
            raise Skip(f"its output {' and '.join(dict.fromkeys(users))}")
        return operations.resize_conv(options, chain[1].layer if chain[2:] else None, last.layer)

    def check_tensors(self, chain: list[Step], fused: nn.Module) -> None:
        first, last = chain[0], chain[-1]
        private = all(value.fresh and len(value.users) == 1 for value in aliases(first.input))
        if _in_place(first) and not private:
            raise Skip("it works in place, on a tensor that other code may see")
        if any(link.output.cast for link in chain[:-1]) and getattr(fused, "mode", "") != "nearest":
            raise Skip("its output is cast to another type")
        if last.clock != first.clock + _in_place(first) or first.call in self.overwritten:
            raise Skip("its input may be written to while the fused layer needs it")

    def check_slots(self, flow: Flow, certain: Flow, chain: list[Step]) -> None:
        """Checks that only this chain would notice new layers behind its first."""
        if len(chain) == 3:  # Padding moves for good, so that may rest on no assumption.
            flow, pad, conv = certain, *chain[1:]
            users = [step.output.users for step in flow.steps if step.call == pad.call]
            if [[getattr(user, "call", None) for user in each] for each in users] != [[conv.call]]:
                raise Skip("a branch lies between the padding and the convolution")
        for link in chain[1:]:
            if problem := self.fixed(flow, link, last=link is chain[-1]):
                raise Skip(f"{self.listing.name(link.call)} {problem}")

    def must_drop(self, flow: Flow, chain: list[Step]) -> bool:
        """Whether the first call must be taken out of the code, as an Identity will not do."""
        first, problem = chain[0], None
        if first.layer is not None and not (problem := self.fixed(flow, first)) and not flow.guards:
            return False
        if first.guards is None or flow.source is None:
            raise Skip(f"it {problem or 'is called in a loop, or in another block than its pair'}")
        if first.layer in self.uses.replaced:
            raise Skip("forward replaces it")  # After the guards have been checked.
        if problem := rewrite.obstacle(flow.owner, flow.source):
            raise Skip(problem)
        if (flow.owner, flow.source.node.name) in self.uses.bypassed:
            raise Skip(f"{flow.source.node.name} is also called past its class")
        if chain[-1].layer not in set(flow.owner.modules()):
            raise Skip(f"{self.listing.name(chain[-1].call)} belongs to another module")
        return True

    def fixed(self, flow: Flow, step: Step, last: bool = False) -> str | None:
        """Says why the step's layer must stay in its slot."""
        assert step.layer is not None and step.call.slot is not None
        parent, name = step.call.slot
        if problem := intercepted(step.layer):
            return problem
        if parent not in self.listing.names:
            return "is not part of this model"
        if not last and step.layer.state_dict():
            return "has state of its own"
        calls = sum(other.call.slot == step.call.slot for other in flow.steps)
        if calls > 1 or parent._modules[name] is not step.layer:
            return "is shared"
        # Another Sequential that holds the same layer runs its own slot.
        others = flow.others(step.layer, step.call.site)
        others = {site for site in others if site is parent or not isinstance(site, nn.Module)}
        if others:
            return f"is shared with {self.listing.places(others)}"
        return "is shared" if last and self.uses.slots[step.layer] > 1 else None


def _in_place(step: Step) -> bool:
    return isinstance(step.operation, Leaky) and bool(step.operation.inplace)


def _chain(step: Step) -> list[Step]:
    """The step, then any padding and the layer that could take it over, if nothing else sees."""

    def user(step: Step) -> Step | None:
        users = step.output.users
        return users[0] if len(users) == 1 and isinstance(users[0], Step) else None

    chain, after = [step], user(step)
    if isinstance(step.operation, Leaky) and after and isinstance(after.layer, PixelNorm):
        return [step, after]
    if isinstance(step.operation, Resize):
        if after and operations.padding_mode(after.layer):
            chain, after = [step, after], user(after)
        if (
            after
            and isinstance(after.layer, nn.Conv2d)
            and not isinstance(after.layer, ResizeConv2d)
        ):
            chain.append(after)
    return chain


def _put(step: Step, layer: nn.Module) -> None:
    assert step.call.slot is not None and step.layer is not None
    parent, name = step.call.slot
    parent._modules[name], layer.training = layer, step.layer.training


def _describe(layer: nn.Module) -> str:
    if isinstance(layer, PixelNorm):
        return f"PixelNorm with negative_slope={layer.negative_slope}"
    padding = "" if layer.padding_mode == "zeros" else f", {layer.padding_mode} padding"
    return f"{layer.mode} x{layer.scale_factor}{padding}"


def _plan(owner: nn.Module, source: Source, drops: list[Drop]) -> rewrite.Plan:
    paths = {module: path for path, module in owner.named_modules()}
    takers = [
        (paths[layer], "negative_slope", layer.negative_slope, None)
        if isinstance(layer, PixelNorm)
        else (paths[layer], "scale_factor", layer.scale_factor, 1)
        for _, _, layer in drops
    ]
    calls = [step.call.site for step, _, _ in drops if isinstance(step.call.site, ast.Call)]
    return rewrite.Plan(
        source.node.name,
        rewrite.digest(source),
        tuple(rewrite.position(call, source.node) for call in calls),
        tuple(dict.fromkeys(guard for _, guards, _ in drops for guard in guards)),
        tuple(takers),
    )
