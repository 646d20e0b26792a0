"""Samples by class."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from modegan.metrics.checks import Array, Label, TooFewSamples, as_labels, as_tensor


def members[T](labels: Iterable[T]) -> dict[T, list[int]]:
    """The indices of each label."""
    places = defaultdict(list)
    for place, label in enumerate(labels):
        places[label].append(place)
    return dict(places)


def stratified(labels: Sequence[Any], order: Iterable[int], count: int) -> np.ndarray:
    """The mask of a stratified sample of size `count`. `order` is a shuffle of the indices."""
    by_label = sorted(order, key=lambda place: repr(labels[place]))
    marks = np.zeros(len(labels), bool)
    marks[by_label] = np.diff(np.arange(len(labels) + 1) * count // len(labels)) > 0
    return marks


def per_class[T](
    function: Callable[..., T], *sets: tuple[Array, Any], **options: Any
) -> dict[Label, T | None]:
    """Calls a metric on each class of the first set. A set is a pair (samples, labels).

    A class that has too few samples for the metric, such as one that the generator has dropped,
    gets None.

    >>> import torch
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
