"""PGCGAN (Ma et al., 2023): a conditional ProGAN whose minibatch stddev is taken by class.

The paper's layer table and schedule are lost. The blocks, Adam's betas and equal times for fading
in and for settling are ProGAN's. The losses are the paper's logistic and class terms.

It names He initialisation and a rate of 0.001. ProGAN's equalized layers, which we use, move their
weights sqrt(2 / fan_in) as far at a given rate. That is about a tenth here, so our rate is 0.01.
"""

import sys
from argparse import Namespace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import dcgan, training
from common.gan import GAN, Terms, logistic, non_saturating

from modegan import (
    EqualizedConv2d,
    EqualizedLinear,
    EqualizedResizeConv2d,
    MinibatchStdDev,
    PixelNorm,
)

NOISE = 64


def fade(depth: float) -> tuple[int, float]:
    """At depth 1.25, two blocks are in use, and the second has a share of 0.25."""
    blocks = -int(-depth // 1)
    return blocks, 1 + depth - blocks


class Generator(nn.Module):
    def __init__(self, classes: int, colours: int, widths: list[int]) -> None:
        super().__init__()
        self.depth = 0.0
        # One-hot rows, or with no classes one row that is empty.
        self.register_buffer("conditions", torch.eye(max(classes, 1))[:, :classes])
        norm = PixelNorm(negative_slope=0.2)
        self.first = nn.Sequential(
            PixelNorm(),
            EqualizedLinear(NOISE + classes, widths[0] * 16),
            nn.Unflatten(1, (widths[0], 4, 4)),
            norm,
            EqualizedConv2d(widths[0], widths[0], 3, padding=1),
            norm,
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(EqualizedResizeConv2d(a, b), norm, EqualizedConv2d(b, b, 3, 1, 1), norm)
            for a, b in pairwise(widths)
        )
        self.to_image = nn.ModuleList(EqualizedConv2d(w, colours, 1, gain=1) for w in widths)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        blocks, share = fade(self.depth)
        conditions = self.conditions[labels % len(self.conditions)]
        x = self.first(torch.cat([noise, conditions], 1))
        x = before = x.contiguous(memory_format=torch.channels_last)
        for block in self.blocks[:blocks]:
            before, x = x, block(x)
        image = self.to_image[blocks](x)
        if share < 1:
            image = F.interpolate(self.to_image[blocks - 1](before), scale_factor=2).lerp(
                image, share
            )
        return image


class Critic(nn.Module):
    """Returns a score and the logits of the classes. Labels only group the stddev."""

    def __init__(self, classes: int, colours: int, widths: list[int]) -> None:
        super().__init__()
        self.depth, leaky = 0.0, nn.LeakyReLU(0.2)
        self.from_image = nn.ModuleList(
            nn.Sequential(EqualizedConv2d(colours, w, 1), leaky) for w in widths
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                EqualizedConv2d(b, b, 3, 1, 1),
                leaky,
                EqualizedConv2d(b, a, 3, 1, 1),
                leaky,
                nn.AvgPool2d(2),
            )
            for a, b in pairwise(widths)
        )
        self.stddev = MinibatchStdDev(across_ranks=True)
        self.last = nn.Sequential(
            EqualizedConv2d(widths[0] + 1, widths[0], 3, padding=1),
            leaky,
            nn.Flatten(),
            EqualizedLinear(widths[0] * 16, widths[0]),
            leaky,
            EqualizedLinear(widths[0], 1 + classes, gain=1),
        )

    def forward(self, images: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        blocks, share = fade(self.depth)
        x = self.from_image[blocks](images.contiguous(memory_format=torch.channels_last))
        for index in reversed(range(blocks)):
            x = self.blocks[index](x)
            if index == blocks - 1 and share < 1:
                x = self.from_image[index](F.avg_pool2d(images, 2)).lerp(x, share)
        outputs = self.last(self.stddev(x, labels))
        return outputs[:, 0], outputs[:, 1:]


class PGCGAN(GAN):
    noise, betas = NOISE, (0.0, 0.99)

    @staticmethod
    def add_options(parser: Any) -> None:
        variants = ["class-stddev", "plain-stddev", "unconditional"]
        parser.add_argument("--variant", choices=variants, default=variants[0])
        parser.add_argument("--phase", type=training.positive, default=500, help="steps to a fade")
        parser.add_argument("--rate", type=float, default=0.01)
        parser.add_argument("--size", type=int, default=64)
        parser.add_argument("--width", type=training.positive, default=8)

    def __init__(self, classes: int, colours: int, options: Namespace) -> None:
        self.conditional, self.options = options.variant != "unconditional", options
        widths = [min(w, 4 * options.width) for w in dcgan.widths(2 * options.size, options.width)]
        shape = classes * self.conditional, colours, widths
        super().__init__(Generator(*shape), Critic(*shape))

    def schedule(self, step: int) -> None:
        """Phases alternate: settle at one size, then fade in the next."""
        super().schedule(step)
        grown, part = divmod((step + 1) / self.options.phase, 2)
        depth = min(grown + max(part - 1, 0), len(self.critic.blocks))
        self.generator.depth = self.average.module.depth = self.critic.depth = depth
        self.rates = (self.options.rate * 0.87 ** fade(depth)[0],) * 2

    def prepare(self, real: Tensor) -> Tensor:
        blocks, share = fade(self.critic.depth)
        real = F.adaptive_avg_pool2d(real, 4 << blocks)
        return F.interpolate(F.avg_pool2d(real, 2), scale_factor=2).lerp(real, share)

    def judge(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scores, and the class loss."""
        groups = labels if self.options.variant == "class-stddev" else None
        scores, logits = self.critic(images, groups)
        return scores, F.cross_entropy(logits, labels) if self.conditional else scores.new_zeros(())

    def critic_loss(self, real: Tensor, fake: Tensor, labels: Tensor) -> Terms:
        scores, errors = zip(self.judge(real, labels), self.judge(fake, labels), strict=True)
        return {"critic": logistic(*scores), "critic's classes": sum(errors)}

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        scores, error = self.judge(fake, labels)
        return {"generator": non_saturating(scores), "generator's classes": error}


if __name__ == "__main__":
    training.main(PGCGAN, __doc__, steps=6000)
