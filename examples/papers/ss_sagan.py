"""SS-SAGAN: self-attention, conditional batch norm and a classifying critic, for few images.

At --size 512 it has the paper's 8 transposed convolutions and 7 strided ones. The paper gives no
widths, loss weights or betas: we take WGAN-GP's 10, 1 for the others, and SAGAN's betas. Its
generator gets no class loss. --baseline trains the DCGAN that it compares with.
"""

import sys
from argparse import Namespace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import dcgan, training
from common.gan import GAN, Terms

from modegan import ConditionalBatchNorm2d, SelfAttention2d, gradient_penalty

NOISE, PENALTY = 128, 10.0


class Generator(nn.Module):
    def __init__(self, classes: int, colours: int, widths: list[int]) -> None:
        super().__init__()
        layers = [nn.ConvTranspose2d(NOISE, widths[0], 4)]
        layers += [dcgan.transposed(a, b) for a, b in pairwise(widths)]
        self.layers = nn.ModuleList(map(spectral_norm, layers))
        self.norms = nn.ModuleList(
            ConditionalBatchNorm2d(w, classes, across_ranks=True) for w in widths
        )
        self.attention = nn.ModuleList(
            SelfAttention2d(w) if depth < 2 else nn.Identity() for depth, w in enumerate(widths)
        )
        self.to_image = dcgan.transposed(widths[-1], colours)
        # As in DCGAN. PyTorch's default is four times as large here, and no norm rescales it.
        dcgan.initialize(self.to_image)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        x = noise[:, :, None, None]
        for layer, norm, attend in zip(self.layers, self.norms, self.attention, strict=True):
            x = attend(norm(layer(x), labels).relu()).contiguous(memory_format=torch.channels_last)
        return self.to_image(x).tanh()


class Critic(nn.Module):
    """Returns a score, with the features projected on the label, and the logits of the classes."""

    def __init__(self, classes: int, colours: int, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for depth, (a, b) in enumerate(pairwise([colours, *reversed(widths)])):
            self.layers.extend([spectral_norm(nn.Conv2d(a, b, 4, 2, 1)), nn.LeakyReLU(0.2)])
            self.layers.extend([SelfAttention2d(b)] if depth >= len(widths) - 2 else [])
        features = widths[0] * 16
        self.score = spectral_norm(nn.Linear(features, 1))
        projection = nn.Embedding(classes, features)
        # As in SAGAN. At an embedding's usual scale of 1, Adam's steps would hardly turn it.
        nn.init.xavier_uniform_(projection.weight)
        self.projection = spectral_norm(projection)
        self.classifier = nn.Linear(features, classes)

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        x = self.layers(images.contiguous(memory_format=torch.channels_last)).flatten(1)
        return self.score(x)[:, 0] + (self.projection(labels) * x).sum(1), self.classifier(x)


class SSSAGAN(GAN):
    noise = NOISE

    @staticmethod
    def add_options(parser: Any) -> None:
        parser.add_argument("--baseline", action="store_true")
        parser.add_argument("--size", type=int, choices=[16, 32, 64, 128, 256, 512], default=64)
        parser.add_argument("--width", type=training.positive, default=16)

    def __init__(self, classes: int, colours: int, options: Namespace) -> None:
        widths, self.baseline = dcgan.widths(options.size, options.width), options.baseline
        if self.baseline:
            generator = dcgan.Generator(NOISE, torch.empty(classes, 0), [*widths, colours])
            super().__init__(generator, dcgan.Critic(0, [colours, *reversed(widths)]))
        else:
            super().__init__(Generator(classes, colours, widths), Critic(classes, colours, widths))
            self.rates, self.betas = (1e-4, 4e-4), (0.0, 0.9)

    def critic_loss(self, real: Tensor, fake: Tensor, labels: Tensor) -> Terms:
        if self.baseline:
            return super().critic_loss(real, fake, labels)
        scores, logits = self.critic(torch.cat([real, fake]), labels.repeat(2))
        real_scores, fake_scores = scores.float().chunk(2)
        return {
            "critic": fake_scores.mean() - real_scores.mean(),
            "penalty": PENALTY * gradient_penalty(lambda x: self.critic(x, labels)[0], real, fake),
            "classes": F.cross_entropy(logits[: len(real)], labels),
        }

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        if self.baseline:
            return super().generator_loss(real, fake, labels, noise)
        return {"generator": -self.critic(fake, labels)[0].float().mean()}


if __name__ == "__main__":
    training.main(SSSAGAN, __doc__, steps=4000)
