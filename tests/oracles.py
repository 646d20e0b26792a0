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


def squared_singular_values(groups):
    # An orthonormal basis of the vectors that sum to zero removes each group's mean, and with it
    # the zero singular values, which have no second derivative.
    bases = [torch.tensor(scipy.linalg.null_space([[1.0] * len(g)])).T for g in groups]
    minor = torch.cat([b @ g.reshape(len(g), -1) for b, g in zip(bases, groups, strict=True)])
    return torch.linalg.svdvals(minor) ** 2 / max(minor.shape)


def mmm_loss(fakes, labels=None, *, real=None, eps=0.01):
    """For real data that is grouped as the fakes are."""
    own = squared_singular_values(conditions(fakes, labels))
    if real is None:
        return -(own + eps**2).sqrt().log().mean()
    data = squared_singular_values(conditions(real, labels))
    floor = eps**2 * data.mean()
    return ((data + floor).sqrt().log() - (own + floor).sqrt().log()).relu().mean()
