"""NDB and JSD: how differently two sets fill the clusters of the real one."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.special import entr

from modegan.metrics import samples
from modegan.metrics.kmeans import kmeans, nearest_centre
from modegan.metrics.samples import Array, metric, spans

MOST_BINS = 2500  # Seeding keeps a matrix of (8 bins)^2 distances.


@dataclass(frozen=True)
class NDB:
    """`ndb` of the `bins` bins hold significantly different shares. `jsd` is in nats.

    The counts that were tested and their z-scores, positive where fakes are too many, have an entry
    for each bin. `real_bins` and `fake_bins` give the bin of every sample.
    """

    ndb: int
    jsd: float
    bins: int
    real_counts: Tensor = field(compare=False, repr=False)
    fake_counts: Tensor = field(compare=False, repr=False)
    z_scores: Tensor = field(compare=False, repr=False)
    real_bins: Tensor = field(compare=False, repr=False)
    fake_bins: Tensor = field(compare=False, repr=False)


def check_bins(bins: int) -> None:
    samples.check_count("bins", bins)
    if bins > MOST_BINS:
        raise ValueError(f"bins must be at most {MOST_BINS}, got {bins}")


def default_bins(real_count: int) -> int:
    return max(2, min(100, real_count // 20))


@metric
def ndb(
    real: Array,
    fake: Array,
    bins: int | None = None,
    *,
    protocol: str = "calibrated",
    whiten: bool = False,
    significance: float = 0.05,
    seed: int = 0,
) -> NDB:
    """The number of statistically different bins (Richardson and Weiss, 2018).

    k-means cuts the real samples into bins: by default one for 20 samples, and 100 at most. Each
    bin gets a two-sided pooled z-test. The "published" protocol counts the samples that it fitted,
    which sit in their bins better than any new sample can, so a perfect generator fails many bins.
    The "calibrated" one fits one half and counts the other, and fails `significance` of them.

    >>> real = torch.tensor([[0.0], [10.0]]).repeat(50, 1)
    >>> ndb(real, real, bins=2).ndb, ndb(real, torch.zeros(100, 1), bins=2).ndb
    (0, 2)
    """
    if protocol not in ("calibrated", "published"):
        raise ValueError(f"protocol must be 'calibrated' or 'published', got {protocol!r}")
    if not 0 < significance < 1:
        raise ValueError(f"significance must be between 0 and 1, got {significance}")
    if bins is not None:
        check_bins(bins)
    calibrated = protocol == "calibrated"
    x, y = samples.as_pair(real, fake, (bins or 2) * (2 if calibrated else 1), 1)
    bins, random = bins or default_bins(len(x)), np.random.RandomState(seed)

    real_keys, fake_keys = samples.keys(x), samples.keys(y)
    fitted = counted = real_keys.argsort()[random.permutation(len(x))]
    tested = np.ones(len(y), bool)
    if calibrated:
        fitted, counted = np.array_split(fitted, 2)
        # A fake that is a fitted sample is not a new one either.
        new = ~np.isin(fake_keys, np.setdiff1d(real_keys[fitted], real_keys[counted]))
        tested = new if new.any() else tested

    dtype = samples.fast_dtype(x, y)
    points = x.index_select(0, torch.from_numpy(fitted).to(x.device)).to(dtype)
    centre = samples.mean_of(points).to(dtype)
    deviations = points.std(0) if whiten else torch.ones_like(centre)
    scale = torch.where(deviations > 0, 1 / deviations, 0)
    centres = kmeans(points.sub_(centre).mul_(scale), bins, random)

    def bins_of(s: Tensor, keys: np.ndarray) -> Tensor:
        order = torch.from_numpy(keys.argsort()).to(s.device)
        found = torch.empty_like(order, device="cpu")
        for rows in spans(len(s), 1024):
            part = s.index_select(0, order[rows]).to(dtype).sub_(centre).mul_(scale)
            found[order[rows].cpu()] = nearest_centre(part, centres).cpu()
        return found

    real_bins, fake_bins = bins_of(x, real_keys), bins_of(y, fake_keys)
    a, b = (s.bincount(minlength=bins) for s in (real_bins[counted], fake_bins[tested]))
    n, m = int(a.sum()), int(b.sum())
    p, q, pooled = a.double() / n, b.double() / m, (a + b).double() / (n + m)
    z = ((q - p) / (pooled * (1 - pooled) * (1 / n + 1 / m)).sqrt()).nan_to_num(0)
    different = int((torch.erfc(z.abs() / math.sqrt(2)) < significance).sum())
    jsd = math.fsum((entr((p + q) / 2) - (entr(p) + entr(q)) / 2).tolist())
    return NDB(different, max(jsd, 0.0), bins, a, b, z, real_bins, fake_bins)
