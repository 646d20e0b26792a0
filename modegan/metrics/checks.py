"""Checks of the samples, labels and counts that the metrics are given."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Tensor | np.ndarray
Label = int | str


class TooFewSamples(ValueError):
    """A set is too small for a metric. The message gives the minimum."""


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
