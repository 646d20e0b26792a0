"""Attention among an image's pixels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.ops import tracing
from modegan.ops.autograd import vjp
from modegan.ops.cpu_only import CpuOp
from modegan.ops.tensors import empty, is_channels_last


def reference(x: Tensor, keys: int, channels_last: bool = False) -> Tensor:
    query, key, value = _parts(x, keys)
    return _as_image(torch.bmm(torch.bmm(query, key.mT).softmax(-1), value), x)


def _parts(x: Tensor, keys: int) -> tuple[Tensor, ...]:
    return x.flatten(2).mT.split([keys, keys, x.shape[1] - 2 * keys], 2)


def _as_image(rows: Tensor, x: Tensor) -> Tensor:
    return rows.mT.unflatten(2, x.shape[2:])


def fused(x: Tensor, keys: int) -> Tensor:
    """Through PyTorch's fused attention, which wants rows of a multiple of 8 features."""
    parts = [F.pad(p, (0, -p.shape[2] % 8)).contiguous()[:, None] for p in _parts(x, keys)]
    rows = F.scaled_dot_product_attention(parts[0], parts[1], parts[2], scale=1.0)
    y = _as_image(rows[:, 0, :, : x.shape[1] - 2 * keys], x)
    return y if torch.compiler.is_compiling() else _TwiceDifferentiable.apply(y, x, keys)


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes y on. The fused backward has no derivative, so a penalty's gradient goes around it."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, keys: int) -> Tensor:
        ctx.keys = keys
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad, None, None
        return None, *vjp(reference, grad, *ctx.saved_tensors, ctx.keys), None


def _meta(x: Tensor, keys: int, channels_last: bool) -> Tensor:
    if x.dim() != 4 or not 0 < 2 * keys < x.shape[1]:
        wanted = f"(batch, more than 2 x {keys}, height, width)"
        raise ValueError(f"x must have shape {wanted}, got {tuple(x.shape)}")
    return empty(x, (x.shape[0], x.shape[1] - 2 * keys, *x.shape[2:]), channels_last)


_op = CpuOp(
    "attention",
    reference,
    _meta,
    lambda grad, x, keys, layout: empty(x, x.shape, layout),
)


def attention(x: Tensor, keys: int) -> Tensor:
    """Returns softmax(query . key) value, over the pixels of x, which is (N, C, H, W).

    The channels of x are `keys` of the query, as many of the key, and then those of the value.
    """
    if x.is_cpu:
        return _op(x, keys, is_channels_last(x))
    return (fused if x.is_cuda and x.numel() and tracing.are_plain([x]) else reference)(x, keys)
