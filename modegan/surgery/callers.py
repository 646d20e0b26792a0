"""Finds the layer that made the present call, to name it and to see what will follow it."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from modegan.ops.internals import has_global_hooks
from modegan.surgery.modules import intercepted, kind
from modegan.surgery.report import Entry, Report

REPORTS: WeakKeyDictionary[nn.Module, tuple[str, Report]] = WeakKeyDictionary()
_UPSAMPLERS = nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d
PADDINGS = {
    nn.ZeroPad2d: "constant",
    nn.ReflectionPad2d: "reflect",
    nn.ReplicationPad2d: "replicate",
}
# These return a new tensor, and keep no reference to it.
_FRESH = nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.BatchNorm2d


def _stack() -> Iterator[tuple[Any, FrameType]]:
    """The frames from the innermost method of a module outwards, each with its `self`."""
    found, frame = False, inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if found := found or isinstance(owner, nn.Module):
            yield owner, frame


def note(earlier: tuple[str, ...], status: str = "", detail: str = "") -> tuple[str, ...]:
    """Returns the names of a pair's calls so far. With a status, also enters them in the report."""
    for module, frame in _stack():
        if isinstance(module, nn.Module) and module in REPORTS:
            name, report = REPORTS[module]
            if not name or any(child != "parametrizations" for child, _ in module.named_children()):
                name = f"{name}.{frame.f_code.co_name}:{frame.f_lineno}".lstrip(".")
            names = tuple(dict.fromkeys((*earlier, name)))
            if status:
                report.add(Entry(names, status, detail))
            return names
    return earlier


def feeds_neighbour() -> bool:
    """Whether a Sequential will pass this layer's output to the rest of a pair alone."""
    stack = _stack()
    layer: Any = next((owner for owner, _ in stack), None)
    parent, frame = next((entry for entry in stack if entry[0] is not layer), (None, None))
    if frame is None or frame.f_code is not nn.Sequential.forward.__code__:
        return False
    layers = list(parent or ())
    if layers.count(layer) != 1:
        return False
    index = layers.index(layer)
    before, this, after, last = map(_stock, [None, *layers, None, None][index : index + 4])
    if this is nn.LeakyReLU:
        private = not layer.inplace or issubclass(before, _FRESH)
        return private and getattr(after, "takes_record_of", None) == "activation"
    conv = last if after in PADDINGS else after
    takes = conv is nn.Conv2d or getattr(conv, "takes_record_of", None) == "upsampling"
    return takes and this in _UPSAMPLERS


def _stock(layer: nn.Module | None) -> type:
    """The layer's class, if calling it runs no code but PyTorch's or ours."""
    if layer is None or intercepted(layer) or has_global_hooks():
        return object
    homes = kind(layer).__module__, type(layer).forward.__module__
    return kind(layer) if all(h.startswith(("torch.nn.", "modegan.")) for h in homes) else object
