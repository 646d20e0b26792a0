"""DCGAN's networks (Radford et al., 2016), for images whose side is 16 or a higher power of two."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

Upsample = Callable[[int, int], nn.Module]  # From input and output channels to a layer.


def widths(size: int, width: int, first: int = 4) -> list[int]:
    """The channels at `first` px and at each doubling below `size`, the last being `width`."""
    if size < 4 * first or size & (size - 1):
        raise SystemExit(f"--size must be a power of two, {4 * first} or more, got {size}")
    return [width * min(2**i, 16) for i in reversed(range((size // first).bit_length() - 1))]


def transposed(inputs: int, outputs: int, kernel: int = 4) -> nn.Module:
    return nn.ConvTranspose2d(inputs, outputs, kernel, 2, (kernel - 1) // 2, kernel % 2)


def initialize(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)


class Generator(nn.Module):
    """Row c of `conditions` joins the noise of class c. With no columns, the label is unused."""

    def __init__(
        self,
        noise: int,
        conditions: Tensor,
        channels: list[int],
        upsample: Upsample = transposed,
        first: int = 4,
        norm: bool = True,
    ) -> None:
        super().__init__()
        self.register_buffer("conditions", conditions)
        self.shape = channels[0], first, first
        self.project = nn.Linear(noise + conditions.shape[1], channels[0] * first**2)
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(channels):
            self.layers.extend([nn.BatchNorm2d(inputs)] if norm else [])
            self.layers.extend([nn.ReLU(), upsample(inputs, outputs)])
        initialize(self)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        x = self.project(torch.cat([noise, self.conditions[labels]], 1)).unflatten(1, self.shape)
        return self.layers(x.contiguous(memory_format=torch.channels_last)).tanh()


class Critic(nn.Module):
    """With `classes`, each has a score of its own, which is added to the shared one."""

    def __init__(
        self, classes: int, channels: list[int], kernel: int = 4, last: int = 4, norm: bool = True
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for depth, (inputs, outputs) in enumerate(pairwise(channels)):
            self.layers.append(nn.Conv2d(inputs, outputs, kernel, 2, (kernel - 1) // 2))
            self.layers.extend([nn.BatchNorm2d(outputs)] if norm and depth else [])
            self.layers.append(nn.LeakyReLU(0.2))
        self.scores = nn.Linear(channels[-1] * last**2, 1 + classes)
        initialize(self)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.layers(images.contiguous(memory_format=torch.channels_last))
        scores = self.scores(features.flatten(1))
        own = scores.gather(1, 1 + labels[:, None]) if scores.shape[1] > 1 else 0
        return scores[:, :1] + own
