"""Draws: several outputs of a generator for the same conditions."""

import random
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from modegan.ops.tensors import check_draws, wide_dtype

type Draw = Tensor | Sequence[Tensor]  # One batch, or the same batch at several scales.


def take_draws[T](generate: Callable[[Tensor], T], latents: Sequence[Tensor]) -> list[T]:
    """Returns [generate(z) for z in latents], with the same random numbers inside every call.

    A generator with noise of its own (dropout, conditioning augmentation) would otherwise satisfy
    a diversity loss with that noise and go on ignoring z. The global generators of Python, NumPy
    and PyTorch are replayed, and are left as the last call leaves them.

    >>> a, b = take_draws(lambda z: z + torch.randn(3), [torch.zeros(3), torch.zeros(3)])
    >>> torch.equal(a, b)
    True
    """
    check_list("latents", latents)
    device = latents[0].device
    devices = [] if device.type == "cpu" else [device.index]
    if device.type in ("cpu", "cuda") and torch.cuda.is_initialized():
        # The generator may draw on a GPU wherever its latents are.
        device, devices = torch.device("cuda"), list(range(torch.cuda.device_count()))
    python_state, numpy_state = random.getstate(), np.random.get_state()
    draws = []
    for z in latents[:-1]:
        with torch.random.fork_rng(devices, device_type=device.type):
            draws.append(generate(z))
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    return [*draws, generate(latents[-1])]


def check_list(name: str, draws: object) -> None:
    if not isinstance(draws, (list, tuple)):
        raise TypeError(f"{name} must be a list of draws, got {type(draws).__name__}")
    if len(draws) < 2:
        raise ValueError(f"{name} needs at least 2 draws, got {len(draws)}")


def by_scale(name: str, draws: Sequence[Draw]) -> list[list[Tensor]]:
    """Checks draws, and rearranges them as [scale][draw]."""
    nested = [draw if isinstance(draw, (list, tuple)) else (draw,) for draw in draws]
    counts = [len(draw) for draw in nested]
    if not counts or not 0 < min(counts) == max(counts):
        raise ValueError(f"every draw of {name} needs the same number of scales, got {counts}")
    scales: list[list[Tensor]] = [list(scale) for scale in zip(*nested, strict=True)]
    for scale in scales:
        check_draws(name, scale)
    for scale in scales[1:]:
        if scale[0].shape[0] != scales[0][0].shape[0]:
            sizes = f"{len(scales[0][0])} and {len(scale[0])}"
            raise ValueError(f"the scales of {name} must have one batch size, got {sizes}")
    return scales


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def over_scales(losses: list[Tensor], reduction: str) -> Tensor:
    """Averages the scales' losses, which hold a value per condition unless reduction is "mean"."""
    loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean(0)
    return loss.sum() if reduction == "sum" else loss


def empty_batch_loss(scales: list[list[Tensor]], reduction: str) -> Tensor:
    """The loss of an empty batch, attached to the graph: zero, or empty if not reduced."""
    nothing = torch.cat([x.flatten().to(wide_dtype(x)) for scale in scales for x in scale])
    return nothing if reduction == "none" else nothing.sum()
