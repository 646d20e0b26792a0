"""What the metrics share: checked samples, an order that ignores arrival, and arithmetic types."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = Tensor | np.ndarray
Label = int | str
P = ParamSpec("P")
T = TypeVar("T")


class TooFewSamples(ValueError):
    """A set is too small for a metric. The message gives the minimum."""


def metric(function: Callable[P, T]) -> Callable[P, T]:
    """Shields a function from the training loop's autograd and autocast."""

    @functools.wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if not torch.is_autocast_enabled("cuda"):
                return function(*args, **kwargs)
            with torch.autocast("cuda", enabled=False):
                return function(*args, **kwargs)

    return shielded


def as_tensor(name: str, x: Array) -> Tensor:
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        # torch takes neither negative strides nor another byte order, and warns of read-only data.
        x = np.require(x, x.dtype.newbyteorder("="), ["C", "W"])
        x = torch.from_numpy(x)
    if not isinstance(x, Tensor) or x.is_complex():
        kind = getattr(x, "dtype", type(x).__name__)
        raise TypeError(f"{name} must be a tensor or NumPy array of real numbers, got {kind}")
    return x.detach()


def as_samples(name: str, x: Array, least: int) -> Tensor:
    """Returns (n, features) in x's own dtype, on a device that has float64."""
    x = as_tensor(name, x)
    if x.dim() < 2 or 0 in x.shape[1:]:
        raise ValueError(f"{name} must have shape (samples, features, ...), got {tuple(x.shape)}")
    if len(x) < least:
        raise TooFewSamples(f"{name} needs at least {least} samples, got {len(x)}")
    x = x.flatten(1) if x.is_cuda else x.flatten(1).cpu()
    if x.is_floating_point() and len(x) and not torch.stack(x.aminmax()).isfinite().all():
        row = int((~x.isfinite()).any(1).nonzero()[0])
        raise ValueError(f"{name} has NaN or infinite values, first in sample {row}")
    return x


def as_pair(real: Array, fake: Array, least: int, least_fake: int = 0) -> tuple[Tensor, Tensor]:
    x, y = as_samples("real", real, least), as_samples("fake", fake, least_fake or least)
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"real has {x.shape[1]} features, but fake has {y.shape[1]}")
    device = x.device if x.is_cuda else y.device
    return x.to(device), y.to(device)


def check_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, (int, np.integer)) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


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


@functools.lru_cache(8)
def _direction(features: int) -> np.ndarray:
    return np.random.RandomState(0).uniform(1, 2, features)


def keys(x: Tensor) -> np.ndarray:
    """One number for each sample: the same for equal ones, and close for close ones.

    NumPy sums each row on its own. A matrix product's rounding would depend on the row's place.
    """
    direction = _direction(x.shape[1])
    parts = (part.cpu().contiguous().numpy() for part in chunks(x))
    return np.concatenate([np.einsum("ij,j->i", part, direction) for part in parts])


def order_of(x: Tensor) -> Tensor:
    """Indices that put the same samples in the same order, however they arrived."""
    return torch.from_numpy(keys(x).argsort()).to(x.device)


def shuffled(x: Tensor, seed: int) -> Tensor:
    """Indices that shuffle the same samples in the same way, however they arrived."""
    return order_of(x)[np.random.RandomState(seed).permutation(len(x))]


def as_labels(name: str, labels: Any, count: int) -> list[Label]:
    plain = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(plain, (list, tuple)) or len(plain) != count:
        got = len(plain) if isinstance(plain, (list, tuple)) else repr(plain)
        raise ValueError(f"{name} must have one entry for each of {count} samples, got {got}")
    plain = [x.item() if isinstance(x, (np.generic, Tensor)) else x for x in plain]
    for label in plain:
        if not isinstance(label, (int, str)):
            raise TypeError(f"{name} must be integers or strings, got {label!r}")
    return plain


def members(labels: Iterable[T]) -> dict[T, list[int]]:
    """The places at which each label stands."""
    places = defaultdict(list)
    for place, label in enumerate(labels):
        places[label].append(place)
    return dict(places)


def per_class(
    function: Callable[..., T], *sets: tuple[Array, Any], **options: Any
) -> dict[Label, T | None]:
    """Calls a metric on each class of the first set. A set is a pair (samples, labels).

    A class that has too few samples for the metric, such as one that the generator has dropped,
    gets None.

    >>> from modegan.metrics import fid
    >>> x = torch.tensor([[0.0], [2.0], [5.0], [7.0]])
    >>> per_class(fid, (x, [0, 0, 1, 1]), (x + 3, [0, 0, 0, 0]))[1] is None
    True
    """
    tensors = [as_tensor("samples", x) for x, _ in sets]
    places = [members(as_labels("labels", labels, len(x))) for x, labels in sets]
    results: dict[Label, T | None] = {}
    for label in sorted(places[0], key=lambda label: (isinstance(label, str), label)):
        parts = [x[p.get(label, [])] for x, p in zip(tensors, places, strict=True)]
        try:
            results[label] = function(*parts, **options)
        except TooFewSamples:
            results[label] = None
    return results
