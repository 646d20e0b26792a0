"""Layers that change what a discriminator sees."""

import torch
from torch import Tensor, nn

from modegan.ops.minibatch_stddev import check_group_size, minibatch_stddev
from modegan.ops.tensors import check_eps, check_float


class MinibatchStdDev(nn.Module):
    """Appends a channel to x, (N, C, ...): the mean over features of sqrt(variance + eps).

    With `labels`, any integers of shape (N,), the variance is within the sample's class, and
    `group_size` cuts the batch or each class into groups: see `functional.minibatch_stddev`. With
    `across_ranks`, classes and groups span the batches of all ranks, in training mode.

    >>> MinibatchStdDev()(torch.randn(6, 8, 4, 4), torch.tensor([3, 3, 7, 7, 7, 1])).shape
    torch.Size([6, 9, 4, 4])
    """

    _splits_classes = False  # In pickles of 0.2.0, which used no group_size with labels.

    def __init__(
        self, group_size: int | None = None, eps: float = 1e-8, *, across_ranks: bool = False
    ) -> None:
        super().__init__()
        check_group_size(group_size)
        check_eps(eps)
        self.group_size, self.eps, self.across_ranks = group_size, eps, across_ranks
        self._splits_classes = True

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        across_ranks = self.across_ranks and self.training
        size = self.group_size if labels is None or self._splits_classes else None
        return minibatch_stddev(x, labels, size, self.eps, across_ranks=across_ranks)

    def extra_repr(self) -> str:
        return f"group_size={self.group_size}, eps={self.eps}, across_ranks={self.across_ranks}"


class InstanceNoise(nn.Module):
    """Adds Gaussian noise in training mode. Assign to `std` to anneal it.

    >>> InstanceNoise(0.1).eval()(torch.zeros(2))
    tensor([0., 0.])
    """

    def __init__(self, std: float) -> None:
        super().__init__()
        if not std >= 0:
            raise ValueError(f"std must not be negative, got {std}")
        self.std = std

    def forward(self, x: Tensor) -> Tensor:
        check_float("x", x, 0)
        if not self.training or self.std == 0:
            return x
        return torch.add(x, torch.randn_like(x), alpha=self.std)

    def extra_repr(self) -> str:
        return f"std={self.std}"
