"""The spread and the alignment of minor modes: differences of samples from their condition's mean.

Log-determinants come from Cholesky factors, since an eigensolver would make a GPU's host wait.
"""

import torch
from torch import Tensor

from modegan.losses.parts.hinge import TINY, beyond_chance, insistent
from modegan.losses.parts.memory import Recall
from modegan.losses.parts.product import product
from modegan.ops import tensors

_BANDS = 8  # The weight of the mean band, beside 1 for the span.


def freedom(groups: Tensor) -> Tensor:
    """Degrees of freedom: the number of samples, less the number of groups."""
    return groups.shape[0] - torch.zeros_like(groups).index_fill(0, groups, 1).sum()


def centred(x: Tensor, groups: Tensor, kept: Tensor | None = None) -> Tensor:
    """Rows of x, less their group's mean. Those that are not `kept` are zero, and in no mean."""
    weights = (torch.ones_like(groups) if kept is None else kept).to(x.dtype)[:, None]
    sizes = torch.zeros_like(weights).index_add(0, groups, weights)[groups].clamp_min(1)
    means = torch.zeros_like(x).index_add(0, groups, x * (weights / sizes))
    return (x - means.index_select(0, groups)) * weights


def _first(groups: Tensor, rank: Tensor) -> Tensor:
    """Marks the first samples, in order of group, that have `rank` degrees of freedom."""
    ordered, order = groups.sort(stable=True)
    places = torch.arange(groups.shape[0], device=groups.device)
    repeats = ordered == ordered[(places - 1).clamp_min(0)]
    kept = repeats.cumsum(0) <= rank + 1  # The first sample counts as a repeat of itself.
    return torch.zeros_like(kept).scatter(0, order, kept)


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


def _centring(groups: Tensor, kept: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix that does what `centred` does. It is quicker for samples with many elements."""
    same = ((groups[:, None] == groups) & kept[:, None] & kept).to(dtype)
    return kept.to(dtype).diag() - same / same.sum(1).clamp_min(1)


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


def spread_and_alignment(
    recall: Recall,
    name: str,
    fake: Tensor,
    groups: Tensor,
    real: Tensor,
    real_groups: Tensor,
    eps: float,
    alignment: float,
) -> tuple[Tensor, Tensor]:
    """Singular values depend on the number of samples, so both sides are cut to the same."""
    free = torch.minimum(freedom(groups), freedom(real_groups))
    x, y = tensors.flatten(fake), tensors.flatten(real)
    kept, real_kept, tall = _first(groups, free), _first(real_groups, free), _is_tall(y)
    if tall or _is_tall(x):
        x, y = centred(x, groups, kept), centred(y, real_groups, real_kept)
    else:
        x = product(_centring(groups, kept, x.dtype), x.T)
        y = product(_centring(real_groups, real_kept, y.dtype), y.T)
    gram, real_gram = _gram(x), _gram(y)
    count, energy, real_energy = free.to(x.dtype), gram.diagonal().sum(), real_gram.diagonal().sum()
    rank = count.clamp(1, x.shape[1])
    ridge = (eps**2 * real_energy / rank).maximum(_rounding(energy.maximum(real_energy)))
    # The volume with a small ridge sees every direction, but many faint ones can make up for a few
    # strong ones that are lost. With a ridge of the mean eigenvalue, only strong ones count.
    ridges = torch.stack([ridge, ridge / eps**2])[:, None, None]
    (factor, _), (wanted, wanted_strong) = _factor(real_gram, ridges)
    volume, strong = _factor(gram, ridges)[1]
    ratio = (wanted_strong + eps**2 * rank) / (strong + eps**2 * rank)
    gaps = torch.stack([(wanted - volume) / rank, ratio.log() / 2])
    spread = beyond_chance(recall, f"spread{name}", gaps, count).amax()
    spread = insistent(recall, f"gain{name}", spread)

    misaligned = torch.zeros_like(spread)
    if alignment > 0 and not tall:  # A tall batch spans every direction.
        # Projections on real's span are ridge regressions. By Schur's complement, 1 / precision
        # is what the other real samples leave of each one unexplained.
        centring = _centring(real_groups, real_kept, y.dtype)
        precisions = torch.linalg.solve_triangular(factor, centring, upper=False).square().sum(0)
        unexplained = ridge * (centring.diagonal().square() / precisions.clamp_min(TINY)).sum()
        wanted = (1 - unexplained / (real_energy + ridge * rank)).clamp_min(1e-3)
        along = torch.linalg.solve_triangular(factor, product(y, x) / ridge, upper=False)
        # A collapsed generator has no direction to correct, and gets a share of 1.
        share = (along.square().sum() + rank) / (energy / ridge + rank)
        misaligned = beyond_chance(recall, f"span{name}", (wanted / share).log(), count, 1)
    if alignment > 0 and min(fake.shape[2:], default=0) >= 4:
        x, y = x.view(fake.shape), y.view(real.shape)
        gaps = torch.cat(
            [_log_ratios(f(x), f(y), eps) for f in (_band_energies, _channel_energies)]
        )
        bands = beyond_chance(recall, f"bands{name}", gaps, count, 1, two_sided=True)
        misaligned = misaligned + _BANDS * bands.mean()
    return spread, alignment * misaligned


def _log_ratios(own: Tensor, wanted: Tensor, eps: float) -> Tensor:
    """Compares the shares of two lists of energies. A collapsed generator gets the data's."""
    own, wanted, floor = own + eps**2 * wanted + TINY, wanted + TINY, eps**2 / wanted.shape[0]
    return ((own / own.sum() + floor).log() - (wanted / wanted.sum() + floor).log()) / 2


def _channel_energies(x: Tensor) -> Tensor:
    """The energy in each channel of (N, C, ...) that the channels before it do not explain."""
    gram = product(*[x.flatten(2)] * 2).sum(0)
    ridge = 10 * _rounding(gram.diagonal().sum())
    return ridge * (_factor(gram, ridge)[0].diagonal().square() - 1)


def _band_energies(x: Tensor) -> Tensor:
    """The energy of (N, C, ...) in each band of the Haar wavelets: three an octave, for images."""
    axes = x.dim() - 2
    grams: list[Tensor] = []
    while min(x.shape[2:]) >= 4:
        halves = [side // 2 for side in x.shape[2:]]
        for axis, half in enumerate(halves, 2):
            x = x.narrow(axis, 0, 2 * half)
        blocks = x.reshape(-1, *(size for half in halves for size in (half, 2)))
        # A row for each corner of the blocks of 2 x 2. A band is a sum of the rows, with signs.
        corners = blocks.movedim(list(range(2, 2 * axes + 1, 2)), list(range(axes)))
        corners = corners.reshape(2**axes, -1)
        grams.append(product(corners, corners) * 2 ** (axes * len(grams)))
        x = corners.mean(0).view(-1, 1, *halves)
    bits = torch.arange(2**axes, device=x.device)[:, None] >> torch.arange(axes, device=x.device)
    signs = 1 - 2 * ((bits[1:, None] & bits).sum(2) % 2)
    return (torch.stack(grams)[:, None] * (signs[:, None] * signs[..., None])).sum((2, 3)).flatten()
