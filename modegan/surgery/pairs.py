"""The pairs of calls that equal one kernel.

A rule takes the arguments of its function, with an `Origin` in place of the input. It returns None
for a call that belongs to no pair, and raises `Skip` for a pair that has no kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.functional import pixel_norm, resize_conv2d
from modegan.ops.resize_conv_cost import beats_plain_conv
from modegan.surgery.report import Skip


class Origin(NamedTuple):
    """How a tensor was made from `source`: by a LeakyReLU, or by upsampling and then padding."""

    source: Tensor
    negative_slope: float | None = None
    scale: int = 1
    mode: str = "nearest"
    align_corners: bool | None = None
    sides: tuple[int, ...] = (0, 0, 0, 0)
    padding_mode: str = "constant"

    def serves(self, func: Any) -> bool:
        """Whether func can continue the pair that began with this tensor."""
        return func is pixel_norm if self.scale == 1 else func in (F.pad, F.conv2d)

    def describe(self) -> str:
        if self.negative_slope is not None:
            return f"PixelNorm with negative_slope={self.negative_slope}"
        padding = "" if self.padding_mode == "constant" else f", {self.padding_mode} padding"
        return f"{self.mode} x{self.scale}{padding}" if self.scale > 1 else "plain convolution"

    def compute(self) -> Tensor:
        if self.negative_slope is not None:
            return F.leaky_relu(self.source, self.negative_slope)
        x = F.interpolate(self.source, None, self.scale, self.mode, self.align_corners)
        return F.pad(x, self.sides, self.padding_mode) if any(self.sides) else x


class Pair(NamedTuple):
    """fused(source, *parameters) equals second(input, *parameters)."""

    fused: Callable[..., Tensor]
    second: Callable[..., Tensor]
    parameters: tuple[Tensor, ...]


def _per_axis(value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * 2 if len(values) == 1 else values


def _interpolate(
    origin: Origin,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Origin:
    x = origin.source
    if x.dim() != 4 or x.numel() == 0:
        raise Skip("its input is not a batch of images")
    if mode not in ("nearest", "nearest-exact", "bilinear") or antialias:
        raise Skip(f"there is no kernel for mode={mode}, antialias={antialias}")
    asked, unit = (scale_factor, (1, 1)) if size is None else (size, x.shape[2:])
    for scale in range(2, 9):
        if _per_axis(asked) == (scale * unit[0], scale * unit[1]):
            # The kernel saves its input for the backward pass, and the model may yet overwrite x.
            last = x.is_contiguous(memory_format=torch.channels_last)
            x = x.clone(memory_format=torch.channels_last if last else torch.contiguous_format)
            return Origin(x, None, scale, mode.removesuffix("-exact"), align_corners)
    raise Skip("it does not enlarge both sides by one whole factor from 2 to 8")


def _pad(origin: Origin, pad: Any, mode: str = "constant", value: Any = None) -> Origin | None:
    if origin.scale == 1:
        return None
    if not any(pad):
        return origin
    if any(origin.sides) or len(pad) != 4 or min(pad) < 0 or value or mode == "circular":
        raise Skip("there is no kernel for this padding")
    return origin._replace(sides=tuple(pad), padding_mode=mode)


def _leaky_relu(origin: Origin, negative_slope: float = 0.01, inplace: bool = False) -> Origin:
    return Origin(origin.source, negative_slope)


def _conv2d(
    origin: Origin,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Pair | None:
    if origin.scale == 1 and not beats_plain_conv(origin.source, weight):
        return None
    if (_per_axis(stride), _per_axis(dilation), groups) != ((1, 1), (1, 1), 1):
        raise Skip("the convolution has a stride, a dilation or groups")
    height, width = weight.shape[-2:]
    same = height // 2, width // 2
    rows, columns = same if padding == "same" else _per_axis(0 if padding == "valid" else padding)
    if origin.padding_mode != "constant" and (rows or columns):
        raise Skip("its input is padded in two ways")
    missing = (same[1] - columns,) * 2 + (same[0] - rows,) * 2
    if origin.sides != missing or height % 2 == 0 or width % 2 == 0:
        raise Skip("the convolution changes the size, or has a kernel of even size")
    fused = partial(
        resize_conv2d,
        scale_factor=origin.scale,
        mode=origin.mode,
        align_corners=origin.align_corners,
        padding_mode=origin.padding_mode.replace("constant", "zeros"),
    )
    parameters = (weight,) if bias is None else (weight, bias)
    return Pair(fused, partial(F.conv2d, padding=padding), parameters)


def _pixel_norm(origin: Origin, eps: float, negative_slope: float | None) -> Pair:
    if negative_slope is not None:
        raise Skip("the PixelNorm already has a negative_slope")
    if origin.negative_slope is None:
        raise Skip("it reads no LeakyReLU, or one that ran in place or without gradients")
    second = partial(pixel_norm, eps=eps)
    return Pair(partial(second, negative_slope=origin.negative_slope), second, ())


FIRST: dict[Any, Any] = {F.interpolate: _interpolate, F.leaky_relu: _leaky_relu}
RULES: dict[Any, Any] = {**FIRST, F.pad: _pad, F.conv2d: _conv2d, pixel_norm: _pixel_norm}
