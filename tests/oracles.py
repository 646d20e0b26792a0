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


def misalignment(fakes, reals, eps):
    x, y = contrasts(fakes), contrasts(reals)
    ridge = eps**2 * y.square().sum(1).mean()

    def explained(rows, by):
        products = by @ rows.T
        gram = by @ by.T + ridge * torch.eye(len(by), dtype=by.dtype)
        return (products * torch.linalg.solve(gram, products)).sum()

    held_out = 0
    for g, group in enumerate(reals):
        for i, sample in enumerate(group):
            others = [*reals[:g], torch.cat([group[:i], group[i + 1 :]]), *reals[g + 1 :]]
            held_out += explained((sample - group.mean(0)).reshape(1, -1), contrasts(others))
    wanted = held_out / (y.square().sum() + ridge * len(y))
    share = (explained(x, y) + ridge * len(x)) / (x.square().sum() + ridge * len(x))
    return (wanted / share).clamp_min(1).log()


def mmm_loss(fakes, labels=None, *, real=None, eps=0.01):
    """For real data that is grouped as the fakes are."""
    fakes = conditions(fakes, labels)
    own = squared_singular_values(fakes)
    if real is None:
        return -(own + eps**2).sqrt().log().mean()
    reals = conditions(real, labels)
    data = squared_singular_values(reals)
    floor = eps**2 * data.mean()
    shortfall = ((data + floor).sqrt().log() - (own + floor).sqrt().log()).relu().mean()
    return shortfall + misalignment(fakes, reals, eps) / 4
