"""Features for small images, at a fraction of the work of the networks' usual 224 px."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

NAME = "resnet18-64px"
Extractor = Callable[[Tensor], Tensor]  # Takes images in [0, 1].


@cache
def resnet18_64px(device: torch.device | str = "cpu") -> Extractor:
    return _extractor("resnet18.a1_in1k", 64, device)


@cache
def dinov2_56px(device: torch.device | str = "cpu") -> Extractor:
    return _extractor("vit_small_patch14_dinov2.lvd142m", 56, device, img_size=56)


def _extractor(name: str, size: int, device: torch.device | str, **options: int) -> Extractor:
    import timm

    with torch.random.fork_rng([]):
        network = timm.create_model(name, pretrained=True, num_classes=0, **options)
    network.eval().to(device, memory_format=torch.channels_last)
    config = network.pretrained_cfg
    mean, std = (torch.tensor(config[key], device=device).view(3, 1, 1) for key in ("mean", "std"))

    @torch.no_grad()
    def extract(images: Tensor) -> Tensor:
        batches = (
            F.interpolate(x, size, mode="bilinear", antialias=True) for x in images.split(50)
        )
        return torch.cat([network((x - mean) / std) for x in batches])

    return extract
