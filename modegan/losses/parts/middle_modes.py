"""Middle modes: the mean of each class, and the clusters of the data, which are called bins.

Samples are rows here, and `classes` are rows of a table, from 0 to `size`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.losses.parts.hinge import TINY, averaged, beyond_chance, hinge, with_gradient
from modegan.losses.parts.memory import Recall
from modegan.losses.parts.product import product

BINS = 64
_PRICE_RATE = 0.16  # At a shortfall of every sample, in mean squared distances to the centres.
_SIGNIFICANT = 2.5  # Standard errors by which a bin must be short.
_REACH = 2  # A fake is a stray beyond this many radii of a bin.


def offset(
    recall: Recall, x: Tensor, classes: Tensor, y: Tensor, real_classes: Tensor, size: int
) -> Tensor:
    """The squared distance between the two sides' class means, over the variance within a class."""

    def moments(rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        counts = rows.new_zeros(size).index_add_(0, ids, rows.new_ones(ids.shape))
        sums = rows.new_zeros(size, rows.shape[1]).index_add_(0, ids, rows)
        means, free = sums / counts.clamp_min(1)[:, None], (counts - 1).relu().sum()
        energy = F.mse_loss(rows, means.index_select(0, ids), reduction="sum")
        return counts, means, energy / free.clamp_min(1), free

    n, means, variance, free = moments(x, classes)
    m, wanted, real_variance, real_free = moments(y, real_classes)
    weights = n * m / (n + m).clamp_min(1)
    distance = weights @ (means - wanted).square().sum(1)
    by_chance = weights @ (variance / n.clamp_min(1) + real_variance / m.clamp_min(1))
    unit = weights.sum() * real_variance + 1e-4 * (distance + by_chance) + TINY
    count = torch.minimum(torch.minimum(free, real_free), weights.sum())
    gap = ((distance - by_chance) / unit).asinh() / 2
    return beyond_chance(recall, "offset", gap, count)


def bins(
    recall: Recall,
    x: Tensor,
    classes: Tensor,
    y: Tensor,
    real_classes: Tensor,
    size: int,
    units: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns the share of the data whose bins lack fakes, and how far the fakes stray from bins.

    The first gets its gradient from semi-discrete optimal transport. Each class has a price for
    each bin, and a fake is sent to the bin of least squared distance minus price. Prices move until
    the bins are sent their real shares, and a fake is pulled if it is sent away from its own bin.
    """
    n = x.shape[0]
    centres, masses = recall("centres", BINS, x.shape[1]) / units, recall("masses", BINS)
    ready = (masses.min() > 0).to(x.dtype)

    origin = y.mean(0)  # Distances from a matrix product are exact only near the origin.
    rows = torch.cat([x.detach(), y, centres]).sub_(origin)
    norms = torch.linalg.vector_norm(rows, dim=1).square()
    costs = (norms[:, None] + norms[-BINS:]).sub_(product(rows, rows[-BINS:]), alpha=2).relu_()
    costs, between = costs[:-BINS], costs[-BINS:]
    least, nearest = costs.min(1)
    own, real_bins, real_costs = nearest[:n], nearest[n:], least[n:]
    prices = recall("prices", size, BINS)
    sent = (costs[:n] - prices[classes]).argmin(1)

    places = torch.cat([classes, size + real_classes, 2 * size + classes]) * BINS
    places = places + torch.cat([nearest, sent])
    tallies = x.new_zeros(3 * size * BINS).index_add_(0, places, x.new_ones(places.shape))
    counts, supply = tallies.view(3, size, BINS)[:2], tallies.view(3, size, BINS)[2]
    counts = counts.add(recall("counts", 2, size, BINS), alpha=1 - min(n, 64) / 6400)
    totals = counts.sum(2, keepdim=True).clamp_min(1e-6)
    have, wanted = counts / totals
    # The variance of a count that decays is half its mean.
    errors = (counts.sum(0) / totals.prod(0) / 2).sqrt()
    missing = ((wanted - have - _SIGNIFICANT * errors).relu() * totals[0]).sum() / totals[0].sum()

    scale = costs[n:].mean(0) @ masses / masses.sum().clamp_min(1)
    supply = supply * (totals[1] > 0.5)
    demand = wanted * supply.sum(1, keepdim=True)
    prices = prices + (demand - supply) * (scale * (_PRICE_RATE / max(n, 64)))

    floor = eps**4 * scale + TINY
    radius = real_costs.mean() + floor  # A bin's, squared.
    squares = (x - centres[torch.stack([own, sent])]).square().sum(2)
    to_own, to_sent = (squares + radius).sqrt().mean(1)
    # Where bins overlap, as in photos, a small shortfall is no lost mode, and counts for less.
    gate = (missing / (0.02 + radius / (scale + radius))).clamp_max(1)
    starved = gate * with_gradient(missing, (to_sent - to_own) / to_own.detach())
    # Within reach of a bin nothing is pulled, so that a cluster keeps its own spread.
    ours, theirs = (d.clamp_min(_REACH**2 * radius).sqrt().mean() for d in (squares[0], real_costs))
    gap = (ours / theirs).log()
    strays = with_gradient(averaged(recall, "strays", gap, n * ready)[0], gap)

    apart = between.topk(2, largest=False).values[:, 1] + floor
    centres, survives = _k_means(recall, centres, y, real_bins, real_costs + floor, apart)
    recall.keep("centres", centres * units)
    recall.keep("counts", counts * survives), recall.keep("prices", prices * survives)
    return ready * starved, ready * hinge(strays, 0.05)


def _k_means(
    recall: Recall, centres: Tensor, y: Tensor, nearest: Tensor, costs: Tensor, apart: Tensor
) -> tuple[Tensor, Tensor]:
    """One online step. Returns the centres, and which bins go on as themselves.

    The bin that would be missed least, by its mass and the squared distance to its neighbour, may
    start afresh at the sample that is served worst. That also seeds the bins, one at each call.
    """
    masses = (0.999 * recall("masses", BINS)).index_add(0, nearest, y.new_ones(nearest.shape))
    centres = centres.index_add(0, nearest, (y - centres[nearest]) / masses[nearest, None])
    worth, mean, (cost, worst) = masses * apart, masses.mean(), costs.max(0, keepdim=True)
    afresh = (torch.arange(BINS, device=y.device) == worth.argmin()) & (worth < 0.005 * mean * cost)
    recall.keep("masses", torch.where(afresh, 0.1 * mean + 1, masses))
    return torch.where(afresh[:, None], y[worst], centres), ~afresh
