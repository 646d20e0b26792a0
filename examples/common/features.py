"""Features for small images, at a twelfth of the work of the network's usual 224 px."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

NAME = "resnet18-64px"


@cache
def resnet18_64px(device: torch.device | str = "cpu") -> Callable[[Tensor], Tensor]:
    """Returns a function of images in [0, 1]."""
    import timm

    with torch.random.fork_rng([]):
        network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    network.eval().to(device, memory_format=torch.channels_last)
    config = network.pretrained_cfg
    mean, std = (torch.tensor(config[key], device=device).view(3, 1, 1) for key in ("mean", "std"))

    @torch.no_grad()
    def extract(images: Tensor) -> Tensor:
        batches = (F.interpolate(x, 64, mode="bilinear", antialias=True) for x in images.split(50))
        return torch.cat([network((x - mean) / std) for x in batches])

    return extract
