"""Upsampling and convolution as one layer."""

from typing import Literal

import torch
from torch import Tensor, nn

from modegan.ops.resize_conv import check_resize, resize_conv2d


class ResizeConv2d(nn.Conv2d):
    """Equals `F.interpolate`, then a same-size `Conv2d`, whose parameters and keys it has.

    Maps (N, in_channels, H, W) to (N, out_channels, H * scale_factor, W * scale_factor). `mode` is
    "nearest" or "bilinear".

    >>> ResizeConv2d(8, 4)(torch.randn(2, 8, 5, 7)).shape
    torch.Size([2, 4, 10, 14])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] = 3,
        *,
        scale_factor: float | tuple[float, float] = 2,
        mode: str = "nearest",
        align_corners: bool | None = None,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_resize(scale_factor, mode, align_corners)
        sizes = in_channels, out_channels, kernel_size
        super().__init__(*sizes, 1, "same", 1, groups, bias, padding_mode, device, dtype)
        self.scale_factor, self.mode, self.align_corners = scale_factor, mode, align_corners

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return resize_conv2d(
            input,
            weight,
            bias,
            scale_factor=self.scale_factor,
            mode=self.mode,
            align_corners=self.align_corners,
            padding_mode=self.padding_mode,
            groups=self.groups,
        )

    def extra_repr(self) -> str:
        corners = ", align_corners=True" if self.align_corners else ""
        return (
            f"{super().extra_repr()}, scale_factor={self.scale_factor}, mode={self.mode!r}{corners}"
        )
