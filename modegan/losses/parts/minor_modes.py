"""The spread and the alignment of minor modes: differences of samples from their condition's mean.

Log-determinants come from Cholesky factors, since an eigensolver would make a GPU's host wait.
"""

import torch
from torch import Tensor

from modegan.losses.parts import pooling
from modegan.losses.parts.hinge import TINY
from modegan.losses.parts.product import product
from modegan.ops import tensors

_FAINT = 1e-3  # A share of the energy that is too small to be missed.


def freedom(groups: Tensor) -> Tensor:
    """Degrees of freedom: the number of samples, less the number of groups."""
    return groups.shape[0] - 1 - groups.max()


def centred(x: Tensor, groups: Tensor) -> Tensor:
    return x - tensors.group_mean(x, groups)


def with_equal_freedom(groups: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Singular values depend on the number of samples, so both sides are cut to the same.

    A sample that is cut gets a group of its own, in which its minor mode is zero.
    """
    if groups is others:
        return groups, others
    free = torch.minimum(freedom(groups), freedom(others))

    def cut(ids: Tensor) -> Tensor:
        ordered, order = ids.sort(stable=True)
        repeats = (ordered == ordered.roll(1)) & (torch.ones_like(ids).cumsum(0) > 1)
        joins = repeats & (repeats.cumsum(0) <= free)
        return ids.scatter(0, order, (~joins).cumsum(0) - 1)

    return cut(groups), cut(others)


def _is_tall(x: Tensor) -> bool:
    """An exported graph's sizes are symbols, and stay free."""
    return isinstance(x.shape[0], int) and x.shape[1] < x.shape[0]


def _gram(x: Tensor) -> Tensor:
    """x x^T, or x^T x if that is smaller. Their eigenvalues differ only by zeros."""
    x = x.T if _is_tall(x) else x
    return product(x, x)


def _factor(gram: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of I + gram / ridge, and the logarithm of its determinant."""
    identity = torch.eye(gram.shape[0], dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky_ex(gram / ridge + identity).L
    return factor, factor.diagonal(0, -2, -1).log().sum(-1)


def _rounding(energy: Tensor) -> Tensor:
    """The least ridge that keeps a rounded Gram matrix of this trace positive definite."""
    return 4 * torch.finfo(energy.dtype).eps * energy + TINY


def unbounded_spread(x: Tensor, groups: Tensor, eps: float) -> Tensor:
    """mean(-log s), for the loss without real data."""
    x, free = centred(tensors.flatten(x), groups), freedom(groups)
    rank, size = free.clamp_max(x.shape[1]), free.clamp_min(x.shape[1]).to(x.dtype)
    gram = _gram(x)
    ridge = (eps**2 * size).maximum(_rounding(gram.diagonal().sum()))
    return (-(ridge / size).log() / 2 - _factor(gram, ridge)[1] / rank.clamp_min(1)) * (rank > 0)


def gaps(
    fake: Tensor, groups: Tensor, real: Tensor, real_groups: Tensor, eps: float, align: bool
) -> Tensor:
    """Log ratios by which the fakes fall short: two of spread, then with `align` any of alignment.

    Alignment compares shares of the minor modes' energy: the share in the span of the real ones,
    the share in fine detail, which must not be too large, and each channel's own.
    """
    x, y = centred(tensors.flatten(fake), groups), centred(tensors.flatten(real), real_groups)
    gram, real_gram = _gram(x), _gram(y)
    energy, real_energy = gram.diagonal().sum(), real_gram.diagonal().sum()
    rank = freedom(groups).clamp(1, x.shape[1]).to(x.dtype)
    ridge = (eps**2 * real_energy / rank).maximum(_rounding(energy.maximum(real_energy)))
    # The volume with a small ridge sees every direction, but many faint ones can make up for a few
    # strong ones that are lost. With a ridge of the mean eigenvalue, only strong ones count.
    ridges, least = torch.stack([ridge, ridge / eps**2])[:, None, None], eps**2 * rank
    (factor, _), (real_volume, real_strong) = _factor(real_gram, ridges)
    volume, strong = _factor(gram, ridges)[1]
    spread = (real_volume - volume) / rank, ((real_strong + least) / (strong + least)).log() / 2

    energies = []  # The fakes', the data's, and the power of their ratio.
    if align and not _is_tall(y):  # A tall batch spans every direction.
        # Projections on real's span are ridge regressions. By Schur's complement, 1 / precision
        # is what the other real samples leave of each one unexplained.
        centring = centred(torch.eye(y.shape[0], dtype=y.dtype, device=y.device), real_groups)
        precisions = torch.linalg.solve_triangular(factor, centring, upper=False).square().sum(0)
        unexplained = (centring.diagonal().square() / precisions.clamp_min(TINY)).sum()
        held_out = (real_energy + ridge * (rank - unexplained)).relu()
        along = torch.linalg.solve_triangular(factor, product(y, x), upper=False)
        energies.append(((along / ridge.sqrt()).square().sum(), held_out, 1.0))
    if align and pooling.has_positions(fake):
        x, y = x.view(fake.shape), y.view(real.shape)
        fine = energy - pooling.smooth_energy(x), real_energy - pooling.smooth_energy(y)
        energies += [(*fine, -1.0), (_channel_energies(x), _channel_energies(y), 0.5)]
    if not energies:
        return torch.stack(spread)
    rows = [(own, wanted, torch.full_like(wanted, power)) for own, wanted, power in energies]
    own, wanted, powers = map(torch.hstack, zip(*rows, strict=True))
    real_shares = wanted / (real_energy + TINY)
    prior = 10 * eps**2 * real_energy + TINY  # A collapsed generator gets the data's shares.
    shares = (own + prior * real_shares) / (energy + prior)
    return torch.hstack([*spread, powers * ((real_shares + _FAINT) / (shares + _FAINT)).log()])


def _channel_energies(x: Tensor) -> Tensor:
    """The energy in each channel of (N, C, ...) that the channels before it do not explain."""
    gram = product(*[x.flatten(2)] * 2).sum(0)
    ridge = 10 * _rounding(gram.detach().diagonal().sum())
    return ridge * _factor(gram, ridge)[0].diagonal().square()
