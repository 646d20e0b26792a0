"""Ops that have kernels on the CPU alone, for the value and the first derivative."""

from collections.abc import Callable
from typing import Any

import torch

from modegan.ops.autograd import Gradients, Kernel, vjp
from modegan.ops.dispatch import Op


class CpuOp(Op):
    """The op `name`, for CPU tensors. The arguments are those of `Kernel`.

    It takes one tensor, or several of which the last holds labels.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        meta: Callable[..., Any],
        backward_meta: Callable[..., Any],
        extra_output: bool = False,
    ) -> None:
        def first(grad: torch.Tensor, *args: Any) -> Any:
            grads = vjp(reference, grad, *args[extra_output:])
            return tuple(g for g in grads if g is not None) if len(grads) > 1 else grads[0]

        def gradient(needs: tuple[bool, ...], *args: Any) -> Gradients:
            # A penalty will differentiate this gradient, so it needs the reference's graph anyway.
            grads = first(*args) if torch.is_grad_enabled() else backward(*args)
            return [*grads, None] if len(needs) > 1 else [grads]

        backward = Kernel(f"{name}_backward", first, backward_meta)
        self.kernel = Kernel(name, reference, meta, gradient, extra_output)
