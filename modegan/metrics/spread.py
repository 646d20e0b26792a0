"""Diversity within a condition, relative to the real data."""

import math
from typing import Any

from torch import Tensor

from modegan.metrics import samples
from modegan.metrics.samples import Array, TooFewSamples, metric


@metric
def diversity(real: Array, fake: Array, real_labels: Any = None, fake_labels: Any = None) -> float:
    """How far fakes lie from their condition's mean, as a share of how far real samples do.

    Each side's root-mean-square distance is averaged over the conditions that have 2 or more
    samples on both sides. Without labels, a set is one condition. 1 matches the data, and 0 is
    collapse to one sample for each condition.

    >>> import torch
    >>> real, fake = torch.tensor([[0, 2, 7, 9], [1, 2, 8, 9]])[..., None]
    >>> diversity(real, fake, [0, 0, 1, 1], [0, 0, 1, 1])
    0.5
    """
    x, y = samples.as_pair(real, fake, 2)
    if (real_labels is None) != (fake_labels is None):
        missing = "real_labels" if real_labels is None else "fake_labels"
        raise ValueError(f"labels are needed for both sets or for neither, but {missing} is None")
    if real_labels is None:
        pairs = [(_spread(x), _spread(y))]
    else:
        a = samples.members(samples.as_labels("real_labels", real_labels, len(x)))
        b = samples.members(samples.as_labels("fake_labels", fake_labels, len(y)))
        shared = [c for c in a if len(a[c]) > 1 and len(b.get(c, ())) > 1]
        pairs = [(_spread(x[a[c]]), _spread(y[b[c]])) for c in shared]
    of_real = math.fsum(pair[0] for pair in pairs)
    if not of_real:
        raise TooFewSamples("a condition needs at least 2 different real samples and 2 fakes")
    return math.fsum(pair[1] for pair in pairs) / of_real


def _spread(x: Tensor) -> float:
    mean = samples.mean_of(x)
    squares = sum(float((part - mean).square_().sum()) for part in samples.chunks(x))
    return math.sqrt(squares / (len(x) - 1))
