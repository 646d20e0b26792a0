"""MMMGAN (Sun et al., 2022): a conditional DCGAN, with a loss on m draws for each label.

The paper keeps DCGAN's hyperparameters and one-hot labels, and weights its loss by 2. It does not
give m, so we take MSGAN's 2. --loss printed is its equations, and --loss mmm this library's form.
"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import dcgan, training
from common.gan import GAN, Terms

from modegan import MMMLoss, ModeSeekingLoss

WEIGHTS = {"none": 0.0, "mode-seeking": 1.0, "printed": 2.0, "mmm": 2.0}


class MMMGAN(GAN):
    @staticmethod
    def add_options(parser: Any) -> None:
        parser.add_argument("--loss", choices=WEIGHTS, default="mmm")
        parser.add_argument("--weight", type=float, help=f"default: {WEIGHTS}")
        parser.add_argument("--draws", type=int, choices=[2, 4, 8, 16], default=2)
        parser.add_argument("--size", type=int, default=32)
        parser.add_argument("--width", type=training.positive, default=16)

    def __init__(self, classes: int, colours: int, options: Namespace) -> None:
        widths = dcgan.widths(options.size, options.width)
        super().__init__(
            dcgan.Generator(self.noise, torch.eye(classes), [*widths, colours]),
            dcgan.Critic(classes, [colours, *reversed(widths)]),
        )
        self.loss, self.per_class = options.loss, options.draws
        self.weight = WEIGHTS[self.loss] if options.weight is None else options.weight
        self.mmm = MMMLoss("printed" if self.loss == "printed" else "spectral", across_ranks=True)
        self.mode_seeking = ModeSeekingLoss()

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        terms = super().generator_loss(real, fake, labels, noise)
        if self.loss == "mode-seeking":
            terms[self.loss] = self.weight * self.mode_seeking(self.draws(fake), self.draws(noise))
        elif self.loss == "printed":
            terms[self.loss] = self.weight * self.mmm(self.draws(fake))
        elif self.loss == "mmm":
            terms[self.loss] = self.weight * self.mmm(fake, labels, real=real, real_labels=labels)
        return terms


if __name__ == "__main__":
    training.main(MMMGAN, __doc__, steps=3000)
