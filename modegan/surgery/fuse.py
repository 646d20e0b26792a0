"""Swaps pairs of layers for the one layer that equals them.

`reading` finds the pairs in the model's code, `proof` checks each, and `operations` builds the new
layer. The first of the pair then gives way to an Identity, or `rewrite` takes its call out.
"""

from torch import nn

from modegan.layers.resize_conv import ResizeConv2d
from modegan.surgery import operations, rewrite
from modegan.surgery.listing import Listing
from modegan.surgery.modules import check_model, runs_as, swap_everywhere
from modegan.surgery.operations import Resize
from modegan.surgery.proof import Proof, chain_from
from modegan.surgery.reading.flow import Flow
from modegan.surgery.reading.source import Source, source_of
from modegan.surgery.reading.uses import Uses
from modegan.surgery.reading.values import Call, Step
from modegan.surgery.report import Entry, Report, Skip

Method = tuple[nn.Module, Source | None]  # None stands for the forward of a Sequential.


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
    listing = Listing(model, Uses(model))
    methods = _methods(model, listing)
    # Only the caller of a block can see what becomes of its input afterwards.
    overwritten = {
        step.call
        for method in methods
        for step in Flow(listing.uses, *method, assume=False).steps
        if max(alias.changed_at for alias in step.input.aliases()) > step.clock
        and not step.in_place
    }
    # Inner blocks come first, so that a pair is fused within the least code that holds it.
    for method in reversed(methods):
        _fuse_within(method, listing, overwritten)
    report = listing.report()
    return Report((*report.entries, *_swap_plain_convs(model))) if plain_convs else report


def _methods(model: nn.Module, listing: Listing) -> list[Method]:
    methods: list[Method] = []
    for module in model.modules():
        if runs_as(module, nn.Sequential) and "forward" not in vars(module):
            methods.append((module, None))
        if module not in listing.upsamplers:
            sources = map(source_of, rewrite.untouched_methods(module))
            methods += [(module, source) for source in sources if source and source.parameters]
    return methods


def _fuse_within(method: Method, listing: Listing, overwritten: set[Call]) -> None:
    """Fuses the pairs that always are pairs, and then those that the present settings make."""
    owner, source = method
    certain, assumed = (Flow(listing.uses, *method, assume) for assume in (False, True))
    steps = [(certain, step) for step in certain.steps]
    if assumed.guards:
        steps += [(assumed, step) for step in assumed.steps]
        listing.idle.update(Call(owner, node, None) for node in assumed.dead)
    takers, guards = {}, []
    for flow, step in steps:
        if listing.is_fused(step) or not (chain := chain_from(step)):
            continue
        proof = Proof(chain, flow, listing)
        try:
            fused = proof.equal_layer()
            proof.check_slots(certain)
            proof.check_tensors(fused, overwritten)
            drop = proof.must_drop()
        except Skip as skip:
            listing.skipped(chain, str(skip), owner)
            continue
        if drop:
            takers[step.call.site] = fused
            guards += [*flow.guards, *(step.guards or ())]
        for link in chain[1:] if drop else chain:
            _put(link, fused if link is chain[-1] else nn.Identity())
        listing.fused(chain, fused)
    if source and takers:
        rewrite.drop_calls(owner, source, takers, guards)


def _put(step: Step, layer: nn.Module) -> None:
    assert step.call.slot is not None and step.layer is not None
    parent, name = step.call.slot
    parent._modules[name], layer.training = layer, step.layer.training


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
