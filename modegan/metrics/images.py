"""Images as the Evaluator takes them, and the small pictures that it keeps of them."""

import io
import zlib

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from modegan.metrics.samples import Array, as_tensor

PICTURE_SIDE = 64
MOST_PIXELS = 178_956_970  # Of one image. Pillow refuses a file with more.


def as_bytes(name: str, images: Array, value_range: tuple[float, float]) -> Tensor:
    """Returns a batch as uint8 of shape (N, 3, H, W)."""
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


class Album:
    """JPEG thumbnails of at most `capacity` images, each filed under the key of its features.

    The key decides which are kept, so order plays no part, and equal images share their fate.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.thinning = capacity, 1
        self.pictures: dict[float, bytes] = {}

    def add(self, keys: np.ndarray, images: Tensor | list[Tensor]) -> None:
        for key, image in zip(keys.tolist(), images, strict=True):
            if self.capacity and self._keeps(key) and key not in self.pictures:
                picture = Image.fromarray(image.permute(1, 2, 0).contiguous().cpu().numpy())
                picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
                picture.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
                self.pictures[key] = file.getvalue()
        while len(self.pictures) > self.capacity:
            self.thinning *= 2
            self.pictures = {key: jpeg for key, jpeg in self.pictures.items() if self._keeps(key)}

    def _keeps(self, key: float) -> bool:
        return (zlib.crc32(key.hex().encode()) | 2**32) % self.thinning == 0
