"""Batch norm in training, with a weight and a bias for each class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.ops.cpu_only import CpuOp
from modegan.ops.tensors import empty, is_channels_last, wide_dtype, widen


def reference(
    x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, eps: float, channels_last: bool
) -> tuple[Tensor, Tensor]:
    y, mean, inverse = torch.native_batch_norm(widen(x), None, None, None, None, True, 0.0, eps)
    weight, bias = (F.embedding(labels, table)[..., None, None] for table in (weight, bias))
    variance = (inverse.pow(-2) - eps).clamp_min(0)
    return (y * weight + bias).to(x.dtype), torch.stack([mean, variance]).detach()


_op = CpuOp(
    "class_batch_norm",
    reference,
    lambda x, weight, *args: (empty(x, x.shape, args[-1]), weight.new_empty(2, x.shape[1])),
    lambda grad, moments, *args: tuple(empty(t, t.shape, args[-1]) for t in args[:3]),
    extra_output=True,
)


def class_batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Takes x (N, C, H, W) on the CPU, a weight and a bias (classes, C), and int64 labels (N,).

    Returns y, and the batch's mean and biased variance as (2, C).
    """
    dtype = wide_dtype(x)
    return _op(x, weight.to(dtype), bias.to(dtype), labels, float(eps), is_channels_last(x))
