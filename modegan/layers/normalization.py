"""Pixel norm and conditional batch norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modegan.ops import ranks
from modegan.ops.class_batch_norm import class_batch_norm
from modegan.ops.internals import has_hooks
from modegan.ops.pixel_norm import pixel_norm
from modegan.ops.tensors import check_eps, check_float, checked_labels, widen


class PixelNorm(nn.Module):
    """x / sqrt(mean over channels of x^2 + eps), for x of shape (N, C, ...).

    With `negative_slope`, x first goes through a LeakyReLU, in the same pass.

    >>> PixelNorm(negative_slope=0.0)(torch.tensor([[5.0, -1.0, -2.0, -3.0]])).abs()
    tensor([[2., 0., 0., 0.]])
    """

    def __init__(self, eps: float = 1e-8, negative_slope: float | None = None) -> None:
        super().__init__()
        check_eps(eps)
        self.eps, self.negative_slope = eps, negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return pixel_norm(x, self.eps, self.negative_slope)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, negative_slope={self.negative_slope}"


class _Standardize(nn.BatchNorm2d):
    """Batch norm with no parameters. Its `weight` and `bias` are its owner's, for initialisers."""

    tables: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias") and "tables" in self.__dict__:
            return self.tables[name]
        return super().__getattr__(name)

    def forward(self, input: Tensor) -> Tensor:
        frozen = self.training and not self.track_running_stats
        mean, variance = (None, None) if frozen else (self.running_mean, self.running_var)
        momentum = _count_batch(self) if self.training and not frozen else 0.0
        training = self.training or mean is None
        return F.batch_norm(input, mean, variance, None, None, training, momentum, self.eps)


def _count_batch(norm: nn.BatchNorm2d) -> float:
    """Counts a batch, and returns the momentum for the running statistics."""
    assert norm.num_batches_tracked is not None
    norm.num_batches_tracked.add_(1)
    return 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum


def _track(norm: nn.BatchNorm2d, mean: Tensor, unbiased_variance: Tensor) -> None:
    """Moves the running statistics towards a batch's."""
    share, means, variances = _count_batch(norm), norm.running_mean, norm.running_var
    if means is not None and variances is not None:
        means.lerp_(mean.to(means), share)
        variances.lerp_(unbiased_variance.to(variances), share)


def _standardize_across_ranks(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    """What `SyncBatchNorm` does in training, which needs a GPU and has no second derivative."""
    x = widen(x)
    sums = ranks.total(torch.cat([x.sum((0, 2, 3)), x.new_full((1,), x[:, 0].numel())]))
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centred = x - mean[:, None, None]
    variance = ranks.total(centred.square().sum((0, 2, 3))) / count
    _track(norm, mean.detach(), variance.detach() * count / (count - 1).clamp_min(1))
    return centred * torch.rsqrt(variance + norm.eps)[:, None, None]


class ConditionalBatchNorm2d(nn.Module):
    """Batch norm with a weight and a bias for each class, and statistics shared by all classes.

    Takes x of shape (N, num_features, H, W) and labels (N,) from 0 to num_classes - 1. With
    `across_ranks`, the statistics are those of all ranks' batches, as in `nn.SyncBatchNorm`.

    >>> ConditionalBatchNorm2d(8, 10)(torch.randn(2, 8, 4, 4), torch.tensor([9, 0])).shape
    torch.Size([2, 8, 4, 4])
    """

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        *,
        across_ranks: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_classes < 1:
            raise ValueError(f"num_classes must be positive, got {num_classes}")
        self.num_features, self.num_classes = num_features, num_classes
        self.across_ranks = across_ranks
        self.norm = _Standardize(num_features, eps, momentum, False, device=device, dtype=dtype)
        self.weight = nn.Parameter(
            torch.ones(num_classes, num_features, device=device, dtype=dtype)
        )
        self.bias = nn.Parameter(torch.zeros_like(self.weight))
        self.norm.tables = self._parameters  # The owner itself would make a reference cycle.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.norm.tables = self._parameters  # Pickles of 0.2.0 lack it.

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        check_float("x", x, 0)
        if x.dim() != 4 or x.shape[1] != self.num_features:
            raise ValueError(
                f"x must have shape (N, {self.num_features}, H, W), got {tuple(x.shape)}"
            )
        rows = checked_labels("labels", labels, x)
        norm, count = self.norm, x.shape[0] * x.shape[2] * x.shape[3]
        shared = self.across_ranks and norm.training and ranks.several()
        plain = type(norm) is _Standardize and not has_hooks(norm)  # Not a SyncBatchNorm.
        try:
            if x.is_cpu and plain and norm.training and not shared and count > 1:
                y, (mean, variance) = class_batch_norm(x, self.weight, self.bias, rows, norm.eps)
                if norm.track_running_stats:
                    _track(norm, mean, variance * (count / (count - 1)))
                return y
            if labels.device != x.device:  # On a GPU, a wrong label would end the CUDA context.
                classes = torch.arange(self.num_classes, device=labels.device)[:, None]
                rows = F.embedding(labels.long(), classes)[:, 0].to(x.device)
            weight, bias = F.embedding(rows, self.weight), F.embedding(rows, self.bias)
        except (IndexError, ValueError):
            if not (wrong := [c for c in labels.tolist() if not 0 <= c < self.num_classes]):
                raise
            last = self.num_classes - 1
            raise ValueError(f"labels must be 0 to {last}, got {wrong[0]}") from None
        y = _standardize_across_ranks(norm, x) if shared else norm(x)
        return (y * weight[..., None, None]).add_(bias[..., None, None]).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_features}, {self.num_classes}, across_ranks={self.across_ranks}"
