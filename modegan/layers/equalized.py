"""Layers with an equalized learning rate (Karras et al., 2018)."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modegan.layers.resize_conv import ResizeConv2d
from modegan.layers.spectral import Scaled
from modegan.ops import tracing
from modegan.ops.resize_conv import resize_conv2d
from modegan.ops.resize_conv_cost import beats_plain_conv
from modegan.ops.tensors import is_float32, widen

_SMALL = 0.3  # Of the stored deviation. Initialisers for plain layers give less.


def _deviation(weight: Tensor) -> float:
    norm: Any = torch.linalg.vector_norm(widen(weight.detach())).tolist()  # Tracers refuse item().
    return norm / math.sqrt(weight.numel() or 1)


def _warn_if_small(weight: Tensor, lr_multiplier: float) -> bool:
    """Warns of weights on a plain layer's scale, and returns whether they are small or zero."""
    if weight.is_meta or not weight.numel() or not tracing.may_synchronize(weight.device):
        return False
    # A correct initialisation is under this limit with probability below 1e-4, at any size.
    deviation, limit = _deviation(weight), _SMALL * 1e-4 ** (1 / weight.numel()) / lr_multiplier
    if 0 < deviation < limit:
        warnings.warn(
            "an equalized layer has weights far below the deviation that it expects, "
            f"{1 / lr_multiplier:g}, so its run-time scale all but silences it. If an initialiser "
            "wrote them, call the layer's reset_parameters(). If they are a plain layer's, divide "
            "them by its `scale`, or set `scale` to 1.",
            stacklevel=1,
        )
    return deviation < limit


class _Equalized(Scaled):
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
        self._calls = [0]  # In a list, which DataParallel's replicas share.
        self.scale = gain * lr_multiplier / math.sqrt(math.prod(self.weight.shape[1:]) or 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_calls": [0]} | state)  # Pickles of 0.2.0 lack it.

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / self.lr_multiplier)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _scaled(self, x: Tensor, on_weight: bool = False) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the input, the weight and the bias, with the scale on one of the first two."""
        weight, bias = self.weight, self.bias
        if bias is not None and self.lr_multiplier != 1:
            bias = bias * self.lr_multiplier
        if self.has_spectral_norm() or self.scale == 1:
            return x, weight, bias
        if tracing.are_plain([weight] if on_weight else [x, weight]):
            self._check(weight)
            # Scaling the smaller one is less work. In half types, a scaled input could underflow.
            may_choose = not (on_weight or torch.compiler.is_compiling())
            if may_choose and is_float32(x) and x.numel() < weight.numel():
                return x * self.scale, weight, bias
        return x, weight * self.scale, bias

    def _check(self, weight: Tensor) -> None:
        """Warns of small weights. It reads them, since a write through `.data` leaves no trace.

        On a GPU that synchronises, so after 100 calls only every 100th call checks.
        """
        if torch.compiler.is_dynamo_compiling():
            if isinstance(weight, nn.Parameter):
                tracing.untraced(_warn_if_small, weight, self.lr_multiplier)
        elif (calls := self._calls[0]) >= 0:
            due = calls < 100 or calls % 100 == 0
            # Weights that start at zero are small on purpose, and one warning is enough.
            self._calls[0] = -1 if due and _warn_if_small(weight, self.lr_multiplier) else calls + 1

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """If `fn` draws new weights on a plain layer's scale, rescales them to the stored one."""
        weight = self._parameters.get("weight")  # A parametrized weight is not evaluated.
        if weight is None or weight.is_meta or self.scale == 1:
            return super().apply(fn)
        before = weight.detach().sign()
        super().apply(fn)
        weight = self._parameters.get("weight")
        if weight is not None and weight.shape == before.shape:
            # A new draw changes half of the signs. Clipping, decay or a little noise changes few.
            flipped = (weight.sign().to(before) * before < 0).sum() > 0.1 * weight.numel()
            size = _deviation(weight) * self.lr_multiplier
            if flipped and size < _SMALL and weight.min() < weight.max():
                with torch.no_grad():
                    weight.div_(size)
        return self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gain={self.gain:.4g}, lr_multiplier={self.lr_multiplier}"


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
        x, weight, bias = self._scaled(input)
        if (
            self.padding in ((1, 1), "same")
            and (self.stride, self.dilation, self.groups) == ((1, 1), (1, 1), 1)
            and self.padding_mode == "zeros"
            and tracing.are_plain([x])
            and beats_plain_conv(x, weight)
        ):
            return resize_conv2d(x, weight, bias, scale_factor=1)
        return self._conv_forward(x, weight, bias)

    def forward_as_conv2d(self, input: Tensor) -> Tensor:
        """The same result from `nn.Conv2d`'s own calls, which get `input` itself, unscaled."""
        return self._conv_forward(*self._scaled(input, on_weight=True))


class EqualizedResizeConv2d(_Equalized, ResizeConv2d):
    """`ResizeConv2d`, with its arguments, equalized as `EqualizedLinear` is.

    >>> EqualizedResizeConv2d(3, 8, mode="bilinear")(torch.randn(2, 3, 4, 4)).shape
    torch.Size([2, 8, 8, 8])
    """

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(*self._scaled(input))
