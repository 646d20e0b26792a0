"""An order of samples that depends on their values alone, so that seeded draws do too."""

import numpy as np
import torch
from torch import Tensor

from modegan.metrics.numerics import chunks


def keys(x: Tensor) -> np.ndarray:
    """One number for each sample: the same for equal ones, and close for close ones.

    NumPy sums each row on its own. A matrix product's rounding would depend on the row's place.
    """
    direction = np.random.RandomState(0).uniform(1, 2, x.shape[1])
    parts = (part.cpu().contiguous().numpy() for part in chunks(x))
    return np.concatenate([np.einsum("ij,j->i", part, direction) for part in parts])


def order_of(x: Tensor) -> Tensor:
    """Indices that put the same samples in the same order, however they arrived."""
    return torch.from_numpy(keys(x).argsort()).to(x.device)


def shuffled(x: Tensor, seed: int) -> Tensor:
    """Indices that shuffle the same samples in the same way, however they arrived."""
    return order_of(x)[np.random.RandomState(seed).permutation(len(x))]
