"""The operations that `fuse` can move into the next layer, and the layers that take them."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from modegan.layers.equalized import EqualizedConv2d, EqualizedResizeConv2d
from modegan.layers.normalization import PixelNorm
from modegan.surgery.layers import ConvResize2d
from modegan.surgery.modules import foreign, kind, runs_as
from modegan.surgery.report import Skip

UNKNOWN: Any = object()  # An argument that is only known when the model runs.
_PADDINGS: dict[type[nn.Module], str] = {
    nn.ConstantPad2d: "zeros",
    nn.ReflectionPad2d: "reflect",
    nn.ReplicationPad2d: "replicate",
    nn.CircularPad2d: "circular",
}


@dataclass(frozen=True)
class Resize:
    """The arguments of `F.interpolate`, in their order."""

    size: Any = None
    scale_factor: Any = None
    mode: Any = "nearest"
    align_corners: Any = None
    recompute_scale_factor: Any = None
    antialias: Any = False

    def options(self) -> dict[str, Any]:
        """The attributes of the `ResizeConv2d` that resizes in this way."""
        if self.size is not None:
            raise Skip("it resizes to a given size, not by a factor")
        scale = self.scale_factor
        scales = tuple(scale) if isinstance(scale, (tuple, list)) else (scale, scale)
        if any(value is UNKNOWN for value in vars(self).values()):
            raise Skip("its arguments are only known when it runs")
        if len(scales) != 2 or not all(type(s) in (int, float) and s >= 1 for s in scales):
            raise Skip(f"scale_factor={scale} is not an upsampling of images")
        whole = all(s % 1 == 0 for s in scales)
        mode = "nearest" if whole and self.mode == "nearest-exact" else self.mode
        if mode not in ("nearest", "bilinear"):
            raise Skip(f"mode={mode!r} is neither nearest nor bilinear")
        if self.antialias or (self.recompute_scale_factor and not whole):
            raise Skip("it uses antialias or recompute_scale_factor")
        scales = tuple(map(int, scales)) if whole else scales
        scale = scales[0] if scales[0] == scales[1] else scales
        return {"scale_factor": scale, "mode": mode, "align_corners": self.align_corners}


@dataclass(frozen=True)
class Leaky:
    """The arguments of `F.leaky_relu`, in their order."""

    negative_slope: Any = 0.01
    inplace: Any = False


def of_module(module: nn.Module) -> Resize | Leaky | None:
    if runs_as(module, nn.Upsample):
        names = "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
        return Resize(*(getattr(module, name, None) for name in names))
    return Leaky(module.negative_slope, module.inplace) if runs_as(module, nn.LeakyReLU) else None


def is_resize(function: object) -> bool:
    return function is F.interpolate or function is getattr(F, "upsample", F.interpolate)


def of_call(function: object, args: list[Any], kwargs: dict[str, Any]) -> Resize | Leaky | None:
    """The arguments are those after the tensor."""
    try:
        if is_resize(function):
            return Resize(*args, **kwargs)
        return Leaky(*args, **kwargs) if function is F.leaky_relu else None
    except TypeError:
        return None


def padding_mode(module: nn.Module | None) -> str | None:
    """None unless the module pads in a way that a convolution can."""
    if module is None or getattr(module, "value", 0) != 0:
        return None
    return next((mode for stock, mode in _PADDINGS.items() if runs_as(module, stock)), None)


def resize_conv(options: dict[str, Any], pad: nn.Module | None, conv: nn.Conv2d) -> nn.Module:
    """Returns the layer that equals conv(pad(resize(x))), on the very parameters of `conv`."""
    equalized = kind(conv) is EqualizedConv2d
    if problem := foreign(conv, EqualizedConv2d if equalized else nn.Conv2d):
        raise Skip(f"the convolution {problem}")
    if conv.stride != (1, 1) or conv.dilation != (1, 1):
        raise Skip(f"the convolution has stride {conv.stride} and dilation {conv.dilation}")
    height, width = conv.kernel_size
    same = [(width - 1) // 2, width // 2, (height - 1) // 2, height // 2]
    sides = list(conv._reversed_padding_repeated_twice)
    mode: str | None = conv.padding_mode
    if conv.padding_mode == "zeros" and not isinstance(conv.padding, str):  # It may be reassigned.
        sides = [conv.padding[1]] * 2 + [conv.padding[0]] * 2
    extra: Any = pad and pad.padding
    if extra and any(extra):
        if any(sides) and (mode, padding_mode(pad)) != ("zeros", "zeros"):
            raise Skip("both the padding module and the convolution pad")
        if len(extra) != 4 or min(extra) < 0:
            raise Skip(f"the padding module pads by {extra}")
        sides, mode = [a + b for a, b in zip(sides, extra, strict=True)], padding_mode(pad)
    if sides != same:
        raise Skip(f"padding by {tuple(sides)} changes the size under a {height}x{width} kernel")
    return _twin(
        conv,
        EqualizedResizeConv2d if equalized else ConvResize2d,
        padding="same",
        padding_mode=mode,
        _reversed_padding_repeated_twice=same,
        **options,
    )


def leaky_pixel_norm(leaky: Leaky, norm: PixelNorm) -> nn.Module:
    """Returns the layer that equals norm(leaky(x))."""
    if problem := foreign(norm, PixelNorm):
        raise Skip(f"the PixelNorm {problem}")
    if norm.negative_slope is not None:
        raise Skip(f"the PixelNorm already has negative_slope={norm.negative_slope}")
    if type(leaky.negative_slope) not in (int, float):
        raise Skip("its slope is only known when it runs")
    return _twin(norm, PixelNorm, negative_slope=leaky.negative_slope)


def _twin(module: nn.Module, cls: type[nn.Module], **attributes: Any) -> nn.Module:
    """A module of another class that shares the tables of parameters, buffers and hooks.

    The first one is not changed, since code outside the model may hold it too.
    """
    if parametrize.is_parametrized(module):
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    twin = object.__new__(cls)
    vars(twin).update(vars(module), _compiled_call_impl=None, **attributes)
    return twin
