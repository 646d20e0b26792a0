"""Compares a kernel and its first two derivatives with the reference."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from modegan.ops.autograd import Kernel, tensors_in, with_tensors

# examples(draw, batch_size) names some calls of a kernel, each as its arguments but the last, which
# is the layout. draw(*shape) returns random values that require a gradient.
Examples = Callable[[Callable[..., Tensor], int], dict[str, tuple[Any, ...]]]

# Relative errors in the 2-norm, against float64. Half types round at each step of a derivative.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def _sampler(seed: int) -> Callable[..., Tensor]:
    """Draws normal values from a private generator."""
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(
        shape, generator=generator, dtype=torch.float64, device="cpu", requires_grad=True
    )


def calls(examples: Examples, batch_size: int) -> Iterator[tuple[str, list[Any]]]:
    """Yields each example in both layouts."""
    for name, args in examples(_sampler(0), batch_size).items():
        yield name, [*args, False]
        yield f"{name}, channels-last", [*args, True]


def moved(args: list[Any], device: torch.device, dtype: torch.dtype) -> list[Any]:
    def move(x: Tensor) -> Tensor:
        layout = torch.channels_last if args[-1] and x.dim() == 4 else torch.contiguous_format
        y = x.detach().to(device, dtype if x.is_floating_point() else x.dtype, memory_format=layout)
        return y.requires_grad_(x.requires_grad)

    return with_tensors(args, map(move, tensors_in(args)))


def value(function: Callable[..., Any], args: list[Any]) -> tuple[Tensor, list[Tensor]]:
    """The first output, and the inputs that have gradients."""
    y = function(*args)
    return y[0] if isinstance(y, tuple) else y, [x for x in tensors_in(args) if x.requires_grad]


def _derivatives(function: Callable[..., Any], args: list[Any]) -> list[Tensor]:
    """The value, the gradients, and the gradients of those along a direction."""
    draw = _sampler(1)

    def direction(like: Tensor) -> Tensor:  # Rounded, so that it is the same in every type.
        return draw(*like.shape).detach().bfloat16().to(like)

    y, inputs = value(function, args)
    # A loss is scaled up, as in mixed-precision training, so that half gradients do not underflow.
    grad = (direction(y) if y.dim() else torch.full_like(y, 1024)).requires_grad_()
    first = torch.autograd.grad((y * grad).sum(), inputs, create_graph=True)
    along = torch.stack([(g * direction(g)).sum() for g in first]).sum()
    return [y, *first, *torch.autograd.grad(along, [*inputs, grad], materialize_grads=True)]


def error(kernel: Kernel, args: list[Any], device: torch.device, dtype: torch.dtype) -> float:
    """The worst relative error against the float64 reference on the CPU. NaN is the worst."""
    args = moved(args, device, dtype)
    wanted = _derivatives(kernel.reference, moved(args, torch.device("cpu"), torch.float64))
    pairs = zip(_derivatives(kernel, args), wanted, strict=True)
    errors = [(got.cpu() - want).norm() / want.norm().clamp_min(1e-3) for got, want in pairs]
    return torch.stack(errors).max().item()


def find_fault(
    kernel: Kernel, examples: Examples, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Describes the first small example that goes wrong. A lack of memory is raised instead.

    It runs in a new thread, which has none of the caller's grad mode, autocast, function and
    dispatch modes, or saved-tensor hooks.
    """
    # cuDNN may run float32 as TF32, which has the precision of float16.
    tolerance = TOLERANCES[torch.float16 if dtype == torch.float32 else dtype]
    faults: list[tuple[str, Exception]] = []

    def run() -> None:
        # The caller may be autograd's thread for this device, and it is waiting.
        with torch.autograd.set_multithreading_enabled(False):
            for name, args in calls(examples, 3):
                try:
                    if not (worst := error(kernel, args, device, dtype)) <= tolerance:
                        raise ArithmeticError(f"relative error {worst:.1e}, above {tolerance:.0e}")
                except Exception as fault:
                    return faults.append((name, fault))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    for name, fault in faults:
        if isinstance(fault, torch.OutOfMemoryError):
            raise fault
        return f"{name}, {dtype}: {fault}"
    return None
