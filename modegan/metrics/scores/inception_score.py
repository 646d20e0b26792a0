"""The Inception score: how confident and how varied a classifier's answers are."""

import torch
from torch.special import entr

from modegan.metrics.checks import Array, as_samples, check_count
from modegan.metrics.numerics import metric
from modegan.metrics.ordering import shuffled
from modegan.metrics.scores.kid import Estimate


@metric
def inception_score(logits: Array, *, splits: int = 10, seed: int = 0) -> Estimate:
    """exp(mean KL(p(y|x) || p(y))) in float64, over the splits of a seeded shuffle.

    >>> round(inception_score(1000 * torch.eye(3), splits=1).mean, 6)
    3.0
    """
    check_count("splits", splits)
    x = as_samples("logits", logits, 2 * splits)  # A split of one sample always scores 1.
    scores = []
    for part in shuffled(x, seed).tensor_split([i * len(x) // splits for i in range(1, splits)]):
        p = x[part].double().softmax(1)
        scores.append((entr(p.mean(0)).sum() - entr(p).sum(1).mean()).exp())
    return Estimate.over(torch.stack(scores))
