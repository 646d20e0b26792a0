"""Swaps strided transposed convolutions, which draw checkerboards, for resize-convs."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from modegan.ops.resize_conv import check_resize
from modegan.surgery.layers import ConvUpsample2d
from modegan.surgery.modules import check_model, intercepted, kind
from modegan.surgery.readers import direct_reader
from modegan.surgery.report import Entry, Report, Skip


def replace_transposed(
    model: nn.Module, mode: str = "nearest", *, kernel_size: int | None = None
) -> Report:
    """Swaps each strided `ConvTranspose2d` for a `ResizeConv2d` of the same output shape, in place.

    The new weights are the least-squares fit to the old layer, and live in the old Parameter
    objects. The model computes something else afterwards, and needs training. Existing optimisers
    go on working, and start these weights' statistics afresh.

    Args:
        mode: "nearest" or "bilinear".
        kernel_size: Odd. By default the least, from 3 up, that reaches as far as the old kernel.

    >>> model = nn.Sequential(nn.ConvTranspose2d(8, 4, 4, stride=2, padding=1))
    >>> replace_transposed(model).needs_training
    True
    >>> model(torch.randn(2, 8, 5, 5)).shape
    torch.Size([2, 4, 10, 10])
    """
    check_model(model)
    check_resize(2, mode, None)
    if kernel_size is not None and not (
        type(kernel_size) is int and kernel_size > 0 and kernel_size % 2
    ):
        raise ValueError(f"kernel_size must be a positive odd integer, got {kernel_size!r}")
    holders = Counter(
        p for m in model.modules() for _, p in m.named_parameters("", False, remove_duplicate=False)
    )
    report, swaps = Report("The model has no ConvTranspose2d."), {}
    for name, old in model.named_modules():
        if not isinstance(old, nn.ConvTranspose2d):
            continue
        try:
            if old is model:
                raise Skip("it is the model itself: put it in an nn.Sequential")
            if old.stride == (1, 1):
                raise Skip("it has stride 1, and so no checkerboard")
            if kind(old) is not nn.ConvTranspose2d or intercepted(old):
                raise Skip("it has hooks or methods of its own, which would be lost")
            if any(holders[p] > 1 for p in old.parameters() if p is not old.bias):
                raise Skip("its weight is shared with another layer")
            if reader := direct_reader(model, old):
                raise Skip(f"{reader} may read its weight or its geometry, which would change")
            swaps[old], detail = _fitted(old, mode, kernel_size)
            report.add(Entry((name,), "replaced", detail))
        except Skip as skip:
            report.add(Entry((name,), "skipped", str(skip)))

    # Only now does the model change, so that an error above leaves it whole.
    _reset_optimizers([p for old, new in swaps.items() for p in _move_weights(old, new)])
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in swaps:
            model.set_submodule(path, swaps[layer])
    return report


@torch.no_grad()
def _fitted(old: Any, mode: str, kernel_size: int | None) -> tuple[nn.Module, str]:
    weight, normalize = _weight_and_norm(old)
    double = weight.to("meta" if weight.is_meta else "cpu", torch.float64)
    # (in, out / groups, ...) becomes (out, in / groups, ...).
    target = double.unflatten(0, (old.groups, -1)).transpose(1, 2).flatten(0, 1)
    axes, bases, places = zip(*(_axis(old, i, mode, kernel_size) for i in (0, 1)), strict=True)
    bases, places = (tuple(m.to(target.device) for m in pair) for pair in (bases, places))
    target = places[0] @ target @ places[1].T
    fit = torch.linalg.pinv(bases[0]) @ target @ torch.linalg.pinv(bases[1]).T

    new = ConvUpsample2d(
        old.in_channels,
        old.out_channels,
        (fit.shape[2], fit.shape[3]),
        scale_factor=old.stride[0] if old.stride[0] == old.stride[1] else old.stride,
        mode=mode,
        groups=old.groups,
        bias=False,
        device="meta",
    )
    new.axes, new.bias = axes, old.bias
    last = weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()
    layout = torch.channels_last if last else torch.contiguous_format
    new.weight = nn.Parameter(fit.to(weight).contiguous(memory_format=layout))
    normalize(new)
    new.train(old.training)
    detail = f"{mode} x{new.scale_factor} and a {fit.shape[2]}x{fit.shape[3]} kernel"
    if not weight.is_meta and target.any():
        error = (bases[0] @ fit @ bases[1].T - target).norm() / target.norm()
        detail += f", fitted with a relative error of {error:.2f}"
    return new, detail


def _axis(
    old: Any, axis: int, mode: str, kernel_size: int | None
) -> tuple[tuple[int, int, int, int], Tensor, Tensor]:
    """Returns a row of `ConvUpsample2d.axes`, then what one input pixel draws along this axis.

    The two matrices have a row for each output pixel, and a column for each new or old tap.
    """
    stride, padding, dilation = old.stride[axis], old.padding[axis], old.dilation[axis]
    reach = dilation * (old.kernel_size[axis] - 1) + 1
    margin = reach - 2 * padding - stride
    shift = int(margin / 2)
    taps = kernel_size or max(reach - stride + 1, 3) | 1
    centre = reach + taps + padding  # Far enough from the border for anything that is drawn.
    eye = partial(torch.eye, dtype=torch.float64, device="cpu")
    pixel = eye(2 * centre + 1)[centre]
    linear = "linear" if mode == "bilinear" else mode
    spread = F.interpolate(pixel[None, None], scale_factor=stride, mode=linear)[0, 0]
    basis = torch.stack([spread.roll(shift + taps // 2 - tap) for tap in range(taps)], 1)
    first = centre * stride - padding
    place = eye(len(spread))[:, first : first + reach : dilation]
    drawn = basis.any(1) | place.any(1)
    return (stride, margin, old.output_padding[axis], shift), basis[drawn], place[drawn]


def _weight_and_norm(old: Any) -> tuple[Tensor, Callable[[nn.Module], object]]:
    """Returns the weight to fit, and what puts the layer's kind of normalisation on a new one."""
    chains = getattr(old, "parametrizations", {})
    steps = [(name, step) for name, chain in chains.items() for step in chain]
    steps += [(getattr(hook, "name", None), hook) for hook in old._forward_pre_hooks.values()]
    match steps:
        case []:
            return old.weight, lambda _: None
        case [("weight", SpectralNorm(n_power_iterations=count, eps=eps))]:
            norm = partial(nn.utils.spectral_norm, n_power_iterations=count, eps=eps)
            return old.weight_orig, norm
        case [("weight", parametrizations._SpectralNorm(n_power_iterations=count, eps=eps))]:
            norm = partial(parametrizations.spectral_norm, n_power_iterations=count, eps=eps)
            return chains["weight"].original, norm
        # One norm for each output channel, or with dim=-1 one in all.
        case [("weight", WeightNorm(dim=dim) as hook)]:
            norm = partial(WeightNorm.apply, name="weight", dim=min(dim, 0))
            return hook.compute_weight(old), norm
        case [("weight", parametrizations._WeightNorm(dim=dim))]:
            return old.weight, partial(parametrizations.weight_norm, dim=min(dim, 0))
    raise Skip("it has a parametrization other than spectral or weight norm")


def _move_weights(old: nn.Module, new: nn.Module) -> Iterator[nn.Parameter]:
    """Puts the new weights in the old Parameters, which existing optimisers hold. Yields those."""
    for path, fitted in list(new.named_parameters()):
        parameter, (holder, _, name) = old.get_parameter(path), path.rpartition(".")
        if parameter is not fitted:
            # A change of type makes autograd forget the shape that earlier graphs knew.
            other = torch.float64 if fitted.dtype != torch.float64 else torch.float32
            parameter.grad, parameter.data = None, fitted.new_empty(0, dtype=other)
            parameter.data = fitted.data
            new.get_submodule(holder).register_parameter(name, parameter)
            yield parameter


def _reset_optimizers(parameters: list[nn.Parameter]) -> None:
    """Drops state of the old shapes, which a fused optimiser would overrun without any check."""
    # A Parameter does not know its optimisers, and a step hook would come too late for one whose
    # state is saved first.
    for candidate in gc.get_objects() if parameters else ():
        if issubclass(type(candidate), torch.optim.Optimizer):
            for parameter in parameters:
                old = vars(candidate).get("state", {}).pop(parameter, None)
                # In torch 2.11, Adagrad makes its state only in its constructor.
                if old and isinstance(candidate, torch.optim.Adagrad):
                    fresh = torch.optim.Adagrad([parameter], **candidate.defaults)
                    candidate.state[parameter] = fresh.state[parameter]
