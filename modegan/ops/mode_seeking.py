"""The mode-seeking loss of Mao et al. (2019), bounded near collapse."""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from modegan.ops.autograd import Gradients, Kernel, vjp
from modegan.ops.dispatch import Op
from modegan.ops.tensors import MOST_DRAWS, empty, flatten, is_channels_last, wide_dtype, widen

_THRESHOLD = 0.01  # Below it, 1 / t is replaced by its tangent at this point.


def reference(
    fakes: list[Tensor], latents: list[Tensor], eps: float, per_condition: bool, channels_last: bool
) -> tuple[Tensor, Tensor]:
    image, latent = _distances(fakes), _distances(latents).to(wide_dtype(fakes[0]))
    signal = ~(latent <= eps)
    image, latent = torch.where(signal, image, 0), torch.where(signal, latent, 0)
    if not per_condition:
        image, latent, signal = image.sum(1), latent.sum(1), signal.any(1)
    t = image / torch.where(signal, latent, 1) + eps
    at = t.clamp_min(_THRESHOLD)
    losses = torch.where(signal, (2 - t / at) / at, 0)
    return losses.sum(0) / signal.sum(0).clamp_min(1), losses.new_empty(0)


def _distances(draws: list[Tensor]) -> Tensor:
    """Mean absolute differences, (pairs of draws, conditions)."""
    pairs = combinations([widen(draw) for draw in draws], 2)
    return torch.stack([flatten(a - b).abs().mean(1) for a, b in pairs])


def _meta(fakes: list[Tensor], _: Any, eps: float, per_condition: bool, *rest: Any) -> Any:
    """The second output is the distances between the draws of fakes, and of latents."""
    x, pairs = fakes[0], len(fakes) * (len(fakes) - 1) // 2
    loss = x.new_empty(x.shape[:1] if per_condition else (), dtype=wide_dtype(x))
    return loss, loss.new_empty(2, pairs, x.shape[0])


def _gradient(needs: tuple[bool, ...], grad: Tensor, distances: Tensor, *args: Any) -> Gradients:
    m = len(args[0])
    if any(needs[m:]):  # Latents that an encoder made.
        return vjp(reference, grad, *args)
    return [*_backward(grad, distances, *args), *[None] * m]


_backward = Kernel(
    "mode_seeking_backward",
    lambda grad, _, fakes, *rest: vjp(reference, grad, fakes, *rest)[: len(fakes)],
    lambda grad, _, fakes, *rest: [empty(x, x.shape, rest[-1]) for x in fakes],
)


def _examples(draw: Any, n: int) -> dict[str, tuple[Any, ...]]:
    fakes, latents = [draw(n, 3, 32, 32) for _ in range(3)], list(draw(3, n, 5).detach())
    return {"mode_seeking_loss": (fakes, latents, 1e-5, False)}


_op = Op(Kernel("mode_seeking", reference, _meta, _gradient, extra_output=True), _examples)


def mode_seeking(
    fakes: list[Tensor], latents: list[Tensor], eps: float, per_condition: bool
) -> Tensor:
    """Returns the loss of the pooled batch, or of each condition."""
    op = _op if len(fakes) <= MOST_DRAWS else reference
    return op(fakes, latents, float(eps), per_condition, is_channels_last(fakes[0]))[0]
