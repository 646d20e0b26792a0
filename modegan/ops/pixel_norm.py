"""LeakyReLU + pixel norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.ops.dispatch import Op
from modegan.ops.second_order import twice_differentiable
from modegan.ops.tensors import check_eps, check_float, is_channels_last, widen


def reference(x: Tensor, eps: float, negative_slope: float, channels_last: bool) -> Tensor:
    a = widen(x) if negative_slope == 1 else F.leaky_relu(widen(x), negative_slope)
    return (a * torch.rsqrt(a.square().mean(1, keepdim=True) + eps)).to(x.dtype)


def _examples(draw: Any, n: int) -> dict[str, tuple[Any, ...]]:
    return {
        "pixel_norm": (draw(n, 160, 2, 4), 1e-8, 0.2),
        "pixel_norm, odd sizes": (draw(n, 19, 3, 5), 1e-8, 0.2),
    }


_op = Op(twice_differentiable("pixel_norm", reference, new_channels=0), _examples)


def pixel_norm(x: Tensor, eps: float = 1e-8, negative_slope: float | None = None) -> Tensor:
    """Returns x / sqrt(mean over channels of x^2 + eps), for x of shape (N, C, ...).

    With `negative_slope`, x first goes through a LeakyReLU, in the same pass.

    >>> pixel_norm(torch.tensor([[3.0, -3.0]]))
    tensor([[ 1., -1.]])
    """
    check_float("x", x, 2)
    check_eps(eps)
    slope = 1.0 if negative_slope is None else float(negative_slope)
    return _op(x, float(eps), slope, is_channels_last(x))
