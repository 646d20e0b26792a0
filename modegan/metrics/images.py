"""Images as the Evaluator takes them."""

import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from modegan.metrics.checks import Array, as_tensor

MOST_PIXELS = 178_956_970  # Of one image. Pillow refuses a file with more.


def check_range(value_range: tuple[float, float]) -> tuple[float, float]:
    if len(value_range) != 2 or not -math.inf < value_range[0] < value_range[1] < math.inf:
        raise ValueError(f"value_range must be (low, high), got {value_range!r}")
    return value_range


def as_batch(name: str, images: Any, value_range: tuple[float, float]) -> Tensor | list[Tensor]:
    """Returns uint8 images of shape (3, H, W): a list for a list, and otherwise one tensor."""
    if isinstance(images, (list, tuple)):
        return [_as_bytes(name, as_tensor(name, image)[None], value_range)[0] for image in images]
    return _as_bytes(name, images, value_range)


def _as_bytes(name: str, images: Array, value_range: tuple[float, float]) -> Tensor:
    x = as_tensor(name, images)
    shape = tuple(x.shape)
    if x.dim() == 3:
        x = x[:, None]
    elif x.dim() == 4 and x.shape[1] not in (1, 3):
        x = x.permute(0, 3, 1, 2)
    if x.dim() != 4 or x.shape[1] not in (1, 3) or 0 in x.shape[2:]:
        wanted = "(N, C, H, W) or (N, H, W, C) with 1 or 3 channels, or (N, H, W)"
        raise ValueError(f"{name} must have shape {wanted}, got {shape}")
    if len(shape) == 3 and 3 in (shape[0], shape[2]):
        advice = "Give a batch of grey images a channel axis"
        raise ValueError(f"{name} must be a batch, but {shape} may be one colour image. {advice}")
    if x.shape[2] * x.shape[3] > MOST_PIXELS:
        raise ValueError(f"{name} may have {MOST_PIXELS:,} pixels each, got shape {shape}")
    if x.is_floating_point():
        low, high = value_range
        levels = (x.float() - low).mul_(255 / (high - low)).round_()
        if not ((levels >= 0) & (levels <= 255)).all():
            if not x.isfinite().all():
                raise ValueError(f"{name} have NaN or infinite pixels")
            found = f"[{float(x.min()):.4g}, {float(x.max()):.4g}]"
            raise ValueError(
                f"{name} have values in {found}, outside the stated range [{low:g}, {high:g}]"
            )
        x = levels.byte()
    elif x.dtype != torch.uint8:
        raise TypeError(f"{name} must be uint8 or floating point, got {x.dtype}")
    return x.expand(-1, 3, -1, -1)


def as_pillow(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).contiguous().cpu().numpy())
