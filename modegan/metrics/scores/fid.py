"""The Frechet distance between Gaussians fitted to two sets of features."""

import math
import warnings

import torch
from torch import Tensor

from modegan.metrics.checks import Array, as_pair
from modegan.metrics.numerics import fast_dtype, mean_of, metric, spans
from modegan.metrics.ordering import order_of

_BLOCK = 256  # Of triangular and symmetric products, whose other half is skipped.
Gaussian = tuple[Tensor, Tensor]  # The mean, and a factor f of the covariance f'f.


@metric
def fid(real: Array, fake: Array) -> float:
    """|mean_r - mean_f|^2 + tr(C_r + C_f - 2 sqrt(C_r C_f)), with N - 1 covariances.

    It is real and not negative for any two sets of 2 or more samples. It warns if a set has
    under half as many samples as features.

    >>> x = torch.tensor([[0.0], [2.0]])
    >>> round(fid(x, x + 3), 6)
    9.0
    """
    x, y = as_pair(real, fake, 2)
    if 2 * min(len(x), len(y)) < x.shape[1]:
        sizes = f"{min(len(x), len(y))} samples of {x.shape[1]} features"
        advice = "Compare it only with scores from the same counts, or use KID"
        warnings.warn(f"FID from {sizes} is mostly sampling bias. {advice}.", stacklevel=3)
    return frechet_distance(fit_gaussian(x), fit_gaussian(y))


def frechet_distance(real: Gaussian, fake: Gaussian) -> float:
    (mean_x, a), (mean_y, b) = real, fake
    # With C_r = a'a and C_f = b'b, the root's trace is the sum of the singular values of a b'.
    product = _product(a, b) if len(a) > len(b) else _product(b, a)
    squares = torch.linalg.eigvalsh(_add_gram(product.new_zeros(product.shape[1:] * 2), product))
    # Roots of rounding noise would add up to far more than the noise.
    root = squares[squares > 1e-15 * squares[-1]].sqrt().sum()
    distance = (mean_x - mean_y).square().sum() + a.square().sum() + b.square().sum() - 2 * root
    return max(float(distance), 0.0)


def fit_gaussian(x: Tensor) -> Gaussian:
    """Returns the mean and a covariance factor with at most min(samples, features) rows."""
    (count, features), mean = x.shape, mean_of(x)
    if count <= features:
        return mean, (x - mean) / math.sqrt(count - 1)
    order = order_of(x)
    for dtype in dict.fromkeys([fast_dtype(x), torch.float64]):
        gram, centre = mean.new_zeros(features, features), mean.to(dtype)
        for rows in spans(count, 2048):
            _add_gram(gram, x.index_select(0, order[rows]).to(dtype).sub_(centre))
        covariance = gram.addr_(centre - mean, mean - centre, alpha=count).div_(count - 1)
        variances = covariance.diagonal().clone()
        covariance.diagonal().add_(variances == 0)  # Lets Cholesky pass a constant feature.
        lower, failed = torch.linalg.cholesky_ex(covariance)
        covariance.diagonal().copy_(variances)
        # A pivot below this means a nearly collinear feature, which needs more precision.
        least = math.sqrt(torch.finfo(dtype).eps) * variances
        if not failed and (lower.diagonal().square() >= least).all():
            lower.diagonal().mul_(variances != 0)
            return mean, lower.T
    return gaussian(mean, covariance)


def gaussian(mean: Tensor, covariance: Tensor) -> Gaussian:
    values, vectors = torch.linalg.eigh(covariance)
    kept = values >= 1e-15 * values[-1]
    return mean, (vectors[:, kept] * values[kept].sqrt()).T


def _add_gram(total: Tensor, x: Tensor) -> Tensor:
    """Adds x'x to the lower triangle of total."""
    for block in spans(x.shape[1], _BLOCK):
        total[block.start :, block] += x[:, block.start :].T @ x[:, block]
    return total


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a b', without the work on a's zeros if it is a Cholesky factor."""
    blocks = []
    for block in a.split(_BLOCK):
        first = int(block.any(0).byte().argmax())
        blocks.append(block[:, first:] @ b[:, first:].T)
    return torch.cat(blocks)
