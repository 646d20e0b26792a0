"""The kernel distance between two sets of features."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from modegan.metrics.checks import Array, as_pair, check_count
from modegan.metrics.numerics import fast_dtype, metric, spans
from modegan.metrics.ordering import order_of


class Estimate(NamedTuple):
    """The mean and standard deviation of a score over subsets of the samples."""

    mean: float
    std: float

    @classmethod
    def over(cls, scores: Tensor) -> "Estimate":
        return cls(float(scores.mean()), float(scores.std(correction=0)))


@metric
def kid(
    real: Array, fake: Array, *, subsets: int = 100, subset_size: int = 1000, seed: int = 0
) -> Estimate:
    """The unbiased squared MMD with the kernel (x.y / d + 1)^3, over seeded subsets.

    Close sets can score slightly below zero. Subsets shrink to the smaller set's size. Since they
    then cannot vary, `.std` comes from subsets of half that size, and is NaN under 4 samples.

    >>> kid(torch.zeros(4, 1), torch.ones(4, 1))
    Estimate(mean=7.0, std=0.0)
    """
    check_count("subsets", subsets)
    check_count("subset_size", subset_size, 2)
    x, y = as_pair(real, fake, 2)
    fewer = min(len(x), len(y))
    estimate = _over_subsets(x, y, subsets, min(subset_size, fewer), seed)
    if subset_size < fewer:
        return estimate
    std = _over_subsets(x, y, subsets, fewer // 2, seed).std if fewer >= 4 else math.nan
    return Estimate(estimate.mean, std)


def _over_subsets(x: Tensor, y: Tensor, subsets: int, size: int, seed: int) -> Estimate:
    random = np.random.RandomState(seed)
    subsets = 1 if size == len(x) == len(y) else subsets
    draws = [[random.choice(len(s), size, replace=False) for s in (x, y)] for _ in range(subsets)]
    picks = torch.from_numpy(np.array(draws)).to(x.device)
    orders, dtype = (order_of(x), order_of(y)), fast_dtype(x, y)
    sets = list(zip((x, y), orders, picks.unbind(1), strict=True))

    # Subsets of small sets share most of their pairs, so one kernel matrix serves them all.
    if (len(x) + len(y)) ** 2 * (1 + subsets / x.shape[1]) < subsets * (2 * size) ** 2:
        chosen = [s.new_zeros(len(s), subsets, dtype=dtype).scatter_(0, p.T, 1) for s, _, p in sets]
        scores = _discrepancies(*(s[order].to(dtype) for s, order, _ in sets), *chosen)
    else:
        ones = x.new_ones(size, 1, dtype=dtype)
        parts = (
            [s.index_select(0, order[p[i]]).to(dtype) for s, order, p in sets]
            for i in range(subsets)
        )
        scores = torch.cat([_discrepancies(a, b, ones, ones) for a, b in parts])
    return Estimate.over(scores)


def _discrepancies(x: Tensor, y: Tensor, in_x: Tensor, in_y: Tensor) -> Tensor:
    """The squared MMD of each subset. in_x and in_y have a column of 0s and 1s for each."""
    size = float(in_x[:, 0].sum())
    # MMD ignores a constant in the kernel. Subtracting its typical value reduces rounding.
    typical = float(x.mean(0) @ y.mean(0) / x.shape[1] + 1) ** 3

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b.T).div_(a.shape[1]).add_(1).pow_(3).sub_(typical)

    def total(left: Tensor, values: Tensor, right: Tensor) -> Tensor:
        return (left * (values @ right)).sum(0, dtype=torch.float64)

    scores = x.new_zeros(in_x.shape[1], dtype=torch.float64)
    for rows in spans(len(x), 1024):
        scores -= 2 * total(in_x[rows], kernel(x[rows], y), in_y) / size**2
    for s, chosen in (x, in_x), (y, in_y):
        for rows in spans(len(s), min(len(s) // 8 + 64, 1024)):
            above = kernel(s[rows], s[rows.start :]).triu_(1)
            scores += 2 * total(chosen[rows], above, chosen[rows.start :]) / (size * (size - 1))
    return scores
