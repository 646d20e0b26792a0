"""Layers with an equalized learning rate (Karras et al., 2018)."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modegan.layers.resize_conv import ResizeConv2d
from modegan.ops.dispatch import is_exporting
from modegan.ops.library import build_info
from modegan.ops.resize_conv import resize_conv2d

Self = TypeVar("Self", bound="_Equalized")
_X86 = build_info().cpu in ("avx2", "avx512")


class _Equalized(nn.Module):
    """Stores weights of variance 1 / lr_multiplier^2, and scales them at every call."""

    weight: Tensor
    bias: Any  # A tensor or None, which nn.Linear and nn.Conv2d declare differently.

    def __init__(
        self,
        *args: Any,
        gain: float = math.sqrt(2),
        lr_multiplier: float = 1.0,
        device: torch.device | str | None = None,
        **kwargs: Any,
    ) -> None:
        if not lr_multiplier > 0:
            raise ValueError(f"lr_multiplier must be positive, got {lr_multiplier}")
        self.gain, self.lr_multiplier = gain, lr_multiplier  # The base class initialises with them.
        if device is not None:  # It is spelled out because skip_init reads the signature.
            kwargs["device"] = device
        super().__init__(*args, **kwargs)
        self.scale = gain * lr_multiplier / math.sqrt(math.prod(self.weight.shape[1:]) or 1)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / self.lr_multiplier)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _scaled(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the input, the weight and the bias, with the scale on one of the first two."""
        weight, bias = self.weight, self.bias
        if bias is not None and self.lr_multiplier != 1:
            bias = bias * self.lr_multiplier
        # Spectral norm sets the weight's scale itself. Both of PyTorch's forms are looked for.
        chain = getattr(self._modules.get("parametrizations"), "weight", ())
        if "weight_u" in self._buffers or any(hasattr(step, "_u") for step in chain):
            return x, weight, bias
        # Scaling the smaller one is less work. In half types, a scaled input could underflow.
        if _plain_float32(x) and not torch.compiler.is_compiling() and x.numel() < weight.numel():
            return x * self.scale, weight, bias
        return x, weight * self.scale, bias

    def apply(self: Self, fn: Callable[[nn.Module], None]) -> Self:
        """If `fn` draws new random weights, brings them back to the variance that is stored.

        Initialisers such as DCGAN's N(0, 0.02) expect no run-time scale on top of theirs.
        """
        weight = self._parameters.get("weight")
        if weight is None or weight.is_meta:
            return super().apply(fn)
        before, state = weight.detach().clone(), _random_state(weight.device)
        super().apply(fn)
        weight = self._parameters.get("weight")
        drew = not torch.equal(state, _random_state(before.device))
        if (
            drew
            and weight is not None
            and weight.any()
            and not torch.equal(weight.to(before), before)
        ):
            with torch.no_grad():
                weight.div_(weight.float().square().mean().sqrt() * self.lr_multiplier)
        return self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gain={self.gain:.4g}, lr_multiplier={self.lr_multiplier}"


def _plain_float32(x: Tensor) -> bool:
    """Whether x is computed on in float32, and is no tracer's stand-in whose sizes are unknown."""
    return (
        type(x) is Tensor
        and x.dtype == torch.float32
        and not torch._C._is_any_autocast_enabled()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined]
    )


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.cat([torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)])


class EqualizedLinear(_Equalized, nn.Linear):
    """`nn.Linear` with unit-variance weights, scaled at run time by gain / sqrt(fan_in).

    Takes the arguments of `nn.Linear`, and two keywords: `gain` (sqrt(2), for a ReLU after it), and
    `lr_multiplier`, which scales how fast Adam moves the layer but not how the layer starts.

    >>> EqualizedLinear(16, 4, gain=1.0).scale
    0.25
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(*self._scaled(input))


class EqualizedConv2d(_Equalized, nn.Conv2d):
    """`nn.Conv2d`, with its arguments, equalized as `EqualizedLinear` is.

    >>> EqualizedConv2d(3, 8, 3, padding=1)(torch.randn(2, 3, 4, 4)).shape
    torch.Size([2, 8, 4, 4])
    """

    def forward(self, input: Tensor) -> Tensor:
        if self._suits_winograd(input):
            return resize_conv2d(*self._scaled(input), scale_factor=1)
        return self._conv_forward(*self._scaled(input))

    def _suits_winograd(self, x: Tensor) -> bool:
        """Whether resize-conv's CPU kernel, with no upsampling, beats PyTorch's convolution."""
        return (
            min(self.in_channels, self.out_channels) >= 32
            and self.kernel_size == (3, 3)
            and self.padding in ((1, 1), "same")
            and (self.stride, self.dilation, self.groups) == ((1, 1), (1, 1), 1)
            and self.padding_mode == "zeros"
            and _X86
            and _plain_float32(x)
            and x.is_cpu
            and x.dim() == 4
            and not is_exporting()
            and min(x.shape[2], x.shape[3]) >= 4
            and x.shape[0] * x.shape[2] * x.shape[3] >= 256
        )


class EqualizedResizeConv2d(_Equalized, ResizeConv2d):
    """`ResizeConv2d`, with its arguments, equalized as `EqualizedLinear` is.

    >>> EqualizedResizeConv2d(3, 8, mode="bilinear")(torch.randn(2, 3, 4, 4)).shape
    torch.Size([2, 8, 8, 8])
    """

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(*self._scaled(input))
