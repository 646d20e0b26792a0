"""`modegan check`: this installation's kernels against their references, on each device here."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from modegan import build_info, functional
from modegan.ops.dispatch import reference_only
from modegan.ops.library import missing_kernels
from modegan.timing import race

Function = Callable[..., Tensor]

# Relative errors in the 2-norm, against float64. Half types round at each step of a derivative.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def _labelled(function: Function) -> Function:
    return lambda x: function(x, torch.arange(len(x), device=x.device) % 5)


_FEATURES, _IMAGES = (8, 32, 12, 12), (16, 3, 32, 32)
CASES: dict[str, tuple[Function, list[tuple[int, ...]]]] = {
    "resize_conv2d nearest": (functional.resize_conv2d, [_FEATURES, (24, 32, 3, 3), (24,)]),
    "resize_conv2d bilinear": (
        partial(functional.resize_conv2d, mode="bilinear"),
        [_FEATURES, (24, 32, 3, 3), (24,)],
    ),
    "resize_conv2d to RGB": (functional.resize_conv2d, [_FEATURES, (3, 32, 3, 3), (3,)]),
    "pixel_norm": (partial(functional.pixel_norm, negative_slope=0.2), [_FEATURES]),
    "minibatch_stddev": (_labelled(functional.minibatch_stddev), [(32, 128, 4, 4)]),
    "mode_seeking_loss": (
        lambda *x: functional.mode_seeking_loss(x, [d.detach()[:, 0].flip(0) for d in x]),
        [_IMAGES] * 2,
    ),
}


def _pattern(like: Tensor) -> Tensor:
    """Random values that every type holds exactly, the same for each tensor of a shape."""
    values = torch.randint(
        1, 17, like.shape, generator=torch.Generator().manual_seed(1), device="cpu"
    )
    return (values / 4 - 2.125).to(like)


def _derivatives(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The value, the gradients, and those of the gradients along a direction."""
    y = function(*inputs)
    # A loss is scaled up, as in mixed-precision training, so that half gradients do not underflow.
    grad = (_pattern(y) if y.dim() else torch.full_like(y, 1024)).requires_grad_()
    first = torch.autograd.grad(y, inputs, grad, create_graph=True)
    along = torch.stack([(g * _pattern(g).roll(i)).sum() for i, g in enumerate(first)]).sum()
    return [y, *first, *torch.autograd.grad(along, [*inputs, grad], materialize_grads=True)]


def _error(function: Function, inputs: Sequence[Tensor]) -> float:
    """The worst relative error. NaN is the worst of all."""
    with reference_only():
        wanted = _derivatives(
            function, [x.detach().cpu().double().requires_grad_() for x in inputs]
        )
    pairs = zip(_derivatives(function, inputs), wanted, strict=True)
    errors = [(got.cpu() - want).norm() / want.norm().clamp_min(1e-3) for got, want in pairs]
    return torch.stack(errors).max().item()


def _times(function: Function, inputs: Sequence[Tensor]) -> dict[str, float]:
    grad = torch.ones_like(function(*inputs))

    def step() -> None:
        torch.autograd.grad(function(*inputs), inputs, grad)

    return race({"kernel": step, "reference": reference_only()(step)}, grad.device, 0)


def check() -> bool:
    """Prints the build and a table for each device, and returns whether everything agreed."""
    print(f"torch {torch.__version__}, {build_info()}")
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    names = "".join(f"{str(dtype).removeprefix('torch.'):>10}" for dtype in TOLERANCES)
    generator, mismatches = torch.Generator().manual_seed(0), 0
    unchecked = []
    for device in devices:
        if missing := missing_kernels(torch.device(device)):  # The reference would meet itself.
            print(f"\n{device} runs the reference: modegan was installed without {missing}.")
            unchecked.append(device)
            continue
        print(f"\n{device:24}{names}{'kernel':>11}{'reference':>11}")
        for name, (function, shapes) in CASES.items():
            values = [torch.randn(shape, generator=generator, device="cpu") / 2 for shape in shapes]
            row = f"{name:24}"
            for dtype, tolerance in TOLERANCES.items():
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                    errors = [
                        _error(function, _inputs(values, device, dtype, last))
                        for last in (False, True)
                    ]
                error = torch.tensor(errors).max().item()
                mismatches += not error <= tolerance
                row += f"{error:9.0e}{' ' if error <= tolerance else '!'}"
            times = _times(function, _inputs(values, device, torch.float32, False))
            print(
                row + "".join(f"{seconds * 1e3:8.2f} ms" for seconds in times.values()), flush=True
            )
    print("\nErrors are the worst of the value and two derivatives, in both layouts.")
    print("Times are forward plus backward in float32.")
    if mismatches:
        print(f"{mismatches} mismatches, marked with !")
    elif unchecked:
        print(f"Nothing was checked on {', '.join(unchecked)}.")
    else:
        print("All ops agree with their references.")
    return not mismatches


def _inputs(values: list[Tensor], device: str, dtype: torch.dtype, last: bool) -> list[Tensor]:
    if last:
        values = [
            x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in values
        ]
    return [x.to(device, dtype, copy=True).requires_grad_() for x in values]
