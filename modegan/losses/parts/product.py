"""Matrix products that ignore the settings for TF32 and bfloat16."""

import torch
from torch import Tensor

from modegan.ops.tracing import untraced


def _are_rounded(on_cuda: bool) -> bool:
    backend = torch.backends.cuda if on_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.mT. Rounded to TF32, it would lose small singular values and short distances."""
    if untraced(_are_rounded, a.is_cuda):
        return (a.double() @ b.double().mT).to(a.dtype)
    return a @ b.mT
