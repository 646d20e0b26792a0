"""Seeded k-means: greedy k-means++ on a subsample, then Lloyd's steps on everything."""

import math

import numpy as np
import torch
from torch import Tensor

_MOST_STEPS = 300
_TOLERANCE = 2e-5  # Steps end once they take less than this share off the squared error.


def kmeans(x: Tensor, count: int, random: "np.random.RandomState") -> Tensor:
    """Returns `count` centres for samples x, which should have a mean near zero."""
    pool = x[random.permutation(len(x))[: max(1024, 8 * count)]]
    centres = pool[_seeds(pool, count, random)]
    sums, sizes = torch.zeros_like(centres, dtype=torch.float64), x.new_zeros(count).double()
    owners = x.new_full((len(x),), -1, dtype=torch.int64)
    total, before = float(torch.linalg.vector_norm(x, dim=1).double().square().sum()), math.inf
    scores, stale = x.new_empty(count, len(x)), torch.arange(count, device=x.device)
    for _ in range(_MOST_STEPS):
        # Late steps move few samples, so only what they touch is computed again.
        scores[stale] = _scores(x, centres[stale])
        least, nearest = scores.min(0)
        moved = (nearest != owners).nonzero()[:, 0]
        for part in moved.split(4096):
            bins = torch.arange(count, device=x.device)[:, None]
            flow = (nearest[part] == bins).to(x.dtype) - (owners[part] == bins).to(x.dtype)
            sums += flow @ x.index_select(0, part)
            sizes += flow.sum(1)
        stale = torch.cat([nearest[moved], owners[moved]]).unique()
        stale = stale[(stale >= 0) & (sizes[stale] > 0)]
        centres[stale] = (sums[stale] / sizes[stale, None]).to(x.dtype)
        owners, error = nearest, total + float(least.double().sum())
        if not len(moved) or before - error <= _TOLERANCE * error:
            break
        before = error
    return centres


def nearest_centre(x: Tensor, centres: Tensor) -> Tensor:
    return _scores(x, centres).min(0).indices


def _scores(x: Tensor, centres: Tensor) -> Tensor:
    """(centres, samples) squared distances, less each sample's own squared norm."""
    return torch.addmm(centres.square().sum(1, keepdim=True), centres, x.T, alpha=-2)


def _seeds(x: Tensor, count: int, random: "np.random.RandomState") -> list[int]:
    """Picks each seed as the best of a few, drawn by their squared distance from earlier seeds."""
    distances = (_scores(x, x) + x.square().sum(1)).clamp_min_(0).cpu().numpy()
    seeds, trials = [0], 2 + int(math.log(count))
    nearest = distances[0]
    for _ in range(count - 1):
        weights = nearest.cumsum(dtype=np.float64)
        drawn = weights.searchsorted(random.uniform(size=trials) * weights[-1])
        outcomes = np.minimum(nearest, distances[drawn])
        best = outcomes.sum(1).argmin()
        seeds.append(int(drawn[best]))
        nearest = outcomes[best]
    return seeds
