"""The layers that surgery puts in. Pickled models name these classes and their attributes.

Their names start with "Conv" because initialisers in the DCGAN tradition choose layers by that.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from modegan.layers.resize_conv import ResizeConv2d


class ConvResize2d(ResizeConv2d):
    """An upsampling and a `Conv2d`, in models that version 0.2.0 fused and pickled."""


class ConvUpsample2d(ResizeConv2d):
    """The `ResizeConv2d` that stands for a `ConvTranspose2d`, and has its output size."""

    # For each axis: the old stride; the fewest output pixels beyond input * stride; the output
    # padding; and the shift that aligns the output with the transposed layer's.
    axes: tuple[tuple[int, int, int, int], ...]

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        pads: list[int] = []
        crops: list[int] = []
        for axis, (stride, margin, padding, shift) in zip((-2, -1), self.axes, strict=True):
            whole = input.shape[axis] * stride
            if output_size is not None:
                padding = output_size[axis] - whole - margin
                if not 0 <= padding < stride:
                    sizes = f"{whole + margin} to {whole + margin + stride - 1}"
                    raise ValueError(f"output_size[{axis}] must be {sizes}, got {output_size}")
            # Output pixels to add at each end. Zeros around the input yield them, and a few more.
            ends = shift, margin + padding - shift
            zeros = [max(-(-end // stride), 0) for end in ends]
            pads[:0] = zeros
            crops[:0] = [end - count * stride for end, count in zip(ends, zeros, strict=True)]
        output = super().forward(F.pad(input, pads) if any(pads) else input)
        return F.pad(output, crops) if any(crops) else output
