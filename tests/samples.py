"""Made-up data for the tests of the losses."""

import torch
import torch.nn.functional as F

GRID = torch.cartesian_prod(*[torch.linspace(-4, 4, 5)] * 2)


def photos(n):
    """Like photos, these vary a lot in a few directions and a little in many."""
    layers = [
        F.interpolate(torch.randn(n, 3, s, s), size=16) * 0.3 / s**0.5 for s in (1, 2, 4, 8, 16)
    ]
    return sum(layers)


def value_and_gradient(loss, x):
    x = x.detach().requires_grad_()
    value = loss(x)
    return value, torch.autograd.grad(value, x)[0]


def points(modes):
    """A sample from each of those Gaussians of the grid."""
    return GRID[modes] + 0.05 * torch.randn(len(modes), 2)
