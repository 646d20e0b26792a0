"""Estimates whether resize-conv's kernels beat PyTorch's upsampling and convolution.

CUDA times are picoseconds for one pass on an H100, from its data sheet and the kernels' instruction
counts. Work that both sides do is left out, and PyTorch's kernels are taken to waste nothing.
"""

from typing import Any

import torch
from torch import Tensor

from modegan.ops.library import build_info
from modegan.ops.tensors import is_float32

_X86 = build_info().cpu in ("avx2", "avx512")
_BYTE = 1 / 3  # 3 TB/s.
_INSTRUCTION = 1 / 29  # 132 multiprocessors of 128 lanes, at 1.7 GHz.
_PRODUCT_PER_BYTE = 1 / 600  # 150 T multiply-adds a second in TF32, and twice that in half types.
_OVERHEAD = 10e6  # For the extra launch and the op's Python.


def is_faster(x: Tensor, weight: Tensor, _: Tensor | None, scale: int, *options: Any) -> bool:
    bilinear, _, padding, _ = options
    outputs, inputs, height, width = weight.shape
    size, taps, pairs = x.element_size(), height * width, inputs * outputs
    element, product = size * _BYTE, size * _PRODUCT_PER_BYTE
    # For each input pixel. PyTorch writes and reads the upsampled tensor, and again to pad it.
    stock = scale**2 * (taps * pairs * product + (4 if padding else 2) * inputs * element)
    if not bilinear and not padding and outputs > 4:  # The folded route.
        folded = (height + scale - 1) * (width + scale - 1)
        in_registers = scale == 2 and height == width and height in (3, 5) and size < 8
        per_pixel = folded * pairs * product
        per_pair = (taps + 2 * folded) * element if in_registers else folded * 300 * _INSTRUCTION
    else:  # The taps route, whose threads take four channels each.
        shift = scale**2 * ((outputs + 3) // 4 * 4) * 18 * _INSTRUCTION
        per_pixel = taps * (pairs * product + outputs * element + shift)
        per_pair = 2 * taps * element
    pixels = x.shape[0] * x.shape[2] * x.shape[3]
    return scale > 1 and pixels * (stock - per_pixel) > pairs * per_pair + _OVERHEAD


def beats_plain_conv(x: Tensor, weight: Tensor) -> bool:
    """Whether the CPU's Winograd kernel beats a same-size convolution with no upsampling."""
    if not (_X86 and x.is_cpu and x.dim() == 4 and weight.shape[2:] == (3, 3)):
        return False
    (outputs, inputs), pixels = weight.shape[:2], x.shape[0] * x.shape[2] * x.shape[3]
    wide = inputs >= 32 and not 8 < outputs < 32 and pixels >= 256
    heavy = min(inputs, outputs) >= 16 and pixels >= 128 and pixels * inputs * outputs >= 2**22
    return (
        (wide or heavy)
        and is_float32(x)
        and min(x.shape[2], x.shape[3]) >= 4
        # For other strides, the two could choose different layouts for the output.
        and (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last))
    )
