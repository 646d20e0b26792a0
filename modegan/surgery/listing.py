"""Puts what `fuse` found into words."""

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from modegan.layers.normalization import PixelNorm
from modegan.surgery import operations
from modegan.surgery.modules import intercepted
from modegan.surgery.reading.flow import as_resize
from modegan.surgery.reading.source import names_in, quote, source_of, unwrapped
from modegan.surgery.reading.uses import UNREADABLE, Uses
from modegan.surgery.reading.values import RETURNED, Call, Step
from modegan.surgery.report import Entry, Report
from modegan.surgery.rewrite import untouched_methods

_RESIZERS = {"interpolate", "upsample", "upsample_nearest", "upsample_bilinear"}


class Listing:
    """Names things as they were before the model changed."""

    def __init__(self, model: nn.Module, uses: Uses) -> None:
        self.uses = uses
        self.names = {module: name for name, module in model.named_modules()}
        self.upsamplers = {
            m for m in self.names if isinstance(m, nn.Upsample) or as_resize(uses, m)
        }
        self.entries: dict[Call, Entry] = {}  # By the call that comes first in a pair.
        self.idle: set[Call] = set()  # Calls on branches that the model's settings rule out.

    def is_fused(self, step: Step) -> bool:
        return step.call in self.entries and self.entries[step.call].status == "fused"

    def fused(self, chain: list[Step], layer: nn.Module) -> None:
        if isinstance(layer, PixelNorm):
            detail = f"PixelNorm with negative_slope={layer.negative_slope}"
        else:
            padding = "" if layer.padding_mode == "zeros" else f", {layer.padding_mode} padding"
            detail = f"{layer.mode} x{layer.scale_factor}{padding}"
        self._enter(chain, "fused", detail)

    def skipped(self, chain: list[Step], reason: str, owner: nn.Module) -> None:
        """The innermost reason is the most exact, once the tensor's fate is in sight."""
        earlier = self.entries.get(chain[0].call)
        if not earlier or earlier.detail.endswith(RETURNED) or chain[0].call.caller is owner:
            self._enter(chain, "skipped", reason)

    def _enter(self, chain: list[Step], status: str, detail: str) -> None:
        layers = tuple(self.name(step.call) for step in chain)
        self.entries[chain[0].call] = Entry(layers, status, detail)

    def report(self) -> Report:
        # A pair that was skipped within its block may have been fused from outside.
        fused = {e.layers[0] for e in self.entries.values() if e.status == "fused"}
        entries = [
            entry
            for call, entry in self.entries.items()
            if entry.status == "fused" or not (call in self.idle or entry.layers[0] in fused)
        ]
        seen = {name for entry in entries for name in entry.layers}
        for module, name in self.names.items():
            if name not in seen or module not in self.upsamplers:
                entries += [Entry((at,), "skipped", why) for at, why in self._unseen(module)]
        order = {name: index for index, name in enumerate(self.names.values())}
        entries.sort(key=lambda entry: order.get(entry.layers[-1], len(order)))
        return Report(tuple(dict.fromkeys(entries)))

    def _unseen(self, module: nn.Module) -> Iterator[tuple[str, str]]:
        """Yields the module's upsamplings that no flow came to, each with the reason."""
        if module in self.upsamplers:
            sites = self.places(self.uses.sites[module])
            why = f"cannot be followed through {sites}" if sites else "is never called"
            yield self.names[module], f"it {why}"
            return
        for name, value in vars(module).items():
            if (
                operations.is_resize(value.func)
                if isinstance(value, partial)
                else any(_RESIZERS & names_in(function) for function in unwrapped(value))
            ):
                yield self._member(module, name), "it is a stored function, which is not followed"
        resizers = _RESIZERS - set(dir(module))
        for function in untouched_methods(module):
            if not resizers & names_in(function):
                continue
            if (source := source_of(function)) is None:
                yield self._member(module, function.__name__), f"it is {UNREADABLE}"
                continue
            for node in ast.walk(source.node):
                call = Call(module, node, None)
                called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                known = call in self.entries or call in self.idle
                if called.rpartition(".")[2] in resizers and not known:
                    yield self.name(call), "its output cannot be followed"

    def _member(self, module: nn.Module, name: str) -> str:
        return f"{self.names.get(module, '')}.{name}".lstrip(".")

    def name(self, call: Call) -> str:
        if call.slot:
            return self._member(*call.slot)
        node: Any = call.site
        return f"{ast.unparse(node.func)} ({self._place(call.caller)}, line {node.lineno})"

    def use(self, user: Step | str) -> str:
        if isinstance(user, str):
            return user
        words = f"goes into {self.name(user.call)}"
        if user.layer is None:
            return words
        problem = intercepted(user.layer)
        return f"{words} ({type(user.layer).__name__}{f', which {problem}' if problem else ''})"

    def places(self, sites: set[object]) -> str:
        return " and ".join(sorted(set(map(self._place, sites)))[:3])

    def _place(self, site: object) -> str:
        if isinstance(site, nn.Module):
            return self.names.get(site) or type(site).__name__
        return f"`{quote(site)}`" if isinstance(site, ast.AST) else str(site)
