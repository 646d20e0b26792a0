"""One batch out of the batches of all ranks, differentiable to any order.

A gradient is summed over the ranks. DDP's average then gives what one process would have had.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class _Total(torch.autograd.Function):
    """A differentiable all-reduce. PyTorch's public one is deprecated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return total(grad)


def total(x: Tensor) -> Tensor:
    """The sum of x over the ranks."""
    return _Total.apply(x)


class Joined:
    """Joins, in order of rank, tensors with as many samples as `batch`. That may differ by rank."""

    def __init__(self, batch: Tensor) -> None:
        rank = dist.get_rank()
        sizes = batch.new_zeros(dist.get_world_size(), dtype=torch.int64)
        sizes[rank] = len(batch)
        counts = total(sizes).tolist()
        self.before, self.after = sum(counts[:rank]), sum(counts[rank + 1 :])
        self.own = slice(self.before, self.before + len(batch))

    def __call__(self, x: Tensor) -> Tensor:
        before, after = (x.new_zeros(n, *x.shape[1:]) for n in (self.before, self.after))
        return total(torch.cat([before, x, after]))
