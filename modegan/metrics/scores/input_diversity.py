"""Diversity for each input, as image translation and text-to-image papers report it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modegan.metrics.checks import Array, TooFewSamples, as_labels, as_samples, as_tensor
from modegan.metrics.classes import members
from modegan.metrics.numerics import metric
from modegan.metrics.ordering import shuffled

_MOST_OUTPUTS = 200  # Of one input. The number of pairs grows with the square.


@metric
def input_diversity(
    outputs: Array, inputs: Any, distance: Callable[[Tensor, Tensor], Tensor] | None = None
) -> float:
    """The mean distance between two outputs for one input. `inputs` has each output's input id.

    It is Euclidean, unless `distance` is given: a function of two batches, such as torchmetrics'
    LPIPS, that returns the distance of each pair or their mean.

    >>> input_diversity(torch.tensor([[0.0], [3.0], [7.0], [8.0]]), ["a", "a", "b", "b"])
    2.0
    """
    rows, means = as_samples("outputs", outputs, 2), []
    for places in members(as_labels("inputs", inputs, len(rows))).values():
        if len(places) < 2:
            continue
        chosen = [places[i] for i in shuffled(rows[places], 0)[:_MOST_OUTPUTS].tolist()]
        if distance is None:
            means.append(float(torch.pdist(rows[chosen].double()).mean()))
            continue
        x = as_tensor("outputs", outputs[chosen])
        batches = torch.triu_indices(len(x), len(x), 1, device=x.device).split(16, 1)
        total = sum(len(i) * float(distance(x[i], x[j]).mean()) for i, j in batches)
        means.append(total / (len(x) * (len(x) - 1) / 2))
    if not means:
        raise TooFewSamples("an input needs at least 2 outputs, marked by one label")
    return math.fsum(means) / len(means)
