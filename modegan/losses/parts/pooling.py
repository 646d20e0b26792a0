"""Average pooling of samples (N, C, ...) with one, two or three axes of positions."""

import torch.nn.functional as F
from torch import Tensor

_POOLS = {3: F.avg_pool1d, 4: F.avg_pool2d, 5: F.avg_pool3d}
_SIDES = {3: 256, 4: 16, 5: 6}  # About 256 positions in all.


def coarse(x: Tensor) -> Tensor:
    """Pools an image to 16 px a side or less, where fine noise cannot pass for variety."""
    steps = [-(-side // _SIDES.get(x.dim(), side)) for side in x.shape[2:]]
    return _POOLS[x.dim()](x, steps, ceil_mode=True) if max(steps, default=1) > 1 else x


def has_positions(x: Tensor) -> bool:
    return x.dim() in _POOLS and min(x.shape[2:]) >= 4


def smooth_energy(x: Tensor) -> Tensor:
    """The energy that is left at half the resolution."""
    return _POOLS[x.dim()](x, 2).square().sum() * 2 ** (x.dim() - 2)
