"""The precision that the metrics compute in, and the chunks that bound their memory."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def metric[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Shields a function from the training loop's autograd and autocast."""

    @functools.wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if not torch.is_autocast_enabled("cuda"):
                return function(*args, **kwargs)
            with torch.autocast("cuda", enabled=False):
                return function(*args, **kwargs)

    return shielded


def fast_dtype(*sets: Tensor) -> torch.dtype:
    """float32, unless it cannot hold the samples and their powers, or is set to be inexact."""
    backend = torch.backends.cuda if sets[0].is_cuda else torch.backends.mkldnn
    if backend.matmul.fp32_precision not in ("none", "ieee"):
        return torch.float64
    for x in sets:
        if x.dtype != torch.float32 and x.dtype.itemsize > 2:
            return torch.float64
        if x.is_floating_point() and not 1e-5 < max(abs(float(v)) for v in x.aminmax()) < 1e5:
            return torch.float64
    return torch.float32


def spans(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def chunks(x: Tensor, elements: int = 2**18) -> Iterator[Tensor]:
    """Yields x's rows in float64, few enough at a time to stay in cache."""
    return (part.double() for part in x.split(elements // x.shape[1] + 1))


def mean_of(x: Tensor) -> Tensor:
    return functools.reduce(Tensor.add_, (part.sum(0) for part in chunks(x))) / len(x)
