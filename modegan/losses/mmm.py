"""The loss that maximises middle and minor modes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from modegan.losses import draws
from modegan.ops import ranks, tensors
from modegan.ops.mmm import Batch, mmm, shortfall

Samples = Tensor | Sequence[draws.Draw]


def _condition_means(batch: Batch, values: Tensor, ids: Tensor) -> Tensor:
    count = (batch.draws[0] if batch.labels is None else batch.labels.unique()).shape[0]
    return values.new_zeros(count).scatter_add(0, ids, values / tensors.group_sizes(ids))


def _variances(batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns each condition's unbiased variance, and its degrees of freedom."""
    x, ids, _ = batch.minor_modes()
    biased = _condition_means(batch, x.square().mean(1), ids)
    sizes = torch.zeros_like(biased).scatter(0, ids, tensors.group_sizes(ids).to(x.dtype))
    return biased * sizes / (sizes - 1).clamp_min(1), sizes - 1


def _spectral(
    fake: Batch, real: Batch | None, eps: float, alignment: float, per_condition: bool
) -> Tensor:
    loss = mmm(fake, real, eps, alignment)
    if not per_condition:
        return loss
    wanted = None
    if real is not None:
        variances, freedom = _variances(real)
        wanted = ((variances * freedom).sum() / freedom.sum()).to(loss.dtype)
    # Each condition answers for its own spread. What is left of the loss, they share.
    variances, freedom = _variances(fake)
    alone, counted = shortfall(variances, wanted, wanted, eps), freedom > 0
    return loss + (alone - (alone * counted).sum() / counted.sum()) * counted


def _printed(fake: Batch, per_condition: bool) -> Tensor:
    x, ids = fake.rows()
    middle = tensors.group_mean(x.mean(1, keepdim=True), ids)
    distances = (x - 2 * middle).abs().mean(1)
    if per_condition:
        return -_condition_means(fake, distances, ids)
    return -(distances / tensors.group_sizes(ids)).sum() / (ids.max() + 1)


def _batches(
    name: str, samples: Samples, labels_name: str, labels: Tensor | None, across_ranks: bool
) -> list[Batch]:
    """Checks one of the input forms, and returns a batch for each scale."""
    if not isinstance(samples, (Tensor, list, tuple)):
        raise TypeError(f"{name} must be a tensor or a list of draws, got {type(samples).__name__}")
    scales = draws.by_scale(name, [samples] if isinstance(samples, Tensor) else samples)
    first = scales[0][0]
    if labels is not None:
        labels = tensors.checked_labels(labels_name, labels, first)
    if len(scales[0]) > 1:
        labels = None
    elif labels is None:
        labels = first.new_zeros(first.shape[0], dtype=torch.int64)
    if across_ranks and ranks.several():
        join = ranks.Joined(first)
        scales = [[join(x) for x in scale] for scale in scales]
        labels = None if labels is None else join(labels)
    return [Batch(scale, labels) for scale in scales]


def _require_repeats(name: str, batch: Batch) -> None:
    if batch.labels is None and batch.draws[0].shape[0] > 0:
        return
    n = batch.draws[0].shape[0]
    advice = "Pass a list of draws, or make batches with modegan.ClassGroupedSampler."
    if batch.labels is None or n < 2:
        raise ValueError(f"{name} needs at least 2 samples of one condition, got {n}. {advice}")
    problem = f"no label repeats in {name}, so there is no diversity to measure"
    if not batch.labels.is_cpu or torch.compiler.is_compiling():
        # Reading the labels here would stall the device, or break the graph.
        torch._assert_async(tensors.group_ids(batch.labels).max() < n - 1, f"{problem}. {advice}")
    elif len(set(batch.labels.tolist())) == n:
        raise ValueError(f"{problem}: got {batch.labels}. {advice}")


def _real_batches(
    real: Samples, labels: Tensor | None, fakes: list[Batch], across_ranks: bool
) -> list[Batch]:
    if isinstance(real, (list, tuple)) and len(fakes) > 1 and all(map(torch.is_tensor, real)):
        real = [real]  # The scales of one batch.
    reals = _batches("real", real, "real_labels (by default, labels)", labels, across_ranks)
    shapes = [[tuple(b.draws[0].shape[1:]) for b in batches] for batches in (fakes, reals)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"real needs the sample shapes of fakes, {shapes[0]}, got {shapes[1]}")
    tensors.check_device("real", reals[0].draws[0], "fakes", fakes[0].draws[0])
    _require_repeats("real", reals[0])
    return [Batch([x.detach() for x in batch.draws], batch.labels) for batch in reals]


def _check_options(form: str, reduction: str, eps: float, alignment: float) -> None:
    if form not in ("spectral", "printed"):
        raise ValueError(f"form must be 'spectral' or 'printed', got {form!r}")
    draws.check_reduction(reduction)
    tensors.check_eps(eps)
    if not alignment >= 0:
        raise ValueError(f"alignment must not be negative, got {alignment}")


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
    """The function behind `MMMLoss`."""
    _check_options(form, reduction, eps, alignment)
    if real is None and real_labels is not None:
        raise ValueError("real_labels was given without real")
    if isinstance(fakes, (list, tuple)) and all(map(torch.is_tensor, fakes)):
        draws.check_list("fakes", fakes)  # One draw would pass for one condition.
    batches = _batches("fakes", fakes, "labels", labels, across_ranks)
    if batches[0].draws[0].shape[0] == 0:
        return draws.empty_batch_loss([batch.draws for batch in batches], reduction)
    _require_repeats("fakes", batches[0])
    each = reduction != "mean"
    if form == "printed":
        losses = [_printed(batch, each) for batch in batches]
    elif real is None:
        losses = [_spectral(batch, None, eps, alignment, each) for batch in batches]
    else:
        real_labels = labels if real_labels is None else real_labels
        reals = _real_batches(real, real_labels, batches, across_ranks)
        losses = [
            _spectral(*pair, eps, alignment, each) for pair in zip(batches, reals, strict=True)
        ]
    return draws.over_scales(losses, reduction)


class MMMLoss(nn.Module):
    """Makes the samples of each condition differ as much as the data's do, and along its lines.

    A sample's minor mode is its difference from the mean of its condition. With s the singular
    values of the batch's minor modes, and p the share of them in the span of real's, the loss is
    mean(relu(log s_real - log s)) + alignment * relu(log p_real - log p). It is zero once the
    fakes are as diverse as `real`. Without `real` it is mean(-log s). Start with a weight of 2.

    `fakes` is one of:
        a list of m >= 2 draws (n, ...) for the same n conditions;
        one batch (N, ...) whose conditions are `labels`, any integers of shape (N,);
        one batch (N, ...) of one condition.
    A draw may be a list of scales, whose losses are averaged. `real` takes the same forms, with
    `real_labels`, which default to `labels`. No gradient flows to it.

    Args:
        form: "spectral" is the loss above. "printed" is -mean|I - 2M| with M one number for each
            condition, as in the MMMGAN paper. It does not see collapse, and does not use `real`.
        reduction: "none" gives a value for each condition, in ascending order of label, highest
            for the collapsed ones. "mean" and "sum" are their mean and sum.
        eps: s is read as sqrt(s^2 + eps^2), which bounds the loss and its gradient. It is in units
            of real's standard deviation, or without `real` in the samples' own units.
        alignment: The weight of the second term, which noise cannot satisfy as it can the first.
        across_ranks: Takes the batches of all ranks as one. Each rank must make the call.

    >>> real, labels = torch.randn(8, 3, 4, 4), torch.tensor([0, 0, 0, 1, 1, 1, 2, 2])
    >>> MMMLoss()(real, labels, real=real)
    tensor(0.)
    >>> bool(MMMLoss()(real[labels], labels, real=real) > 4)  # One image for each class.
    True
    """

    alignment, across_ranks = 0.0, False  # For pickles that lack them.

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
        _check_options(form, reduction, eps, alignment)
        self.form, self.reduction, self.eps = form, reduction, eps
        self.alignment, self.across_ranks = alignment, across_ranks

    def forward(
        self,
        fakes: Samples,
        labels: Tensor | None = None,
        *,
        real: Samples | None = None,
        real_labels: Tensor | None = None,
    ) -> Tensor:
        return mmm_loss(
            fakes,
            labels,
            real=real,
            real_labels=real_labels,
            form=self.form,
            reduction=self.reduction,
            eps=self.eps,
            alignment=self.alignment,
            across_ranks=self.across_ranks,
        )

    def extra_repr(self) -> str:
        options = f"form={self.form!r}, reduction={self.reduction!r}, eps={self.eps}"
        return f"{options}, alignment={self.alignment}, across_ranks={self.across_ranks}"
