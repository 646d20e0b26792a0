"""Paired data: draws for an input, against the one real output that it has."""

import torch
from torch import Tensor

from modegan.losses.parts.hinge import NOISE, TINY, averaged, hinge, with_gradient
from modegan.losses.parts.memory import Recall


def miscalibration(recall: Recall, name: str, fake: Tensor, real: Tensor, eps: float) -> Tensor:
    """abs(log(A / B)), with A = mean|draw - real| and B = mean|draw - another draw|.

    A equals B if the draws are distributed as the real output is. Scattering the draws at random
    would meet that too, so the gradient is that of the energy score 2A - B, which only the right
    distribution minimises (Gneiting and Raftery, 2007).
    """
    n, draws = real.shape[0], fake.unflatten(0, (-1, real.shape[0]))
    error, spread = (draws - real).abs().mean(), (draws - draws.roll(1, 0)).abs().mean()
    distances, count = torch.stack([error, spread]), fake.new_full((), n)
    means, counted = averaged(recall, f"pairs{name}", distances, count)
    mean_error, mean_spread = means + eps * means[0] + TINY
    gap = with_gradient((mean_error / mean_spread).log().abs(), (2 * error - spread) / mean_error)
    return hinge(gap, NOISE * counted[0].rsqrt())
