"""Turns a noisy gap between fakes and data into a loss that is silent when there is none."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.losses.parts.memory import Recall

TINY = 1e-30
NOISE = 0.7  # About the deviation of a gap that rests on one sample.
_DECAY = 1 - 1 / 32  # Running means span about 32 calls.


def averaged(recall: Recall, name: str, value: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the running mean of `value`, which rests on `count` samples, and their number."""
    sums = torch.stack([value.detach(), torch.ones_like(value)]) * count
    total, counted = recall.add(name, sums, _DECAY)
    counted = counted.clamp_min(TINY)
    return total / counted, counted


def with_gradient(value: Tensor, of: Tensor) -> Tensor:
    """Has the value of the first tensor and the gradient of the second."""
    return value + (of - of.detach())


def hinge(gap: Tensor, margin: Tensor | float) -> Tensor:
    """Zero up to `margin`. Its slope then rises to 1 over a length of 0.1."""
    excess = (gap - margin).relu()
    return F.smooth_l1_loss(excess, torch.zeros_like(excess), reduction="none", beta=0.1)


def beyond_chance(recall: Recall, name: str, gaps: Tensor, count: Tensor) -> Tensor:
    """Hinges of the gaps' running means at about a standard error, with this batch's gradient."""
    means, counted = averaged(recall, name, gaps, count)
    means = with_gradient(means, gaps * (count > 0))
    return hinge(means, NOISE * counted.rsqrt())


def insistent(recall: Recall, name: str, loss: Tensor) -> Tensor:
    """Multiplies the gradient by a gain, from 1 to 8, that grows while the loss stays above 0.05.

    How hard the critic pulls back depends on the model, and this lets one weight serve them all.
    """
    log_gain = recall(name)
    recall.keep(
        name, (log_gain + 0.02 * (loss.detach().clamp_max(0.5) - 0.05)).clamp(0, math.log(8))
    )
    return with_gradient(loss.detach(), loss * log_gain.exp())
