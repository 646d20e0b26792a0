"""Computes the parts of `MMMLoss` for a batch of fakes and a batch of real data."""

import torch
from torch import Tensor

from modegan.losses.parts import middle_modes, minor_modes, pairs, pooling
from modegan.losses.parts.batch import Batch
from modegan.losses.parts.hinge import TINY, beyond_chance, insistent
from modegan.losses.parts.memory import Recall
from modegan.ops import tensors

_CLASSES = 128  # Rows in the tables of the middle modes. Row 0 is for samples with no label.


def paired(recall: Recall, fake: Batch, real: Batch, eps: float) -> dict[str, Tensor]:
    losses = []
    for i, (x, y) in enumerate(zip(fake.scales, real.scales, strict=True)):
        units = _units(recall, f"_{i}", y)
        losses.append(pairs.miscalibration(recall, f"_{i}", x / units, y / units, eps))
    return {"spread": torch.stack(losses).mean()}


def unpaired(
    recall: Recall,
    fake: Batch,
    real: Batch,
    borrowed_labels: bool,
    remembers: bool,
    eps: float,
    alignment: float,
) -> dict[str, Tensor]:
    """With `borrowed_labels`, real has the labels of the fakes, which may not be its own."""
    scales = []
    for i, (x, y) in enumerate(zip(fake.scales, real.scales, strict=True)):
        x, y = pooling.coarse(x), pooling.coarse(y)
        units = _units(recall, f"_{i}", y)
        scales.append((x / units, y / units))
    x, y = map(tensors.flatten, scales[-1])
    units = units.expand(scales[-1][1].shape[1:]).flatten()

    groups, real_groups = fake.groups, real.groups
    size, classes, real_classes = 1, 0 * groups, 0 * real_groups
    if fake.labels is not None and real.labels is not None:
        size = _CLASSES
        classes, real_classes = 1 + fake.labels % (size - 1), 1 + real.labels % (size - 1)
        if borrowed_labels and real.draws == 1:
            fit = _labels_fit(recall, y, real_groups)
            same, groups = groups is real_groups, fit * groups
            real_groups = groups if same else fit * real_groups
            classes, real_classes = fit * classes, fit * real_classes

    groups, real_groups = minor_modes.with_equal_freedom(groups, real_groups)
    count, by_scale = minor_modes.freedom(groups).to(x.dtype), []
    for i, (a, b) in enumerate(scales):
        gaps = minor_modes.gaps(a, groups, b, real_groups, eps, alignment > 0)
        losses = beyond_chance(recall, f"gaps_{i}", gaps, count)
        spread = insistent(recall, f"gain_{i}", losses[:2].amax())
        by_scale.append(torch.stack([spread, alignment * losses[2:].sum()]))
    spread, misalignment = torch.stack(by_scale).mean(0)
    sides = recall, x, classes, y, real_classes, size
    modes, strays = middle_modes.offset(*sides), torch.zeros_like(spread)
    if remembers:
        starved, strays = middle_modes.bins(*sides, units, eps)
        modes = modes + starved
    return {"spread": spread, "alignment": misalignment, "modes": modes, "strays": strays}


def _units(recall: Recall, name: str, real: Tensor) -> Tensor:
    """The range of each column or channel, shaped to divide a sample.

    The narrowest tenth are not stretched further than the rest, since in a flattened image those
    are pixels that hardly ever change.
    """
    if real.dim() == 1:
        return real.new_ones(())
    others = [0, *range(2, real.dim())]
    ranges = torch.maximum(
        real.amax(others) - real.amin(others), 0.999 * recall(f"ranges{name}", real.shape[1])
    )
    ordered, constant = recall.keep(f"ranges{name}", ranges).sort().values, (ranges == 0).sum()
    place = (constant + (real.shape[1] - constant) // 10).clamp_max(real.shape[1] - 1)
    ranges = torch.maximum(ranges, ordered.index_select(0, place[None]))
    return torch.where(ranges == 0, 1, ranges).view(-1, *[1] * (real.dim() - 2))


def _labels_fit(recall: Recall, y: Tensor, groups: Tensor) -> Tensor:
    """Whether the labels explain more of real's variance than labels drawn apart from it would.

    This is an analysis of variance over all batches so far. Its standard error is that of data in
    one dimension, which is the largest.
    """
    n, free = y.shape[0], minor_modes.freedom(groups).to(y.dtype)
    within = minor_modes.centred(y, groups).square().sum() / free.clamp_min(1)
    total = (y - y.mean(0)).square().sum() / max(n - 1, 1)
    noise = 2 * (n - 1 - free) / (max(n - 1, 1) * free.clamp_min(1))
    evidence = torch.stack([1 - (within + TINY) / (total + TINY), noise]) * (free > 0)
    explained, variance = recall.add("labels", evidence, 0.9999)
    return explained > 4 * variance.sqrt() + 1e-3
