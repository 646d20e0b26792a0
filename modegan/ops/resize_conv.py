"""Upsampling followed by a same-size convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.ops import resize_conv_cost
from modegan.ops.autograd import Gradients, Kernel, vjp
from modegan.ops.dispatch import Op
from modegan.ops.tensors import check_alike, check_float, empty, is_channels_last

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float | tuple[float, float],
    bilinear: bool,
    align_corners: bool,
    padding: int,
    channels_last: bool = False,
    groups: int = 1,
) -> Tensor:
    mode, corners = ("bilinear", align_corners) if bilinear else ("nearest", None)
    if scale != 1:
        x = F.interpolate(x, scale_factor=scale, mode=mode, align_corners=corners)
    height, width = weight.shape[2:]
    if padding == 0 and height % 2 and width % 2:
        return F.conv2d(x, weight, bias, padding=(height // 2, width // 2), groups=groups)
    sides = ((width - 1) // 2, width // 2, (height - 1) // 2, height // 2)
    x = F.pad(x, sides, PADDING_MODES[padding] if padding else "constant")
    return F.conv2d(x, weight, bias, groups=groups)


def _meta(x: Tensor, weight: Tensor, bias: Tensor | None, scale: int, *options: Any) -> Tensor:
    shape = (x.shape[0], weight.shape[0], x.shape[2] * scale, x.shape[3] * scale)
    return empty(x, shape, options[-1])


def _gradient(needs: tuple[bool, ...], grad: Tensor, *args: Any) -> Gradients:
    x, weight, _, *resize, _ = args
    return _backward_of(grad, x, weight, resize, (*needs, False)[:3])[: len(needs)]


def _backward_of(
    grad: Tensor, x: Tensor, weight: Tensor, resize: list[Any], needs: tuple[bool, ...]
) -> Gradients:
    layouts = is_channels_last(x), is_channels_last(weight)
    grads = _backward(grad, x, weight, *resize, *layouts, *needs)
    return [g if needed else None for g, needed in zip(grads, needs, strict=True)]


def _backward_reference(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    grads = vjp(reference, grad, x, weight, x.new_zeros(len(weight)), *options[:4])
    return tuple(g if on else x.new_empty(0) for g, on in zip(grads, options[6:], strict=True))


def _backward_meta(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    outputs = zip(
        (x.shape, weight.shape, weight.shape[:1]), (*options[4:6], False), options[6:], strict=True
    )
    return tuple(empty(x, shape if on else (0,), layout) for shape, layout, on in outputs)


def _backward_gradient(needs: tuple[bool, ...], *args: Any) -> Gradients:
    """The op is linear in x and in the weight, so its two kernels give every higher derivative."""
    of_x, of_weight, of_bias, grad, x, weight, *options = args
    resize, (had_x, had_weight, had_bias) = options[:4], options[6:]
    grad_grad = None
    if needs[0]:
        layout = is_channels_last(grad)
        terms = [of_bias[:, None, None].expand_as(grad)] if had_bias else []
        if had_x:
            terms.append(_forward(of_x, weight, None, *resize, layout))
        if had_weight:
            terms.append(_forward(x, of_weight, None, *resize, layout))
        grad_grad = sum(terms[1:], terms[0]) if terms else None
    wanted = needs[1] and had_weight, needs[2] and had_x, False
    if not any(wanted):
        return grad_grad, None, None
    swapped = of_x if had_x else x, of_weight if had_weight else weight
    return grad_grad, *_backward_of(grad, *swapped, resize, wanted)[:2]


def _examples(draw: Any, n: int) -> dict[str, tuple[Any, ...]]:
    x, weight, bias = draw(n, 8, 5, 6), draw(12, 8, 3, 3), draw(12)
    return {
        "resize_conv2d nearest": (x, weight, bias, 2, False, False, 0),
        "resize_conv2d bilinear": (x, weight, bias, 2, True, False, 1),
        "resize_conv2d to RGB": (x, draw(3, 8, 3, 3), draw(3), 2, False, False, 0),
    }


_forward = Kernel("resize_conv2d", reference, _meta, _gradient)
_backward = Kernel(
    "resize_conv2d_backward", _backward_reference, _backward_meta, _backward_gradient
)
_op = Op(_forward, _examples, resize_conv_cost.is_faster)


def check_resize(
    scale_factor: float | tuple[float, float], mode: str, align_corners: bool | None
) -> None:
    pair = isinstance(scale_factor, (tuple, list)) and len(scale_factor) == 2
    for scale in scale_factor if pair else (scale_factor,):  # type: ignore[union-attr]
        if not (isinstance(scale, (int, float)) and 0 < scale < float("inf")):
            wanted = "one or two positive numbers"
            raise ValueError(f"scale_factor must be {wanted}, got {scale_factor!r}")
    if mode not in ("nearest", "bilinear"):
        raise ValueError(f"mode must be 'nearest' or 'bilinear', got {mode!r}")
    if align_corners and mode == "nearest":
        raise ValueError(f"align_corners={align_corners} needs mode='bilinear', got 'nearest'")


def _check_tensors(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    check_alike("x", x, "weight", weight)
    size, kernel = x.shape, weight.shape
    if len(kernel) != 4 or 0 in kernel or groups < 1 or kernel[0] % groups:
        wanted = f"(out_channels, in_channels / {groups}, height, width)"
        raise ValueError(f"weight must have shape {wanted}, got {tuple(kernel)}")
    if len(size) != 4 or size[1] != kernel[1] * groups or size[2] == 0 or size[3] == 0:
        raise ValueError(f"x must have shape (N, {kernel[1] * groups}, H, W), got {tuple(size)}")
    if bias is not None:
        check_alike("bias", bias, "weight", weight)
        if bias.shape != (kernel[0],):
            raise ValueError(f"bias must have shape ({kernel[0]},), got {tuple(bias.shape)}")


def _autocast(x: Tensor) -> Tensor:
    """Casts as autocast does for a convolution."""
    return x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(x.device.type))


def resize_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale_factor: float | tuple[float, float] = 2,
    mode: str = "nearest",
    align_corners: bool | None = None,
    padding_mode: str = "zeros",
    groups: int = 1,
) -> Tensor:
    """Equals `F.interpolate`, then a convolution with padding="same", borders included.

    x is (N, C, H, W) or (C, H, W), and weight is (out_channels, C / groups, height, width). The
    kernels never form the upsampled tensor. They cover odd kernel sizes, one whole scale factor up
    to 8, one group, and all padding but "circular". Other arguments run as the two PyTorch calls,
    as do the sizes at which those should be faster on a GPU.

    >>> resize_conv2d(torch.ones(1, 1, 1, 2), torch.ones(1, 1, 3, 3))[0, 0]
    tensor([[4., 6., 6., 4.],
            [4., 6., 6., 4.]])
    """
    check_float("x", x, 0)
    check_float("weight", weight, 0)
    unbatched = x.dim() == 3
    x = x[None] if unbatched else x
    check_resize(scale_factor, mode, align_corners)
    if padding_mode not in PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {PADDING_MODES}, got {padding_mode!r}")
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x, weight, bias = _autocast(x), _autocast(weight), None if bias is None else _autocast(bias)
    _check_tensors(x, weight, bias, groups)
    options = mode == "bilinear", bool(align_corners), PADDING_MODES.index(padding_mode)
    _, _, height, width = weight.shape
    odd = height % 2 == 1 and width % 2 == 1
    # A plain int even under torch.compile, because F.interpolate refuses a symbolic one.
    whole = [scale for scale in range(1, 9) if scale == scale_factor]
    if odd and whole and groups == 1 and padding_mode != "circular":
        y = _op(
            x, weight, bias, whole[0], *options, is_channels_last(x) or is_channels_last(weight)
        )
    else:
        y = reference(x, weight, bias, whole[0] if whole else scale_factor, *options, groups=groups)
    return y[0] if unbatched else y
