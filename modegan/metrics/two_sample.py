"""Two-sample tests on a real and a generated set, which the diagnosis is built from."""

from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.metrics.distances import nearest
from modegan.metrics.scores.diversity import diversity

_TAIL = 0.98  # A value is extreme if it is beyond this quantile of the other set's.


class Excess(NamedTuple):
    """Which samples have a symptom, their share, the share among controls, and the p-value."""

    marks: np.ndarray
    share: float
    usual: float
    p: float


def excess(marks: np.ndarray, controls: np.ndarray) -> Excess:
    p = _fisher(marks.sum(), len(marks), controls.sum(), len(controls))
    return Excess(marks, marks.mean(), controls.mean(), p)


def beyond(values: np.ndarray, controls: np.ndarray) -> Excess:
    limit = np.quantile(controls, _TAIL)
    return excess(values > limit, controls > limit)


def uneven(real: np.ndarray, fake: np.ndarray, level: float) -> np.ndarray:
    """Marks the bins whose counts differ, such that chance marks any with probability `level`."""
    a, b = (real, real.sum()), (fake, fake.sum())
    return np.minimum(_fisher(*a, *b), _fisher(*b, *a)) < level / (2 * len(real))


def _fisher(count: Any, total: int, control_count: Any, control_total: int) -> Any:
    """Fisher's exact test that count / total is the greater share."""
    return scipy.stats.hypergeom.sf(count - 1, total + control_total, count + control_count, total)


def rank_z(values: np.ndarray, controls: np.ndarray) -> float:
    """The Mann-Whitney statistic in standard deviations: positive if the values are greater."""
    return float(scipy.stats.ranksums(values, controls).statistic)


def discriminant(x: Tensor, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """How fake each sample of x and of y looks to a ridge classifier fitted to all the others."""
    z = torch.cat([x, y])
    z -= z.mean(0)
    targets = torch.cat([x.new_full((len(x),), -1 / len(x)), y.new_full((len(y),), 1 / len(y))])
    gram = z @ z.T
    scale = gram.diagonal().mean().clamp_min(1e-200)
    # Adding to every entry gives an intercept, and adding to the diagonal the ridge penalty.
    gram.div_(scale).add_(1).diagonal().add_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    left_out = (targets - inverse @ targets / inverse.diagonal()).cpu().numpy()
    return left_out[: len(x)], left_out[len(x) :]


def spreads(x: Tensor, y: Tensor) -> tuple[float, float]:
    """The fakes' spread over the real one: plain, and with directions weighted by real variance."""
    x, y = x - x.mean(0), y - y.mean(0)
    own = (x @ x.T).fill_diagonal_(0).square().sum() / (len(x) * (len(x) - 1))
    return diversity(x, y), float(((y @ x.T).square().mean() / own).sqrt())


def radii(x: Tensor, y: Tensor) -> list[np.ndarray]:
    """Distances from the mean of both sets, which favours neither."""
    centre = torch.cat([x, y]).mean(0)
    return [(s - centre).norm(dim=1).cpu().numpy() for s in (x, y)]


def gaps(x: Tensor, y: Tensor) -> list[np.ndarray]:
    """For each real and each generated sample, the distances to the two nearest other real ones."""
    return [nearest(x, x, 3)[0][:, 1:].numpy(), nearest(y, x, 2)[0].numpy()]


def neighbour_ratios(x: Tensor, y: Tensor) -> list[np.ndarray]:
    """The first of those distances over the second, which is low for a copy.

    Artefacts move all fakes the same way, so the direction between the two means is ignored.
    """
    shift = F.normalize(y.mean(0) - x.mean(0), dim=0)
    both = gaps(*(s - torch.outer(s @ shift, shift) for s in (x, y)))
    return [d[:, 0] / d[:, 1].clip(1e-200) for d in both]
