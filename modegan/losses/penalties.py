"""Gradient penalties for the critic. Each takes one norm for each sample, of any rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modegan.ops.tensors import check_device, check_float, flatten, widen
from modegan.ops.tracing import is_exporting

Scores = Tensor | Sequence[Tensor]  # A critic's heads, such as its scales, are summed.


def gradient_penalty(critic: Callable[[Tensor], Scores], real: Tensor, fake: Tensor) -> Tensor:
    """WGAN-GP's mean of (|grad critic(x)| - 1)^2, at random points x between real and fake.

    The result trains the critic alone. Bind labels with `lambda x: critic(x, labels)`.

    >>> gradient_penalty(lambda x: 3 * x[:, 0], torch.randn(4, 2), torch.randn(4, 2)).item()
    4.0
    """
    check_float("real", real, 1)
    check_float("fake", fake, 1)
    check_device("fake", fake, "real", real)
    if real.shape != fake.shape:
        raise ValueError(f"fake needs real's shape, {tuple(real.shape)}, got {tuple(fake.shape)}")
    dtype = torch.promote_types(real.dtype, fake.dtype)
    share = torch.rand(real.shape[0], *[1] * (real.dim() - 1), dtype=dtype, device=real.device)
    points = torch.lerp(fake.detach().to(dtype), real.detach().to(dtype), share)
    if torch.compiler.is_dynamo_compiling():  # A compiled graph has no second derivative.
        gradient, zero = torch.compiler.disable(_gradient_at)(critic, points)
    else:
        gradient, zero = _gradient_at(critic, points)
    # Unlike sqrt(sum of squares), this norm has a finite derivative at zero.
    return _mean((torch.linalg.vector_norm(gradient, dim=1) - 1).square()) + zero


def r1_penalty(scores: Scores, inputs: Tensor) -> Tensor:
    """The mean of |grad scores|^2 at `inputs`. Weight it by gamma / 2.

    On real inputs this is R1, and on fake ones R2. It reuses the scores of the adversarial loss.

    >>> real = torch.randn(4, 2).requires_grad_()
    >>> r1_penalty(3 * real[:, 0], real).item()
    9.0
    """
    check_float("inputs", inputs, 1)
    if not inputs.requires_grad:
        raise ValueError("inputs has requires_grad=False: set it before computing the scores")
    gradient, zero = _gradient(scores, inputs)
    return _mean(gradient.square().sum(1)) + zero


def _gradient_at(critic: Callable[[Tensor], Scores], points: Tensor) -> tuple[Tensor, Tensor]:
    """Works in a validation loop too, where autograd is off."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), _CloneInferenceTensors():
            return _gradient_at(critic, points.clone())
    with torch.enable_grad():
        return _gradient(critic(points.requires_grad_()), points)


class _CloneInferenceTensors(TorchFunctionMode):
    """Autograd refuses to save them, and a critic may have been bound to some, such as labels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_cloned(args), **{k: _cloned(v) for k, v in (kwargs or {}).items()})


def _cloned(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_cloned, value))
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def _gradient(scores: Scores, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradient for each sample, and a zero that keeps the scores in the graph.

    A penalty does not depend on the critic's last bias. DDP finishes averaging only once every
    parameter has a gradient, so in a step with only a penalty that bias needs one of zero.
    """
    heads: list[Any] = list(scores) if isinstance(scores, (list, tuple)) else [scores]
    for head in heads:
        check_float("the critic's scores", head, 0)
    if is_exporting():
        raise RuntimeError("a gradient penalty cannot be exported: it runs a backward pass")
    gradient = None
    if heads and all(head.requires_grad for head in heads):
        # Inside a compiled step, scores.sum() would be a graph with no second derivative.
        ones = [torch.ones_like(head) for head in heads]
        (gradient,) = torch.autograd.grad(heads, inputs, ones, create_graph=True, allow_unused=True)
    if gradient is None:
        causes = "was one of them detached, or scored under no_grad or inference_mode?"
        raise ValueError(f"the scores are not connected to the inputs: {causes}")
    gradient = flatten(widen(gradient))
    # A sum of no elements is zero even if a score is infinite.
    return gradient, torch.cat([head.flatten()[:0].to(gradient) for head in heads]).sum()


def _mean(values: Tensor) -> Tensor:
    return values.mean() if values.shape[0] else values.sum()
