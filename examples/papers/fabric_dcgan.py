"""Fabric patterns (Li and Shao): a DCGAN with three resize-convs in place of transposed ones.

The paper gives the 64 px, the 5x5 kernels and the rate of 0.001. Its layer tables and the strengths
of its noise and augmentation are lost, so the widths and the constants below are ours.
"""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import dcgan, training
from common.gan import GAN

from modegan import InstanceNoise, ResizeConv2d

CRITIC_NOISE, AUGMENT_NOISE, BRIGHTNESS = 0.1, 0.02, 0.1
UPSAMPLE = {
    "nearest": partial(ResizeConv2d, kernel_size=5),
    "bilinear": partial(ResizeConv2d, kernel_size=5, mode="bilinear"),
    "transposed": partial(dcgan.transposed, kernel=5),
}


def checkerboard(images: Tensor) -> float:
    """The root mean square, in grey levels, of each image's pattern with a period of 2 px."""
    phases = images.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).mean((2, 4))
    return 127.5 * float(phases.var((2, 3), correction=0).mean().sqrt())


class FabricDCGAN(GAN):
    rates = 0.001, 0.001

    @staticmethod
    def add_options(parser: Any) -> None:
        parser.add_argument("--upsample", choices=UPSAMPLE, default="nearest")
        parser.add_argument("--size", type=int, default=64)
        parser.add_argument("--width", type=training.positive, default=8)

    def __init__(self, classes: int, colours: int, options: Namespace) -> None:
        widths, upsample = dcgan.widths(options.size, options.width, 8), UPSAMPLE[options.upsample]
        no_conditions = torch.empty(classes, 0)
        generator = dcgan.Generator(self.noise, no_conditions, [*widths, colours], upsample, 8)
        critic = dcgan.Critic(0, [colours, *reversed(widths)], kernel=5, last=8)
        critic.layers = nn.Sequential(InstanceNoise(CRITIC_NOISE), *critic.layers)
        super().__init__(generator, critic)

    def prepare(self, real: Tensor) -> Tensor:
        """The paper's augmentation: flips, a change of brightness, and noise."""
        flip, light = torch.rand(2, len(real), 1, 1, 1, device=real.device)
        real = torch.where(flip < 0.5, real.flip(3), real)
        real = (real + 1) * (1 + BRIGHTNESS * (2 * light - 1)) - 1
        return (real + AUGMENT_NOISE * torch.randn_like(real)).clamp(-1, 1)

    def measure(self, samples: list[Tensor]) -> dict[str, float]:
        return {"checkerboard": checkerboard(torch.cat(samples))}


if __name__ == "__main__":
    training.main(FabricDCGAN, __doc__, steps=9000)
