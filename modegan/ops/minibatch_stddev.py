"""Minibatch standard deviation, plain and class-wise."""

from typing import Any

import torch
from torch import Tensor

from modegan.ops import ranks, tensors
from modegan.ops.dispatch import Op
from modegan.ops.second_order import twice_differentiable


def reference(
    x: Tensor, labels: Tensor | None, group_size: int, eps: float, channels_last: bool
) -> Tensor:
    n = x.shape[0]
    if labels is not None:
        ids = tensors.group_ids(labels)
    else:
        size = group_size or max(n, 1)
        ids = (torch.arange(n, device=x.device) // size).clamp_max(max(n // size - 1, 0))
    features = tensors.widen(x).flatten(1)
    variance = tensors.group_mean((features - tensors.group_mean(features, ids)).square(), ids)
    spread = (variance + eps).sqrt().mean(1).to(x.dtype)
    channel = spread.view(n, *[1] * (x.dim() - 1)).expand(n, 1, *x.shape[2:])
    if channels_last:
        return torch.cat([x.movedim(1, -1), channel.movedim(1, -1)], -1).movedim(-1, 1)
    return torch.cat([x, channel], 1)


def _examples(draw: Any, n: int) -> dict[str, tuple[Any, ...]]:
    x, labels = draw(4 * n, 32, 4, 4), torch.arange(4 * n, device="cpu") % 3
    return {"minibatch_stddev": (x, None, 5, 1e-8), "stddev by class": (x, labels, 0, 1e-8)}


_op = Op(twice_differentiable("minibatch_stddev", reference, new_channels=1), _examples)


def _split_classes(labels: Tensor, size: int) -> Tensor:
    """Returns a label for each run of `size` samples in a class, with no data-dependent shape."""
    ids, n = tensors.group_ids(labels), labels.shape[0]
    counts = torch.zeros_like(ids).scatter_add(0, ids, torch.ones_like(ids))
    start = (counts.cumsum(0) - counts)[ids]
    place = tensors.group_ids(ids * n + torch.arange(n, device=ids.device))  # In a stable sort.
    return start + ((place - start) // size).minimum((counts[ids] // size - 1).clamp_min(0))


def check_group_size(group_size: int | None) -> None:
    if group_size is not None and (not isinstance(group_size, int) or group_size < 1):
        raise ValueError(f"group_size must be a positive integer or None, got {group_size!r}")


def minibatch_stddev(
    x: Tensor,
    labels: Tensor | None = None,
    group_size: int | None = None,
    eps: float = 1e-8,
    *,
    across_ranks: bool = False,
) -> Tensor:
    """Appends a channel to x, (N, C, ...): the mean over features of sqrt(variance + eps).

    The variance is the biased one, within the sample's class. Without `labels` (N,), the batch is
    one class. `group_size` cuts each class into runs of that many samples, in the batch's order,
    and the last run also takes the remainder: 10 samples in fours are 4 and 6.
    With `across_ranks`, the batch is that of all ranks, each of which must make the call.

    >>> minibatch_stddev(torch.tensor([[0.0], [5.0], [2.0]]), torch.tensor([7, -1, 7]))[:, 1]
    tensor([1.0000e+00, 1.0000e-04, 1.0000e+00])
    """
    tensors.check_float("x", x, 2)
    tensors.check_eps(eps)
    check_group_size(group_size)
    if x.shape[1] == 0:
        raise ValueError(f"x needs at least one channel, got shape {tuple(x.shape)}")
    if labels is not None:
        labels = tensors.checked_labels("labels", labels, x)
    layout = tensors.is_channels_last(x)
    join = ranks.Joined(x) if across_ranks and ranks.several() else None
    if join is not None:
        x, labels = join(x), None if labels is None else join(labels)
    if labels is not None and group_size:
        labels = _split_classes(labels, group_size)
    y = _op(x, labels, group_size or 0, float(eps), layout)
    return y if join is None else y[join.own]
