"""Computes the parts of `MMMLoss` for a batch of fakes and a batch of real data."""

import torch
from torch import Tensor

from modegan.losses.parts import middle_modes, minor_modes, pairs
from modegan.losses.parts.batch import Batch
from modegan.losses.parts.hinge import TINY
from modegan.losses.parts.memory import Recall
from modegan.ops import tensors

_CLASSES = 128  # Rows in the tables of the middle modes. Row 0 is for samples with no label.
_COARSE = 16  # Middle modes are found at this side or less.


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
    units = [_units(recall, f"_{i}", y) for i, y in enumerate(real.scales)]
    x, y = (_coarse(side.scales[-1]) for side in (fake, real))
    coarse_units = units[-1].expand(y.shape[1:]).flatten()
    x, y = tensors.flatten(x) / coarse_units, tensors.flatten(y) / coarse_units

    groups, real_groups = fake.groups, real.groups
    size, classes, real_classes = 1, 0 * groups, 0 * real_groups
    if fake.labels is not None and real.labels is not None:
        size = _CLASSES
        classes, real_classes = 1 + fake.labels % (size - 1), 1 + real.labels % (size - 1)
        if borrowed_labels and real.draws == 1:
            fit = _labels_fit(recall, y, real_groups)
            groups, real_groups = fit * groups, fit * real_groups
            classes, real_classes = fit * classes, fit * real_classes

    by_scale = [
        minor_modes.spread_and_alignment(
            recall, f"_{i}", a / unit, groups, b / unit, real_groups, eps, alignment
        )
        for i, (a, b, unit) in enumerate(zip(fake.scales, real.scales, units, strict=True))
    ]
    spread, misalignment = (torch.stack(part).mean() for part in zip(*by_scale, strict=True))
    sides = recall, x, classes, y, real_classes, size
    modes, strays = middle_modes.offset(*sides), torch.zeros_like(spread)
    if remembers:
        starved, strays = middle_modes.bins(*sides, coarse_units, eps)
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


def _coarse(x: Tensor) -> Tensor:
    for axis in range(2, x.dim()):
        step = -(-x.shape[axis] // _COARSE)
        if step > 1:
            side = x.shape[axis] // step
            x = x.narrow(axis, 0, side * step).unflatten(axis, (side, step)).mean(axis + 1)
    return x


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
