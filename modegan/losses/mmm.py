"""The loss that maximises middle and minor modes."""

from typing import Any

import torch
from torch import Tensor, nn

from modegan.losses import draws
from modegan.losses.parts import combine, minor_modes, setup
from modegan.losses.parts.batch import Batch, Samples, as_batch, real_batch
from modegan.losses.parts.hinge import TINY
from modegan.losses.parts.memory import Memory, Recall
from modegan.ops import tensors


class MMMLoss(nn.Module):
    """Gives a generator the diversity of its data, and is silent once it has it.

    Make one module for each generator, keep it from step to step, and give it a weight of 2. In
    training mode it keeps running averages, since one batch cannot tell a lost mode from chance.
    The loss is the sum of these parts, which `parts` holds after each call:
        spread: the samples of one condition vary less than the data's, or in fewer directions;
        alignment: they vary in other directions than the data's, or in finer detail;
        modes: a cluster of the data, or a class, gets less than its share of them;
        strays: they fall between the data's clusters.
    These see images at up to 16 px a side. Without `real` there is only the spread, on every
    pixel, as mean(-log s) over singular values s.

    `fakes` is one of:
        one batch (N, ...) of one condition;
        one batch (N, ...) whose conditions are `labels`, any integers of shape (N,);
        a list of m >= 2 draws (n, ...) for the same n conditions.
    A draw may be a list of scales. `real` takes the same forms, with `real_labels`, which default
    to `labels`, and gets no gradient. Draws, with one batch of n as `real` and no labels, are
    paired: row i of `real` is the true output for condition i.

    Args:
        form: "spectral" is the loss above. "printed" is -mean|I - 2M| with M one number for each
            condition, as in the MMMGAN paper. It does not see collapse, and does not use `real`.
        reduction: "none" gives a value for each condition, in ascending order of label, highest
            for the collapsed ones. "mean" and "sum" are their mean and sum.
        eps: s is read as sqrt(s^2 + eps^2), which bounds the loss and its gradient. It is in units
            of real's standard deviation, or without `real` in the samples' own units.
        alignment: The weight of that part.
        across_ranks: Takes the batches of all ranks as one. Each rank must make the call.

    >>> mmm, real = MMMLoss(), torch.randn(32, 3, 4, 4)
    >>> mmm(real, real=real)
    tensor(0.)
    >>> _ = mmm.eval()(real[:1].expand_as(real), real=real)  # One image, 32 times.
    >>> max(mmm.parts, key=mmm.parts.get)
    'spread'
    """

    def __init__(
        self,
        form: str = "spectral",
        reduction: str = "mean",
        eps: float = 0.01,
        *,
        alignment: float = 0.25,
        across_ranks: bool = False,
    ) -> None:
        super().__init__()
        if form not in ("spectral", "printed"):
            raise ValueError(f"form must be 'spectral' or 'printed', got {form!r}")
        draws.check_reduction(reduction)
        tensors.check_eps(eps)
        if not alignment >= 0:
            raise ValueError(f"alignment must not be negative, got {alignment}")
        self.form, self.reduction, self.eps = form, reduction, eps
        self.alignment, self.across_ranks = alignment, across_ranks
        self.memory = Memory()
        self.parts: dict[str, Tensor] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "memory" not in self._modules:  # Pickled by 0.2.0.
            self.memory, self.parts = Memory(), {}

    def forward(
        self,
        fakes: Samples,
        labels: Tensor | None = None,
        *,
        real: Samples | None = None,
        real_labels: Tensor | None = None,
    ) -> Tensor:
        if real is None and real_labels is not None:
            raise ValueError("real_labels was given without real")
        if isinstance(fakes, (list, tuple)) and all(map(torch.is_tensor, fakes)):
            draws.check_list("fakes", fakes)  # One draw would pass for one condition.
        fake = as_batch("fakes", fakes, "labels", labels, self.across_ranks)
        like = fake.scales[-1]
        if like.shape[0] == 0:
            return draws.empty_batch_loss([fake.scales], self.reduction)
        data = None
        if real is not None and self.form == "spectral":
            own_labels = labels if real_labels is None else real_labels
            data = real_batch(real, own_labels, fake, self.across_ranks)
        with torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False):
            if self.form == "printed":
                each = [_printed(x, fake.groups) for x in fake.scales]
                return _reduce(torch.stack(each).mean(0), fake, self.reduction)
            parts = self._parts(fake, data, borrowed_labels=real_labels is None)
            self.parts = {name: part.detach() for name, part in parts.items()}
            loss = torch.stack(list(parts.values())).sum()
            if self.reduction == "mean":
                return loss
            return _reduce(loss + _excess(fake, data, self.eps), fake, self.reduction)

    def _parts(self, fake: Batch, real: Batch | None, borrowed_labels: bool) -> dict[str, Tensor]:
        stored = dict(self.memory.named_buffers()) if self.training else {}
        recall, paired = Recall(stored, fake.scales[-1]), _is_paired(fake, real)
        setup.check(fake, real, paired, earlier=stored or self.parts)
        if real is None:
            spreads = [minor_modes.unbounded_spread(x, fake.groups, self.eps) for x in fake.scales]
            return {"spread": torch.stack(spreads).mean()}
        if paired:
            parts = combine.paired(recall, fake, real, self.eps)
        else:
            options = borrowed_labels, self.training, self.eps, self.alignment
            parts = combine.unpaired(recall, fake, real, *options)
        if self.training:
            self.memory.store(recall, torch.stack(list(parts.values())).isfinite().all())
        return parts

    def extra_repr(self) -> str:
        options = f"form={self.form!r}, reduction={self.reduction!r}, eps={self.eps}"
        return f"{options}, alignment={self.alignment}, across_ranks={self.across_ranks}"


def mmm_loss(
    fakes: Samples,
    labels: Tensor | None = None,
    *,
    real: Samples | None = None,
    real_labels: Tensor | None = None,
    form: str = "spectral",
    reduction: str = "mean",
    eps: float = 0.01,
    alignment: float = 0.25,
    across_ranks: bool = False,
) -> Tensor:
    """`MMMLoss` on one batch. With no memory, it sees a lost mode only if the mean moves."""
    loss = MMMLoss(form, reduction, eps, alignment=alignment, across_ranks=across_ranks).eval()
    return loss.forward(fakes, labels, real=real, real_labels=real_labels)


def _is_paired(fake: Batch, real: Batch | None) -> bool:
    if real is None or real.labels is not None or real.draws > 1 or fake.draws == 1:
        return False
    return fake.groups.shape[0] == fake.draws * real.groups.shape[0]


def _printed(x: Tensor, groups: Tensor) -> Tensor:
    """Gives each sample its condition's value."""
    middle = tensors.group_mean(tensors.flatten(x).mean(1, keepdim=True), groups)
    distances = (tensors.flatten(x) - 2 * middle).abs().mean(1, keepdim=True)
    return -tensors.group_mean(distances, groups)[:, 0]


def _excess(fake: Batch, real: Batch | None, eps: float) -> Tensor:
    """For each sample, how much further its condition's spread falls short than the average's."""
    sizes = tensors.group_sizes(fake.groups)
    weights, losses = (sizes > 1) / sizes.to(fake.scales[0].dtype), []
    for i, x in enumerate(fake.scales):
        energies = minor_modes.centred(tensors.flatten(x), fake.groups).square().mean(1, True)
        variances = (
            tensors.group_mean(energies, fake.groups)[:, 0] * sizes / (sizes - 1).clamp_min(1)
        )
        if real is None:
            losses.append(-(variances + eps**2).log() / 2)
            continue
        y = tensors.flatten(real.scales[i])
        if _is_paired(fake, real):
            wanted = (tensors.flatten(x) - y[fake.groups]).square().mean().detach() / 2
        else:
            energy = minor_modes.centred(y, real.groups).square().mean(1).sum()
            wanted = energy / minor_modes.freedom(real.groups).clamp_min(1)
        floor = eps**2 * wanted + TINY
        losses.append(((wanted + floor).log() - (variances + floor).log()).relu() / 2)
    loss = torch.stack(losses).mean(0)
    return (loss - weights @ loss / weights.sum().clamp_min(1)) * (sizes > 1)


def _reduce(values: Tensor, fake: Batch, reduction: str) -> Tensor:
    """Reduces over conditions, from `values` that repeat a condition's value for each sample."""
    shares = values / tensors.group_sizes(fake.groups)
    if reduction != "none":
        return shares.sum() / (fake.groups.max() + 1 if reduction == "mean" else 1)
    count = values.shape[0] // fake.draws if fake.draws > 1 else fake.groups.unique().shape[0]
    return values.new_zeros(count).index_add(0, fake.groups, shares)
