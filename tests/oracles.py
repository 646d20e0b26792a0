"""Each formula once more, as plainly as possible and with no code from the library."""

from itertools import combinations

import scipy.linalg
import torch
import torch.nn.functional as F


def resize_conv2d(
    x,
    weight,
    bias=None,
    *,
    scale_factor=2,
    mode="nearest",
    align_corners=None,
    padding_mode="zeros",
    groups=1,
):
    conv = torch.nn.Conv2d(
        x.shape[1],
        len(weight),
        weight.shape[2:],
        padding="same",
        groups=groups,
        bias=bias is not None,
        padding_mode=padding_mode,
    )
    up = F.interpolate(x, scale_factor=scale_factor, mode=mode, align_corners=align_corners)
    return torch.func.functional_call(conv, {"weight": weight, "bias": bias}, up)


def pixel_norm(x, eps=1e-8, negative_slope=None):
    if negative_slope is not None:
        x = torch.where(x > 0, x, negative_slope * x)
    return x / ((x**2).mean(1, keepdim=True) + eps).sqrt()


def minibatch_stddev(x, labels=None, group_size=None, eps=1e-8):
    if labels is None:
        size = min(group_size or len(x), len(x))
        labels = torch.tensor([min(i // size, len(x) // size - 1) for i in range(len(x))])
    spreads = [(x[labels == label].var(0, correction=0) + eps).sqrt().mean() for label in labels]
    return torch.cat([x, torch.stack([s.expand(1, *x.shape[2:]) for s in spreads])], 1)


def mode_seeking_loss(fakes, latents, eps=1e-5, reduction="mean"):
    if reduction == "none":
        rows = [slice(i, i + 1) for i in range(len(fakes[0]))]
        return torch.stack(
            [mode_seeking_loss([x[r] for x in fakes], [z[r] for z in latents], eps) for r in rows]
        )
    pairs = list(combinations(zip(fakes, latents, strict=True), 2))
    return sum(
        1 / ((a - b).abs().mean() / (y - z).abs().mean() + eps) for (a, y), (b, z) in pairs
    ) / len(pairs)


def conditions(samples, labels):
    if isinstance(samples, list):
        return list(torch.stack(samples, 1))
    return [samples] if labels is None else [samples[labels == c] for c in labels.unique()]


def contrasts(groups):
    # An orthonormal basis of the vectors that sum to zero removes each group's mean, and with it
    # the zero singular values, which have no second derivative.
    groups = [g.reshape(len(g), -1) for g in groups if len(g)]
    bases = [torch.tensor(scipy.linalg.null_space([[1.0] * len(g)])).T for g in groups]
    return torch.cat([b @ g for b, g in zip(bases, groups, strict=True)])


def squared_singular_values(groups):
    minor = contrasts(groups)
    return torch.linalg.svdvals(minor) ** 2 / max(minor.shape)


def held_out_energy(reals, ridge):
    """How much of each real minor mode the other real samples explain."""
    total = 0
    for g, group in enumerate(reals):
        for i, sample in enumerate(group):
            others = [*reals[:g], torch.cat([group[:i], group[i + 1 :]]), *reals[g + 1 :]]
            total += explained((sample - group.mean(0)).reshape(1, -1), contrasts(others), ridge)
    return total


def explained(rows, by, ridge):
    products = by @ rows.T
    gram = by @ by.T + ridge * torch.eye(len(by), dtype=by.dtype)
    return (products * torch.linalg.solve(gram, products)).sum()


def fine_energy(x):
    """Of images with even sides: what the means of blocks of 2 x 2 leave."""
    blocks = x.unfold(2, 2, 2).unfold(3, 2, 2)
    return (blocks - blocks.mean((4, 5), keepdim=True)).square().sum()


def channel_energies(x):
    return torch.linalg.qr(x.movedim(1, -1).flatten(0, -2)).R.diagonal() ** 2


def huber_hinge(gap, margin):
    excess = (gap - margin).clamp_min(0)
    return torch.where(excess < 0.1, 5 * excess**2, excess - 0.05)


def mmm_without_real(fakes, eps=0.01):
    return -(squared_singular_values(fakes) + eps**2).sqrt().log().mean()


def mmm_parts(fakes, reals, eps=0.01):
    """Spread and alignment on one batch, for groups of equal sizes and channels of range 1."""
    x, y = contrasts(fakes), contrasts(reals)
    ridge, margin = eps**2 * y.square().sum() / min(y.shape), 0.7 / len(y) ** 0.5
    own, data = ((torch.linalg.svdvals(side) ** 2 + ridge).sqrt().log() for side in (x, y))

    def shortfall(ours, theirs):
        prior, wanted = 10 * eps**2 * y.square().sum(), theirs / y.square().sum()
        share = (ours + prior * wanted) / (x.square().sum() + prior)
        return ((wanted + 1e-3) / (share + 1e-3)).log().reshape(-1)

    gaps = [shortfall(explained(x, y, ridge), held_out_energy(reals, ridge))]
    if fakes[0].dim() == 4:
        images = [side.view(-1, *fakes[0].shape[1:]) for side in (x, y)]
        gaps += [-shortfall(*map(fine_energy, images))]
        gaps += [shortfall(*map(channel_energies, images)) / 2]
    strong = [
        (torch.linalg.svdvals(side) ** 2 * eps**2 / ridge).log1p().sum() / 2 + eps**2 * min(y.shape)
        for side in (x, y)
    ]
    gap = max((data - own).mean(), (strong[1] / strong[0]).sqrt().log())
    alignment = huber_hinge(torch.cat(gaps), margin).sum()
    return {"spread": huber_hinge(gap, margin), "alignment": alignment / 4}
