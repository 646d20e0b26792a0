"""The MMM loss: how far the minor modes fall short of the data's, in size and in direction.

A sample's minor mode is its difference from the mean of its condition.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.ops import tensors

_TIE = 1e-4  # Log singular values closer than this are equal but for rounding.
_TINY = 1e-30


Minor = tuple[Tensor, Tensor, Tensor]  # Minor modes as rows, their conditions, and their freedom.


class Batch(NamedTuple):
    """Several draws, grouped by place in the batch, or one draw, grouped by `labels`."""

    draws: list[Tensor]
    labels: Tensor | None

    def rows(self) -> tuple[Tensor, Tensor]:
        """Returns all samples as (samples, features), and the condition of each, from 0."""
        x = tensors.widen(tensors.flatten(torch.cat(self.draws)))
        if self.labels is not None:
            return x, tensors.group_ids(self.labels)
        return x, torch.arange(self.draws[0].shape[0], device=x.device).repeat(len(self.draws))

    def minor_modes(self) -> Minor:
        x, ids = self.rows()
        return x - tensors.group_mean(x, ids), ids, x.shape[0] - 1 - ids.max()

    def most_directions(self) -> int:
        """The rank that the minor modes can reach, whatever the labels are."""
        n = self.draws[0].shape[0]
        return len(self.draws) * n - (n if self.labels is None else 1)


def _surely_less(a: int, b: int) -> bool:
    """Chooses between two equal formulas. An exported graph's sizes are symbols, and stay free."""
    return isinstance(a, int) and isinstance(b, int) and a < b


def _without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def spectrum(minor: Minor) -> tuple[Tensor, Tensor]:
    """Returns the squared singular values, largest first, and how many can differ from zero.

    They are scaled so that the mean of those is the elements' variance within a condition.
    """
    x, ids, freedom = minor
    n, features = x.shape
    rank, few_features = freedom.clamp_max(features), _surely_less(features, n)
    with _without_autocast(x):
        gram = x.T @ x if few_features else x @ x.T
    size = gram.detach().diagonal().sum()
    if not few_features:
        # Each condition's mean gives an eigenvalue of zero. Equal eigenvalues have no second
        # derivative, so these are moved to distinct negative ones.
        same = ids[:, None] == ids
        gram = gram - same * (0.01 * size * (n + ids) / (n * same.sum(1)))
    # LAPACK raises on NaN, so NaN goes round it.
    values = torch.linalg.eigvalsh(gram.nan_to_num(0, 0, 0)).flip(0).clamp_min(0) + 0 * size
    return values * rank / (freedom * features), rank


def shortfall(values: Tensor, wanted: Tensor | None, variance: Tensor | None, eps: float) -> Tensor:
    """relu(log s_real - log s), or -log s, from the squares of s, and real's variance."""
    if wanted is None or variance is None:
        return -(values + eps**2).log() / 2
    floor = eps**2 * variance + _TINY
    return F.threshold(((wanted + floor).log() - (values + floor).log()) / 2, _TIE, 0)


def misalignment(fake: Minor, real: Minor, eps: float) -> Tensor:
    """relu(log p_real - log p), with p the share of the minor modes that lies in real's span.

    For p_real, each real sample is held out of the span in turn. Projections are ridge regressions.
    """
    (x, _, freedom), (y, ids, real_freedom) = fake, real
    total, kept = y.square().sum(), 1 - 1 / tensors.group_sizes(ids).to(y.dtype)
    ridge = eps**2 * total / real_freedom + _TINY
    with _without_autocast(x):
        few = not _surely_less(2 * y.shape[1], y.shape[0])
        values, vectors = torch.linalg.eigh((y @ y.T if few else y.T @ y).nan_to_num(0, 0, 0))
        weights = 1 / (values.clamp_min(0) + ridge)
        if few:
            along = (x @ y.T @ vectors).square() @ weights
            precision = (vectors - tensors.group_mean(vectors, ids)).square() @ weights
        else:
            along = (x @ vectors).square() @ (values.clamp_min(0) * weights)
            precision = (kept - (y @ vectors).square() @ weights) / ridge
    # By Schur's complement, this is what the other samples leave of each one unexplained.
    unexplained = (kept.square() / precision.clamp_min(_TINY)).sum()
    wanted = 1 - unexplained / (total + ridge * real_freedom)
    # A collapsed generator has no direction to correct, and gets a share of 1.
    share = (along.sum() + ridge * freedom) / (x.square().sum() + ridge * freedom)
    return F.threshold(F.threshold(wanted, _TIE, 0).log() - share.log(), _TIE, 0)


def reference(
    fakes: list[Tensor],
    labels: Tensor | None,
    reals: list[Tensor],
    real_labels: Tensor | None,
    eps: float,
    alignment: float,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    fake = Batch(fakes, labels).minor_modes()
    values, rank = spectrum(fake)
    place = torch.arange(values.shape[0], device=values.device)
    wanted = variance = None
    loss = values.new_zeros(())
    if len(reals) > 0:
        real = Batch([x.detach() for x in reals], real_labels).minor_modes()
        data, data_rank = spectrum(real)
        variance = data.sum() / data_rank
        wanted = variance * _at_rank(data / (variance + _TINY), data_rank, place, rank)
        if alignment > 0:
            loss = alignment * misalignment(fake, real, eps)
    loss = loss + (shortfall(values, wanted, variance, eps) * (place < rank)).sum() / rank
    return loss, loss.new_empty(0)


def _at_rank(data: Tensor, data_rank: Tensor, place: Tensor, rank: Tensor) -> Tensor:
    """Estimates the spectrum, of mean 1, that the data would have in a batch of another rank.

    The variance of the eigenvalues grows in proportion to their number. So the data's are read at
    the new quantiles, and their logarithms are stretched as a log-normal's would be. They shrink
    only half as far, because what comes from samples of unequal size stays.
    """
    spread = (data.square().sum() / data_rank - 1).clamp_min(1e-6)
    stretch = (torch.log1p(spread * rank / data_rank) / torch.log1p(spread)).sqrt()
    quantiles = data[((2 * place + 1) * data_rank // (2 * rank)).clamp_max(data.shape[0] - 1)]
    stretched = quantiles.pow(torch.maximum(stretch, stretch.sqrt())) * (place < rank)
    return stretched * rank / (stretched.sum() + _TINY)


def mmm(fake: Batch, real: Batch | None, eps: float, alignment: float) -> Tensor:
    """Returns the loss of the whole batch. Each side needs a condition with several samples."""
    wide = tensors.wide_dtype(fake.draws[0])
    real = Batch([], None) if real is None else Batch([x.to(wide) for x in real.draws], real.labels)
    return reference(fake.draws, fake.labels, real.draws, real.labels, eps, alignment, False)[0]
