"""The conditions under which a chain of steps may become one layer."""

from torch import nn

from modegan.layers.normalization import PixelNorm
from modegan.layers.resize_conv import ResizeConv2d
from modegan.surgery import operations, rewrite
from modegan.surgery.listing import Listing
from modegan.surgery.modules import intercepted
from modegan.surgery.operations import Leaky, Resize
from modegan.surgery.reading.flow import Flow
from modegan.surgery.reading.values import Call, Step
from modegan.surgery.report import Skip


def chain_from(step: Step) -> list[Step]:
    """The step, then any padding and the layer that could take it over, if nothing else sees.

    It is empty if the step is none that `fuse` reports on.
    """
    chain, after = [step], step.only_user
    if isinstance(step.operation, Leaky) and after and isinstance(after.layer, PixelNorm):
        return [step, after]
    if not isinstance(step.operation, Resize):
        return []
    if after and operations.padding_mode(after.layer):
        chain, after = [step, after], after.only_user
    if after and isinstance(after.layer, nn.Conv2d) and not isinstance(after.layer, ResizeConv2d):
        chain.append(after)
    return chain


class Proof:
    """Checks a chain of `flow`. Each method raises `Skip` with the reason if its part fails."""

    def __init__(self, chain: list[Step], flow: Flow, listing: Listing) -> None:
        self.chain, self.flow, self.listing = chain, flow, listing
        self.first, self.last = chain[0], chain[-1]

    def equal_layer(self) -> nn.Module:
        first, last = self.first, self.last
        if first.layer is not None and (problem := intercepted(first.layer)):
            raise Skip(f"it {problem}")
        if isinstance(first.operation, Leaky) and isinstance(last.layer, PixelNorm):
            return operations.leaky_pixel_norm(first.operation, last.layer)
        assert isinstance(first.operation, Resize)
        options = first.operation.options()
        if not isinstance(last.layer, nn.Conv2d):
            users = [self.listing.use(user) for user in last.output.users] or ["is not used"]
            raise Skip(f"its output {' and '.join(dict.fromkeys(users))}")
        pad = self.chain[1].layer if len(self.chain) == 3 else None
        return operations.resize_conv(options, pad, last.layer)

    def check_slots(self, certain: Flow) -> None:
        """Only this chain may notice new layers behind its first. `certain` assumes no setting."""
        flow = self.flow
        if len(self.chain) == 3:  # Padding moves for good, so that may rest on no assumption.
            flow, pad = certain, self.chain[1]
            after = [step.only_user for step in flow.steps if step.call == pad.call]
            if [step and step.call for step in after] != [self.last.call]:
                raise Skip("a branch lies between the padding and the convolution")
        for step in self.chain[1:]:
            if problem := self._must_stay(step, flow):
                raise Skip(f"{self.listing.name(step.call)} {problem}")

    def check_tensors(self, fused: nn.Module, overwritten: set[Call]) -> None:
        """No other code may miss a write of the chain's, or disturb its input."""
        first, last = self.first, self.last
        private = all(value.fresh and len(value.users) == 1 for value in first.input.aliases())
        if first.in_place and not private:
            raise Skip("it works in place, on a tensor that other code may see")
        cast = any(step.output.cast for step in self.chain[:-1])
        if cast and getattr(fused, "mode", "") != "nearest":
            raise Skip("its output is cast to another type")
        if last.clock != first.clock + first.in_place or first.call in overwritten:
            raise Skip("its input may be written to while the fused layer needs it")

    def must_drop(self) -> bool:
        """Whether the first call must be taken out of the code, as an Identity will not do."""
        first, flow = self.first, self.flow
        problem = None if first.layer is None else self._must_stay(first, flow)
        if first.layer is not None and not problem and not flow.guards:
            return False
        if first.guards is None or flow.source is None:
            raise Skip(f"it {problem or 'is called in a loop, or in another block than its pair'}")
        if first.layer in flow.uses.replaced:
            raise Skip("forward replaces it")  # After the guards have been checked.
        if problem := rewrite.obstacle(flow.owner, flow.source):
            raise Skip(problem)
        if (flow.owner, flow.source.node.name) in flow.uses.bypassed:
            raise Skip(f"{flow.source.node.name} is also called past its class")
        if self.last.layer not in set(flow.owner.modules()):
            raise Skip(f"{self.listing.name(self.last.call)} belongs to another module")
        return True

    def _must_stay(self, step: Step, flow: Flow) -> str | None:
        """Says why the step's layer must stay in its slot."""
        assert step.layer is not None and step.call.slot is not None
        (parent, name), last = step.call.slot, step is self.last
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
        return "is shared" if last and flow.uses.slots[step.layer] > 1 else None
