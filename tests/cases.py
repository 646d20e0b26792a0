"""The table of cases that drives every op through the same checks. A new op costs one row."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import oracles
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modegan import build_info, functional, use_kernels
from modegan.ops import library

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = ["contiguous", "channels_last", "strided", "offset"]

# Errors are measured against the largest expected value. Half types may differ by their final
# rounding alone, which holds only if sums are kept wide.
TOLERANCE = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.bfloat16: 2**-8 + 2e-5,
    torch.float16: 2**-11 + 2e-5,
}


@dataclass
class Case:
    """call(f, *tensors) applies f, which is functional.<function> or its oracle."""

    name: str
    function: str
    kernel: str
    shapes: list
    call: Callable

    def __call__(self, *tensors):
        return self.call(getattr(functional, self.function), *tensors)

    def oracle(self, *tensors):
        return self.call(getattr(oracles, self.function), *tensors)

    def inputs(self, dtype=torch.float64, layout="contiguous"):
        return [laid_out(torch.randn(s).to(dtype), layout).requires_grad_() for s in self.shapes]


def laid_out(x, layout):
    if layout == "channels_last" and x.dim() > 2:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "strided":
        return torch.stack([x, x.neg()], -1)[..., 0]
    if layout == "offset":  # Dense, but not aligned to 16 bytes.
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    return x


def resize(name, x, weight, bias=True, **options):
    shapes = [x, weight, weight[:1]][: 2 + bias]
    return Case(
        f"resize_conv-{name}",
        "resize_conv2d",
        "resize_conv2d",
        shapes,
        lambda f, *t: f(*t, **options),
    )


def norm(name, x, **options):
    return Case(f"pixel_norm-{name}", "pixel_norm", "pixel_norm", [x], lambda f, x: f(x, **options))


def stddev(name, x, **options):
    return Case(
        f"stddev-{name}", "minibatch_stddev", "minibatch_stddev", [x], lambda f, x: f(x, **options)
    )


def seeking(name, x, m, **options):
    seeded = torch.Generator().manual_seed(m)
    latents = list(torch.randn(m, x[0], 5, generator=seeded, device="cpu"))
    return Case(
        f"mode_seeking-{name}",
        "mode_seeking_loss",
        "mode_seeking",
        [x] * m,
        lambda f, *fakes: f(
            list(fakes),
            [z.to(fakes[0].device, torch.promote_types(fakes[0].dtype, z.dtype)) for z in latents],
            **options,
        ),
    )


LABELS = torch.tensor([7, -2, 7, 2**40, -2, 7])

# Small enough for numerical derivatives.
SMALL = [
    resize("nearest", (2, 3, 3, 2), (2, 3, 3, 3)),
    resize("folded", (1, 2, 2, 2), (5, 2, 3, 3)),
    resize(
        "bilinear", (1, 2, 2, 3), (3, 2, 5, 3), bias=False, mode="bilinear", padding_mode="reflect"
    ),
    norm("plain", (3, 5)),
    norm("leaky", (2, 3, 2, 3), negative_slope=0.2),
    stddev("groups", (5, 2, 2, 3), group_size=2),
    stddev("classes", (6, 2, 3, 1), labels=LABELS, eps=1e-3),
    seeking("pooled", (3, 2, 2, 3), 2),
    seeking("each", (2, 2, 3, 1), 3, reduction="none"),
]

# Awkward sizes that cross the kernels' vectors, blocks, slabs, chunks and threads.
LARGE = [
    resize("wide", (3, 331, 4, 3), (71, 331, 3, 3)),
    resize("tall", (2, 9, 151, 29), (19, 9, 3, 3), mode="bilinear"),
    resize("to_rgb", (1, 18, 7, 129), (3, 18, 5, 5), padding_mode="replicate"),
    resize(
        "thrice",
        (5, 33, 9, 11),
        (34, 33, 3, 1),
        scale_factor=3,
        mode="bilinear",
        align_corners=True,
    ),
    resize("packed", (2, 16, 5, 6), (8, 16, 3, 3), padding_mode="reflect"),
    resize("narrow", (3, 40, 17, 31), (3, 40, 3, 3), mode="bilinear", padding_mode="reflect"),
    resize("winograd", (3, 131, 11, 9), (133, 131, 3, 3)),
    resize("winograd_5x5", (1, 19, 23, 37), (17, 19, 5, 5), bias=False),
    resize("winograd_same_size", (9, 33, 5, 7), (40, 33, 3, 3), scale_factor=1),
    norm("packed", (3, 264, 2, 4)),
    norm("long", (2, 4104)),
    stddev("packed", (70, 5, 4, 8), labels=torch.arange(70) % 9),
    seeking("packed", (2, 3, 80, 72), 2),
    norm("deep", (3, 129, 17, 19), negative_slope=0.2),
    norm("broad", (2, 5, 33, 67)),
    stddev("deep", (6, 531, 3, 5), labels=LABELS),
    stddev("batch", (37, 17, 9, 7)),
    seeking("large", (5, 3, 41, 47), 4),
]


@contextlib.contextmanager
def reference_only():
    before = use_kernels(False)
    try:
        yield
    finally:
        use_kernels(before)


@contextlib.contextmanager
def instruction_set(name):
    before = build_info().cpu
    library.limit_instruction_set(name)
    try:
        if build_info().cpu != name:
            pytest.skip(f"this processor has no {name}")
        yield
    finally:
        library.limit_instruction_set(before)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def assert_near(got, want, tolerance, scale=0.0):
    assert got.shape == want.shape
    error, size = (got.double() - want).abs().max(), max(want.abs().max(), scale)
    # Numbers that small are subnormal, and rounded to a fixed step.
    step = torch.finfo(got.dtype).smallest_normal * torch.finfo(got.dtype).eps
    assert error <= tolerance * size + step, f"error {error:.3g} on values up to {size:.3g}"


def tolerance(case, dtype, path):
    """A resize-conv made of several steps, as PyTorch's own is, rounds half types between them."""
    in_steps = case.kernel == "resize_conv2d" and path in ("reference", "emulator", "kernels")
    return TOLERANCE[dtype] * (4 if in_steps and dtype.itemsize == 2 else 1)


def assert_matches_oracle(case, inputs, path=None, grad_layout="contiguous", scale=0.0):
    """Compares values and gradients with the oracle's, which are computed in float64."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    got, want = case(*inputs), case.oracle(*wide)
    assert_near(got, want, tolerance(case, got.dtype, path), scale=1.0 if got.dim() == 0 else scale)
    grad = laid_out(torch.randn(got.shape).to(got.dtype), grad_layout)
    pairs = torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, wide, grad.double())
    for x, ours, theirs in zip(inputs, *pairs, strict=True):
        assert ours.dtype == x.dtype
        assert_near(ours, theirs, tolerance(case, x.dtype, path), scale)


class Calls(TorchDispatchMode):
    """Records the library's ops as they reach the dispatcher."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "modegan":
            self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


def derivatives(function, inputs, order):
    """The output, then the gradients of a fixed nonlinear function of each stage."""
    stages = [[function(*inputs)]]
    for step in range(order):
        total = sum(
            (x.flatten().double() + torch.arange(x.numel())).sin().sum() for x in stages[-1]
        )
        stages.append(
            torch.autograd.grad(
                total, inputs, create_graph=step < order - 1, materialize_grads=True
            )
        )
    return [x for stage in stages for x in stage]
