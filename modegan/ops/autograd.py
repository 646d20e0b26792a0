"""Ties kernels into autograd.

`torch.library.register_autograd` would do, but it turns forward-mode derivatives into silent zeros,
and its handling of tensor lists costs more than small kernels do.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from modegan.ops import internals, library
from modegan.ops.tensors import check_device

Gradients = Sequence[Tensor | None]

_REGISTRY = torch.library.Library("modegan", "FRAGMENT")
# Every argument is one of these, a tensor, or a list of tensors.
_OPTIONS = (bool, float, int, type(None), torch.SymBool, torch.SymFloat, torch.SymInt)


def tensors_in(args: Iterable[Any]) -> list[Tensor]:
    found = []
    for arg in args:
        if type(arg) is list:
            found += arg
        elif type(arg) not in _OPTIONS:
            found.append(arg)
    return found


def with_tensors(args: Iterable[Any], values: Iterable[Any]) -> list[Any]:
    """Returns args with `values` in the places of its tensors, or of their placeholders."""
    take = iter(values).__next__
    return [
        arg if type(arg) in _OPTIONS else [take() for _ in arg] if type(arg) is list else take()
        for arg in args
    ]


def vjp(function: Callable[..., Any], grads: Any, *args: Any) -> list[Tensor | None]:
    """The vector-Jacobian product of function(*args), in plain PyTorch and differentiable.

    `grads` belongs to the function's leading outputs. Each tensor in args gets one result.
    """
    tensors, grads = tensors_in(args), tensors_in([grads])

    def leading_outputs(*floats: Tensor) -> list[Tensor]:
        take = iter(floats).__next__
        inputs = [take() if t.is_floating_point() else t for t in tensors]
        result = function(*with_tensors(args, inputs))
        return tensors_in(result if isinstance(result, tuple) else [result])[: len(grads)]

    floats = [t for t in tensors if t.is_floating_point()]
    if internals.is_transformed(floats + grads):
        results = iter(torch.func.vjp(leading_outputs, *floats)[1](grads))
    else:  # torch.func refuses saved-tensor hooks, and in torch 2.11 it breaks compiled graphs.
        higher = torch.is_grad_enabled()
        with torch.enable_grad():
            # With a view for each use, a tensor that is passed twice gets separate gradients.
            floats = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in floats
            ]
            pairs = zip(leading_outputs(*floats), grads, strict=True)
        outputs, grads = zip(*[(y, g) for y, g in pairs if y.requires_grad], strict=True)
        results = iter(
            torch.autograd.grad(outputs, floats, grads, create_graph=higher, materialize_grads=True)
        )
    return [next(results) if t.is_floating_point() else None for t in tensors]


def _on_one_device(meta: Callable[..., Any], *args: Any) -> Any:
    """One meta tensor among real ones selects the meta kernel, whose result holds no values."""
    first, *others = tensors_in(args)
    for tensor in others:
        check_device("an argument", tensor, "the first", first)
    return meta(*args)


class Kernel:
    """The operator `torch.ops.modegan.<name>`, made differentiable.

    Args:
        reference: Computes the same in plain PyTorch, from the same arguments.
        meta: Returns empty tensors of the kernel's shapes, dtypes and strides.
        gradient: Called as gradient(needs, *output_grads, *args), with a flag for each tensor in
            args, and returns a gradient for each. By default the reference is differentiated.
        extra_output: The second output is only for the backward kernel, so the reference may leave
            it empty. It has no gradient, and `gradient` gets the output itself in that place.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        meta: Callable[..., Any],
        gradient: Callable[..., Gradients] | None = None,
        extra_output: bool = False,
    ) -> None:
        self.name, self.reference = name, reference
        self.gradient, self.extra_output = gradient, extra_output
        if library.LOADED:
            self.operator = getattr(torch.ops.modegan, name).default
            torch.library.register_fake(self.operator, partial(_on_one_device, meta), lib=_REGISTRY)
            _REGISTRY.impl(name, self, "Autograd")

    def __call__(self, *args: Any) -> Any:
        tensors = tensors_in(args)
        if internals.is_transformed(tensors) or any(map(internals.is_batched_grad, tensors)):
            return self.reference(*args)
        return self.record(args, tensors)

    def record(self, args: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return _Function.apply(self, args, *tensors)
        return self.run(args, tensors)

    def run(self, args: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
        # The arguments are cast already. Autocast must not cast again in a CUDA op's cuDNN calls.
        device = "cuda" if tensors and tensors[0].is_cuda else "cpu"
        if torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.run(args, tensors)
        try:
            with internals.below_autograd():
                return self.operator(*args)
        except RuntimeError as error:  # The stable ABI carries an exception's text, not its type.
            if str(error).startswith("CUDA out of memory"):
                raise torch.OutOfMemoryError(str(error)) from None
            if str(error).startswith("modegan: "):
                raise ValueError(str(error)) from None
            raise


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, args: tuple[Any, ...], *tensors: Tensor) -> Any:
        result = kernel.run(args, tensors)
        # Tensors are held by autograd alone, so that it can free, offload or recompute them.
        ctx.kernel, ctx.args = kernel, with_tensors(args, repeat(...))
        if kernel.extra_output:
            ctx.mark_non_differentiable(result[1])
            tensors += (result[1],)
        ctx.save_for_backward(*tensors)
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kernel, saved = ctx.kernel, ctx.saved_tensors
        args = with_tensors(ctx.args, saved)
        if kernel.gradient is None:
            return None, None, *vjp(kernel.reference, list(grads), *args)
        if kernel.extra_output:
            grads = grads[0], saved[-1]
        needs = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():  # A penalty asks for the input's gradient, not the weights'.
            needs = tuple(internals.is_needed(node) for node, _ in ctx.next_functions)
        return None, None, *kernel.gradient(needs, *grads, *args)
