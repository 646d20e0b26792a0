"""NDB and JSD: how differently two sets fill the clusters of the real one."""

import math
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.special import entr

from modegan.metrics.checks import Array, as_pair, check_count
from modegan.metrics.numerics import chunks, fast_dtype, mean_of, metric
from modegan.metrics.ordering import keys

MOST_BINS = 2500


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
    check_count("bins", bins)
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
    x, y = as_pair(real, fake, (bins or 2) * (2 if calibrated else 1), 1)
    bins, random = bins or default_bins(len(x)), np.random.RandomState(seed)

    real_keys, fake_keys = keys(x), keys(y)
    fitted = counted = real_keys.argsort()[random.permutation(len(x))]
    tested = np.ones(len(y), bool)
    if calibrated:
        fitted, counted = np.array_split(fitted, 2)
        # Fakes that equal a fitted sample are left out of the test, as those samples are.
        new = ~np.isin(fake_keys, np.setdiff1d(real_keys[fitted], real_keys[counted]))
        tested = new if new.any() else tested

    real_bins, fake_bins = _cluster(x, y, fitted, bins, whiten, seed)
    a = real_bins[torch.from_numpy(counted)].bincount(minlength=bins)
    b = fake_bins[torch.from_numpy(tested)].bincount(minlength=bins)
    n, m = int(a.sum()), int(b.sum())
    p, q, pooled = a.double() / n, b.double() / m, (a + b).double() / (n + m)
    z = ((q - p) / (pooled * (1 - pooled) * (1 / n + 1 / m)).sqrt()).nan_to_num(0)
    different = int((torch.erfc(z.abs() / math.sqrt(2)) < significance).sum())
    jsd = math.fsum((entr((p + q) / 2) - (entr(p) + entr(q)) / 2).tolist())
    return NDB(different, max(jsd, 0.0), bins, a, b, z, real_bins, fake_bins)


def _cluster(
    x: Tensor, y: Tensor, fitted: np.ndarray, bins: int, whiten: bool, seed: int
) -> list[Tensor]:
    """Fits k-means to some rows of x. Returns the bin of every sample of x, and of y."""
    from sklearn.cluster import KMeans  # It takes a second to import.

    dtype = fast_dtype(x, y)
    points = x[torch.from_numpy(fitted)].to(dtype)
    centre = mean_of(points).to(dtype)
    deviations = points.std(0) if whiten else torch.ones_like(centre)
    scale = torch.where(deviations > 0, 1 / deviations, 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Number of distinct clusters")  # Such bins stay empty.
        model = KMeans(bins, n_init=1, random_state=seed, copy_x=False)
        model.fit(points.sub_(centre).mul_(scale).cpu().numpy())
    centres = torch.from_numpy(model.cluster_centers_).to(x.device, torch.float64)
    nearest = (
        [torch.cdist((p - centre) * scale, centres).argmin(1) for p in chunks(s)] for s in (x, y)
    )
    return [torch.cat(parts).cpu() for parts in nearest]
