"""What the Evaluator keeps of images besides their features."""

import io
import math
import zlib
from typing import Any

import numpy as np
from torch import Tensor

from modegan.metrics.checks import as_tensor
from modegan.metrics.images import as_pillow

_SIZE = (64, 64)


class ImageLog:
    """One side's largest size, its range, and thumbnails under the keys of their features.

    A hash of the key decides which thumbnails are kept, `capacity` at most, so order plays no
    part, and duplicates are kept or dropped together.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.thinning = capacity, 1
        self.jpegs: dict[float, bytes] = {}
        self.largest: tuple[int, ...] = ()
        # Whether all floats lay in [0, 1], though another range was stated. None if none came.
        self.in_unit_range: bool | None = None

    def add(self, keys: np.ndarray, images: Tensor | list[Tensor]) -> None:
        for key, image in zip(keys.tolist(), images, strict=True):
            self.largest = max(tuple(image.shape), self.largest, key=math.prod)
            if self.capacity and self._keeps(key) and key not in self.jpegs:
                picture = as_pillow(image)
                picture.thumbnail(_SIZE)
                picture.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
                self.jpegs[key] = file.getvalue()
        while len(self.jpegs) > self.capacity:
            self.thinning *= 2
            self.jpegs = {key: jpeg for key, jpeg in self.jpegs.items() if self._keeps(key)}

    def watch_range(self, images: Any, stated: tuple[float, float]) -> None:
        if tuple(stated) != (0, 1) and self.in_unit_range is not False:
            parts = images if isinstance(images, (list, tuple)) else [images]
            floats = [x for part in parts if (x := as_tensor("images", part)).is_floating_point()]
            inside = all(x.min() >= 0 and x.max() <= 1 for x in floats)
            self.in_unit_range = inside if floats else self.in_unit_range

    def _keeps(self, key: float) -> bool:
        return (zlib.crc32(key.hex().encode()) | 2**32) % self.thinning == 0
