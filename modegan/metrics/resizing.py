"""Takes images to a network's input. Scores compare only if the method of resizing is the same."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modegan.metrics.images import as_pillow

# CUDA's antialiasing holds its filter in 48 KB of shared memory, which a 47-fold reduction fills.
_MOST_GPU_REDUCTION = 16
_MOST_FLOATS = 2**25  # Of images at their full size.


@dataclass(frozen=True)
class Resize:
    """To `size` px a side. `mean` and `std` are in units of [0, 1], and may be for each channel."""

    method: str
    size: int
    mean: Any
    std: Any

    def __str__(self) -> str:
        return f"{self.method} to {self.size} px"

    def __call__(self, images: Tensor | list[Tensor], device: torch.device) -> Tensor:
        if isinstance(images, Tensor) and images.numel() <= _MOST_FLOATS:
            x = self._resized(images, device)
        else:
            x = torch.cat([self._resized(image[None], device) for image in images])
        mean, std = (x.new_tensor(value).view(-1, 1, 1) for value in (self.mean, self.std))
        return ((x / 255 - mean) / std).contiguous(memory_format=torch.channels_last)

    def _resized(self, images: Tensor, device: torch.device) -> Tensor:
        size = (self.size, self.size)
        if images.shape[2:] == size:
            return images.to(device).float()
        if self.method == "Pillow's 8-bit bicubic":  # Which is its default.
            pixels = np.stack([np.asarray(as_pillow(image).resize(size)) for image in images])
            return torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2).float()
        large = max(images.shape[2:]) > _MOST_GPU_REDUCTION * self.size
        x = images.to("cpu" if large else device).contiguous().float()
        if self.method == "TensorFlow 1 bilinear":
            from torch_fidelity import interpolate_compat_tensorflow as tensorflow

            x = tensorflow.interpolate_bilinear_2d_like_tensorflow1x(x, size, align_corners=False)
        elif self.method == "bilinear":
            x = F.interpolate(x, size, mode="bilinear")
        else:
            x = F.interpolate(x, size, mode="bicubic", antialias=True).clamp_(0, 255)
        return x.to(device)
