"""The Gram matrix of a batch's minor modes: the pass over pixels in the MMM loss.

A group of k samples differs from its mean in k - 1 directions. Helmert's contrasts are an
orthonormal basis for them, so their Gram matrix has the nonzero eigenvalues of the minor modes'
own, at a quarter of the work for pairs.
"""

from typing import Any

import torch
from torch import Tensor

from modegan.ops.dispatch import Gradients, Op, pull_back
from modegan.ops.tensors import empty, flatten, is_channels_last, wide_dtype, widen


def reference(
    draws: list[Tensor], labels: Tensor | None, channels_last: bool
) -> tuple[Tensor, Tensor]:
    x = widen(flatten(torch.cat(draws)))
    order = torch.arange(len(x), device=x.device)
    groups = order % len(draws[0]) if labels is None else labels
    earlier = ((groups[:, None] == groups) & (order[:, None] > order)).to(x.dtype)
    k = earlier.sum(1, keepdim=True)
    weights = (k * (order[:, None] == order) - earlier) * (k * (k + 1)).clamp_min(1).rsqrt()
    skipped = _skipped(draws, labels)
    with torch.autocast(x.device.type, enabled=False):
        contrasts = weights[skipped:] @ (x - x[:1].detach())  # No offset left to cancel.
        return contrasts @ contrasts.T / x.shape[1], k[skipped:, 0] > 0


def _skipped(draws: list[Tensor], labels: Tensor | None) -> int:
    """How many leading samples are sure to be the first of their group."""
    return draws[0].shape[0] if labels is None else 1


def _fake(draws: list[Tensor], labels: Tensor | None, channels_last: bool) -> tuple[Tensor, Tensor]:
    x = draws[0]
    rows = len(draws) * x.shape[0] - _skipped(draws, labels)
    return x.new_empty(rows, rows, dtype=wide_dtype(x)), x.new_empty(rows, dtype=torch.bool)


def _gradient(needs: tuple[bool, ...], grad: Tensor, used: Tensor, *args: Any) -> Gradients:
    return [*_backward.differentiable(grad, *args), None][: len(needs)]


_backward = Op(
    "contrast_gram_backward",
    lambda grad, draws, *rest: pull_back(reference, grad, draws, *rest)[: len(draws)],
    lambda grad, draws, labels, channels_last: [empty(x, x.shape, channels_last) for x in draws],
)
_op = Op("contrast_gram", reference, _fake, _gradient, extra_output=True)


def contrast_gram(draws: list[Tensor], labels: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the Gram matrix, divided by the number of features, and which of its rows are used.

    Samples are grouped by `labels`, one for each sample of each draw, or else by their place in
    the batch. The first sample of a group has no contrast: its row is zero, or left out.
    """
    return _op(draws, labels, is_channels_last(draws[0]))
