"""Matrix products that ignore the settings for TF32 and bfloat16."""

import torch
from torch import Tensor


def _are_rounded(on_cuda: bool) -> bool:
    backend = torch.backends.cuda if on_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


_are_rounded._dynamo_marked_constant = True  # type: ignore[attr-defined]


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.mT. Rounded to TF32, it would lose small singular values and short distances."""
    return (a.double() @ b.double().mT).to(a.dtype) if _are_rounded(a.is_cuda) else a @ b.mT
