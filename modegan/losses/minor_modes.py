"""What the samples of one condition share (the middle mode) and how they differ (minor modes)."""

from typing import NamedTuple

import torch
from torch import Tensor

from modegan.ops import tensors
from modegan.ops.contrast_gram import contrast_gram


class Spectrum(NamedTuple):
    """Squared singular values in ascending order. Only the last `rank` can differ from zero.

    They are scaled so that those `rank` have the mean of the elements' variances.
    """

    values: Tensor
    rank: Tensor | int


class Batch(NamedTuple):
    """Several draws, grouped by place in the batch, or one draw, grouped by `labels`."""

    draws: list[Tensor]
    labels: Tensor | None

    def rows(self) -> tuple[Tensor, Tensor]:
        """Returns all samples as (samples, features), and the condition of each, from 0."""
        x = tensors.widen(tensors.flatten(torch.cat(self.draws)))
        if self.labels is not None:
            return x, tensors.group_ids(self.labels)
        return x, torch.arange(len(x), device=x.device) % len(self.draws[0])

    def per_condition(self, values: Tensor, ids: Tensor) -> Tensor:
        """Averages a value for each sample into one for each condition."""
        count = len(self.draws[0]) if self.labels is None else len(self.labels.unique())
        return values.new_zeros(count).scatter_reduce(0, ids, values, "mean", include_self=False)

    def variances(self) -> tuple[Tensor, Tensor]:
        """Returns each condition's unbiased variance, and whether it has several samples."""
        x, ids = self.rows()
        size = torch.bincount(ids)
        biased = self.per_condition((x - tensors.group_mean(x, ids)).square().mean(1), ids)
        return biased * size / (size - 1).clamp_min(1), size > 1

    def spectrum(self) -> Spectrum:
        first = self.draws[0]
        features = first.numel() // first.shape[0]
        contrasts = (len(self.draws) - 1) * first.shape[0] or first.shape[0] - 1
        if features < contrasts:
            return self._spectrum_of_covariance()
        gram, used = contrast_gram(self.draws, self.labels)
        if self.labels is None:
            return Spectrum(_eigenvalues(gram), contrasts)
        return Spectrum(_eigenvalues(gram, used), used.sum())

    def _spectrum_of_covariance(self) -> Spectrum:
        """For many small samples, such as points in the plane: linear in their number."""
        x, ids = self.rows()
        minor = x - tensors.group_mean(x, ids)
        freedom = len(x) - 1 - ids.max()
        rank = freedom.clamp_max(x.shape[1])
        with torch.autocast(x.device.type, enabled=False):
            covariance = minor.T @ minor * rank / (freedom * x.shape[1])
        return Spectrum(_eigenvalues(covariance), rank)


def _eigenvalues(gram: Tensor, used: Tensor | None = None) -> Tensor:
    """Of a positive semi-definite matrix. NaN or infinity gives NaN where LAPACK would raise."""
    size = gram.detach().trace()
    if used is not None and gram.requires_grad:
        # Equal eigenvalues have no second derivative, so unused rows get distinct negative ones.
        steps = torch.linspace(-0.02, -0.01, len(gram), dtype=gram.dtype, device=gram.device)
        gram = gram + torch.diag(torch.where(used, 0, steps * size))
    return torch.linalg.eigvalsh(gram.nan_to_num(0, 0, 0)).clamp_min(0) + 0 * size
