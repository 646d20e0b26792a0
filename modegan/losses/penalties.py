"""Gradient penalties for the critic. Each takes one norm for each sample, of any rank."""

from collections.abc import Callable

import torch
from torch import Tensor

from modegan.ops.tensors import check_device, check_float, flatten, widen


def gradient_penalty(critic: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    """WGAN-GP's mean of (|grad critic(x)| - 1)^2, at random points x between real and fake.

    The result trains the critic alone. Bind labels with `lambda x: critic(x, labels)`.

    >>> gradient_penalty(lambda x: 3 * x[:, 0], torch.randn(4, 2), torch.randn(4, 2))
    tensor(4.)
    """
    check_float("real", real, 1)
    check_float("fake", fake, 1)
    check_device("fake", fake, "real", real)
    if real.shape != fake.shape:
        raise ValueError(f"fake needs real's shape, {tuple(real.shape)}, got {tuple(fake.shape)}")
    dtype = torch.promote_types(real.dtype, fake.dtype)
    share = torch.rand(len(real), *[1] * (real.dim() - 1), dtype=dtype, device=real.device)
    points = torch.lerp(fake.detach().to(dtype), real.detach().to(dtype), share).requires_grad_()
    with torch.enable_grad():
        gradient = _gradient(critic(points), points)
    # Unlike sqrt(sum of squares), this norm has a finite derivative at zero.
    return _mean((torch.linalg.vector_norm(gradient, dim=1) - 1).square())


def r1_penalty(scores: Tensor, inputs: Tensor) -> Tensor:
    """The mean of |grad scores|^2 at `inputs`. Weight it by gamma / 2.

    On real inputs this is R1, and on fake ones R2. It reuses the scores of the adversarial loss.

    >>> real = torch.randn(4, 2).requires_grad_()
    >>> r1_penalty(3 * real[:, 0], real)
    tensor(9.)
    """
    check_float("inputs", inputs, 1)
    if not inputs.requires_grad:
        raise ValueError("inputs has requires_grad=False: set it before computing the scores")
    return _mean(_gradient(scores, inputs).square().sum(1))


def _gradient(scores: Tensor, inputs: Tensor) -> Tensor:
    check_float("the critic's scores", scores, 0)
    gradient = None
    if scores.requires_grad:
        (gradient,) = torch.autograd.grad(
            scores.sum(), inputs, create_graph=True, allow_unused=True
        )
    if gradient is None:
        raise ValueError("the scores are not connected to the inputs: was one of them detached?")
    return flatten(widen(gradient))


def _mean(values: Tensor) -> Tensor:
    return values.mean() if len(values) else values.sum()
