"""Diversity within a condition, relative to the real data."""

import math
from typing import Any

from torch import Tensor

from modegan.metrics.checks import Array, TooFewSamples, as_labels, as_pair
from modegan.metrics.classes import members
from modegan.metrics.numerics import chunks, mean_of, metric


@metric
def diversity(real: Array, fake: Array, real_labels: Any = None, fake_labels: Any = None) -> float:
    """How far fakes lie from their condition's mean, as a share of how far real samples do.

    Each side's root-mean-square distance is averaged over the conditions that have 2 or more
    samples on both sides, and the ratio is scaled by the share of real samples whose condition was
    generated at all. Without labels, a set is one condition. With `fake_labels` alone, the spread
    within them is set against the whole real set's. 1 matches the data, and 0 is collapse.

    >>> import torch
    >>> real, fake = torch.tensor([[0, 2, 7, 9], [1, 2, 8, 9]])[..., None]
    >>> diversity(real, fake, [0, 0, 1, 1], [0, 0, 1, 1])
    0.5
    """
    x, y = as_pair(real, fake, 2)
    if fake_labels is None and real_labels is not None:
        raise ValueError("real_labels need labels on the fakes too, but fake_labels is None")
    b = members(
        [0] * len(y) if fake_labels is None else as_labels("fake_labels", fake_labels, len(y))
    )
    generated = 1.0
    if real_labels is None:
        whole = _spread(x)
        pairs = [(whole, _spread(y[rows])) for rows in b.values() if len(rows) > 1]
    else:
        a = members(as_labels("real_labels", real_labels, len(x)))
        shared = [c for c in a if len(a[c]) > 1 and len(b.get(c, ())) > 1]
        pairs = [(_spread(x[a[c]]), _spread(y[b[c]])) for c in shared]
        generated = sum(len(a[c]) for c in a if c in b) / len(x)
    of_real = math.fsum(pair[0] for pair in pairs)
    if not of_real:
        raise TooFewSamples("a condition needs at least 2 different real samples and 2 fakes")
    return generated * math.fsum(pair[1] for pair in pairs) / of_real


def _spread(x: Tensor) -> float:
    mean = mean_of(x)
    squares = sum(float((part - mean).square_().sum()) for part in chunks(x))
    return math.sqrt(squares / (len(x) - 1))
