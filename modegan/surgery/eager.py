"""Fuses pairs in eager mode.

The first call of a pair really runs, so the model's code only ever holds ordinary tensors. The
second call reads a private copy of the first one's input instead, unless the tensor in between
has been written to.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.ops.autograd import vjp
from modegan.surgery import callers
from modegan.surgery.pairs import FIRST, RULES, Origin, Pair
from modegan.surgery.report import Skip


@dataclass(frozen=True)
class Record:
    """How a tensor was made.

    If a Sequential passes the tensor only to the rest of a pair, it is not computed, and its
    record is passed in its place.
    """

    origin: Origin
    names: tuple[str, ...] = ()
    state: object = None
    # One for each intermediate tensor: true while it is referenced or has a gradient hook.
    watchers: tuple[Callable[[], bool], ...] = ()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        # With this method F.conv2d accepts a record as its input, and hands it to the mode.
        return NotImplemented


def call(records: Any, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns func(x, *args, **kwargs), for a function that has a rule."""
    deferred = isinstance(x, Record)
    record = recall(records, func, x)
    try:
        found = RULES[func](record.origin, *args, **kwargs)
    except Skip as skip:
        callers.note(record.names, "skipped", str(skip))
        found = None
    if isinstance(found, Pair):
        callers.note(record.names, "fused", record.origin.describe())
        return _fused(record, found, x)
    if found is None:
        return func(record.origin.compute() if deferred else x, *args, **kwargs)
    activation = func is F.leaky_relu  # Most of these have no PixelNorm, and are not reported.
    unread = () if activation else ("skipped", "no convolution reads its output as it is")
    names = callers.note(record.names, *unread)
    if deferred or (func in FIRST and callers.feeds_neighbour()):
        return Record(found, names)
    grad = torch.is_grad_enabled()
    if activation:
        # In place, the input is overwritten. Without a backward pass, fusing would gain nothing.
        if kwargs.get("inplace") or not (grad and x.requires_grad):
            return func(x, *args, **kwargs)
        x = x.clone()  # No counter would show a write to x through an earlier `x.data`.
        found = found._replace(source=x)
    # PyTorch's padding would save x, though its derivative needs only the shape.
    detour, shape = func is F.pad and grad and x.requires_grad, x.shape
    # Tensors that are made in inference mode have no version counter.
    with torch.inference_mode(False), torch.set_grad_enabled(grad and not detour):
        y = func(x, *args, **kwargs)
    if detour:
        y = _Detour.apply(
            y, lambda t: t.new_zeros(shape), lambda t: func(t, *args, **kwargs), x, found.source
        )
    watchers = (*record.watchers, _watcher(y)) if y.requires_grad else record.watchers
    records[y] = Record(found, names, _state(y), watchers)
    return y


def recall(records: Any, func: Any, x: Any) -> Record:
    if isinstance(x, Record):
        return x
    record = records.get(x)
    if record and record.origin.serves(func) and record.state == _state(x):
        return record
    return Record(Origin(x))


def _state(x: Tensor) -> tuple[int, bool]:
    return x._version, x.requires_grad


def hook_table(x: Tensor) -> Callable[[], object]:
    """A weak reference to x's gradient hooks, which belong to the graph and so outlive x."""
    handle = x.register_hook(lambda _: None)
    handle.remove()
    return handle.hooks_dict_ref


def _watcher(x: Tensor) -> Callable[[], bool]:
    tensor, hooks = weakref.ref(x), hook_table(x)
    return lambda: tensor() is not None or bool(hooks())


def _fused(record: Record, pair: Pair, x: Any) -> Tensor:
    source = record.origin.source
    if isinstance(x, Record):
        return pair.fused(source, *pair.parameters)
    y = pair.fused(source.to(x.dtype), *pair.parameters)  # Autocast may have changed the dtype.
    if not (record.watchers and y.requires_grad):
        return y
    # The graph holds tensors only through save_for_backward, so that checkpointing can free them.
    watchers, steps = record.watchers, record.origin[1:]

    def recompute(source: Tensor) -> Tensor | None:
        return Origin(source, *steps).compute() if any(watch() for watch in watchers) else None

    return _Detour.apply(y, recompute, pair.second, x, source, *pair.parameters)


class _Detour(torch.autograd.Function):
    """apply(y, recompute, second, x, source, *parameters) returns y = second(x, *parameters).

    If recompute(source) gives x, as it does while x is held or hooked (as for Grad-CAM), the
    gradient goes through `second` to x. If it gives None, the gradient goes to y's own graph.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(y: Tensor, *_: Any) -> Tensor:
        return y.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.recompute, ctx.second, _, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return tangent

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        source, *parameters = ctx.saved_tensors
        if grad is None or (x := ctx.recompute(source)) is None:
            return grad, *[None] * (4 + len(parameters))
        of_x, *others = vjp(ctx.second, grad, *(t.to(grad.dtype) for t in (x, *parameters)))
        return None, None, None, of_x, None, *others
