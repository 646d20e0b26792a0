"""The Vendi score: the effective number of different samples."""

import torch
import torch.nn.functional as F

from modegan.metrics.checks import Array, as_samples
from modegan.metrics.numerics import chunks, metric


@metric
def vendi(samples: Array) -> float:
    """exp of the entropy of the eigenvalues of K / n, for cosine K (Friedman and Dieng, 2023).

    >>> round(vendi(torch.eye(3).repeat(5, 1)), 6)
    3.0
    """
    x = as_samples("samples", samples, 2)
    if len(x) <= x.shape[1]:
        unit = F.normalize(x.double())
        gram = unit @ unit.T
    else:  # The features' Gram matrix is smaller, and has the same eigenvalues apart from zeros.
        gram = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float64)
        for unit in map(F.normalize, chunks(x, 2**21)):
            gram.addmm_(unit.T, unit)
    shares = torch.linalg.eigvalsh(gram / len(x)).clamp_min(0)
    return float(torch.special.entr(shares).sum().exp())
