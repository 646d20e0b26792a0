"""Derivatives of the ops that map one tensor to one tensor: pixel norm and minibatch stddev."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from modegan.ops.autograd import Gradients, Kernel, vjp
from modegan.ops.tensors import empty


def twice_differentiable(name: str, reference: Callable[..., Tensor], new_channels: int) -> Kernel:
    """Returns the kernel name(x, *options, channels_last), with kernels for two derivatives."""

    def like_x(x: Tensor, *options: Any) -> Tensor:
        return empty(x, x.shape, options[-1])

    def like_y(x: Tensor, *options: Any) -> Tensor:
        return empty(x, (x.shape[0], x.shape[1] + new_channels, *x.shape[2:]), options[-1])

    def first(grad: Tensor, *args: Any) -> Tensor | None:
        return vjp(reference, grad, *args)[0]

    def padded(needs: tuple[bool, ...], *grads: Tensor) -> Gradients:
        return [*grads, None][: len(needs)]  # Labels have no gradient.

    double_backward = Kernel(
        f"{name}_double_backward",
        lambda grad_grad, *args: tuple(vjp(first, grad_grad, *args)[:2]),
        lambda grad_grad, grad, *args: (like_y(*args), like_x(*args)),
    )
    backward = Kernel(
        f"{name}_backward",
        first,
        lambda grad, *args: like_x(*args),
        lambda needs, *args: padded(needs, *double_backward(*args)),
    )
    return Kernel(name, reference, like_y, lambda needs, *args: padded(needs, backward(*args)))
