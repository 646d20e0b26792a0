"""The forms in which `MMMLoss` takes samples, brought to one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from modegan.losses import draws
from modegan.ops import ranks, tensors

Samples = Tensor | Sequence[draws.Draw]


class Batch(NamedTuple):
    """`scales` holds all samples at each scale, draw after draw, in float32 or float64.

    Samples with one id in `groups`, which counts from 0, have one condition. `labels` are the
    caller's, one for each sample.
    """

    scales: list[Tensor]
    groups: Tensor
    labels: Tensor | None
    draws: int


def as_batch(
    name: str, samples: Samples, labels_name: str, labels: Tensor | None, across_ranks: bool
) -> Batch:
    if not isinstance(samples, (Tensor, list, tuple)):
        raise TypeError(f"{name} must be a tensor or a list of draws, got {type(samples).__name__}")
    scales = draws.by_scale(name, [samples] if isinstance(samples, Tensor) else samples)
    if labels is not None:
        labels = tensors.checked_labels(labels_name, labels, scales[0][0])
    if across_ranks and ranks.several():
        join = ranks.Joined(scales[0][0])
        scales = [[join(x) for x in scale] for scale in scales]
        labels = None if labels is None else join(labels)
    count, rows = len(scales[0]), torch.arange(scales[0][0].shape[0], device=scales[0][0].device)
    if count > 1:
        joined = [tensors.widen(torch.cat(scale)) for scale in scales]
        repeated = None if labels is None else labels.repeat(count)
        return Batch(joined, rows.repeat(count), repeated, count)
    groups = 0 * rows if labels is None else tensors.group_ids(labels)
    return Batch([tensors.widen(scale[0]) for scale in scales], groups, labels, 1)


def real_batch(real: Samples, labels: Tensor | None, fake: Batch, across_ranks: bool) -> Batch:
    """Detached, and in the dtype of the fakes."""
    if isinstance(real, (list, tuple)) and len(fake.scales) > 1 and all(map(torch.is_tensor, real)):
        real = [real]  # The scales of one batch.
    batch = as_batch("real", real, "real_labels (by default, labels)", labels, across_ranks)
    wanted, shapes = ([tuple(x.shape[1:]) for x in side.scales] for side in (fake, batch))
    if shapes != wanted:
        raise ValueError(f"real needs the sample shapes of fakes, {wanted}, got {shapes}")
    tensors.check_device("real", batch.scales[0], "fakes", fake.scales[0])
    if batch.groups.shape[0] == 0:
        raise ValueError(f"real needs samples, got 0 beside {fake.groups.shape[0]} fakes")
    alike = batch.draws == fake.draws and batch.groups.shape == fake.groups.shape
    # With the same groups, neither side needs cutting to the other's size.
    if alike and batch.labels is fake.labels:
        batch = batch._replace(groups=fake.groups)
    return batch._replace(scales=[x.detach().to(fake.scales[0].dtype) for x in batch.scales])
