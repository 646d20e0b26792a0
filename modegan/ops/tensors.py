"""Checks, layouts and groups that the ops share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MOST_DRAWS = 64  # The kernels take this many. More run in the reference.
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_float(name: str, x: Tensor, least_rank: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {x.dtype}")
    if x.dim() < least_rank:
        raise ValueError(f"{name} needs {least_rank} or more dimensions, got {tuple(x.shape)}")


def check_alike(name: str, x: Tensor, like_name: str, like: Tensor) -> None:
    if x.dtype != like.dtype:
        raise TypeError(f"{name} is {x.dtype}, but {like_name} is {like.dtype}")
    check_device(name, x, like_name, like)


def check_device(name: str, x: Tensor, like_name: str, like: Tensor) -> None:
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device}, but {like_name} is on {like.device}")


def check_draws(name: str, draws: Sequence[Tensor]) -> None:
    """Checks that draws are tensors (n, ...) with one shape, dtype and device."""
    first = draws[0]
    check_float(name, first, 1)
    shape = first.shape
    if 0 in shape and 0 in shape[1:]:
        raise ValueError(f"samples of {name} are empty: got shape {tuple(shape)}")
    for draw in draws[1:]:
        check_float(name, draw, 1)
        check_alike(name, draw, "its first draw", first)
        if draw.shape != shape:
            raise ValueError(
                f"draws of {name} must have one shape, got {tuple(shape)} and {tuple(draw.shape)}"
            )


def check_eps(eps: float) -> None:
    if not eps > 0:
        raise ValueError(f"eps must be positive, got {eps}")


def checked_labels(name: str, labels: Tensor, x: Tensor) -> Tensor:
    """Returns one int64 label for each sample of x, on x's device."""
    if not isinstance(labels, Tensor):
        raise TypeError(f"{name} must be a tensor of integers, got {type(labels).__name__}")
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"{name} must be integers, got {labels.dtype}")
    if labels.shape != x.shape[:1]:
        raise ValueError(f"{name} must have shape ({x.shape[0]},), got {tuple(labels.shape)}")
    if not labels.is_cpu:
        check_device(name, labels, "the batch", x)
    return labels.to(x.device, torch.int64)


def is_float32(x: Tensor) -> bool:
    """Whether x is float32, and autocast leaves it so."""
    return x.dtype == torch.float32 and (x.is_meta or not torch.is_autocast_enabled(x.device.type))


def wide_dtype(x: Tensor) -> torch.dtype:
    """The accumulation dtype for x."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x))


def flatten(x: Tensor) -> Tensor:
    """Returns (n, features), for samples of any rank, scalars included."""
    return x.flatten(1) if x.dim() > 1 else x[:, None]


def is_channels_last(x: Tensor) -> bool:
    """Whether channels are the innermost of x's dimensions, be x dense or a slice."""
    return x.dim() > 2 and x.stride(1) == 1 and x.shape[1] > 1 and math.prod(x.shape[2:]) > 1


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """Allocates as the kernels do."""
    order = [0, *range(2, len(shape)), 1] if channels_last and len(shape) > 2 else range(len(shape))
    return torch.empty_permuted(shape, list(order), dtype=like.dtype, device=like.device)


def group_ids(labels: Tensor) -> Tensor:
    """Numbers the distinct labels 0, 1, ... in ascending order, with no data-dependent shape."""
    ordered, order = labels.sort()
    # A slice of n - 1 labels would keep an exported graph from taking a batch of 2.
    before = (torch.arange(labels.shape[0], device=labels.device) - 1).clamp_min(0)
    steps = (ordered != ordered[before]).long()
    return torch.zeros_like(labels).scatter(0, order, steps.cumsum(0))


def group_sizes(ids: Tensor) -> Tensor:
    """Gives each sample the number of samples that have its id."""
    return torch.zeros_like(ids).scatter_add(0, ids, torch.ones_like(ids))[ids]


def group_mean(x: Tensor, ids: Tensor) -> Tensor:
    """Gives each row of x, (n, features), the mean of the rows that have its id."""
    sums = torch.zeros_like(x).index_add(0, ids, x)
    return sums.index_select(0, ids) / group_sizes(ids)[:, None]
