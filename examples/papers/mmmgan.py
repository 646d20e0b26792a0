"""MMMGAN (Sun et al., 2022): a conditional DCGAN, with a loss on m draws for each label.

The paper keeps DCGAN's hyperparameters, and weights its loss by 2. It does not give m, so we take
MSGAN's 2. --loss printed is its equations, and --loss mmm this library's form.

It blames collapse on a condition that is wider than the noise, which is the default here. Its own
DCGAN, which does not collapse in short runs, is --condition 0 --noise 100.
"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import data, dcgan, training
from common.gan import GAN, Terms

from modegan import MMMLoss, ModeSeekingLoss, metrics

WEIGHTS = {"none": 0.0, "mode-seeking": 1.0, "printed": 2.0, "mmm": 2.0}


class MMMGAN(GAN):
    @staticmethod
    def add_options(parser: Any) -> None:
        parser.add_argument("--loss", choices=WEIGHTS, default="mmm")
        parser.add_argument("--weight", type=float, help=f"default: {WEIGHTS}")
        parser.add_argument("--draws", type=int, choices=[2, 4, 8, 16], default=2)
        wide = "numbers in each class's fixed random vector, or 0 for one-hot labels"
        parser.add_argument("--condition", type=int, default=128, help=wide)
        parser.add_argument("--noise", type=training.positive, default=32)
        parser.add_argument("--size", type=int, default=32)
        parser.add_argument("--width", type=training.positive, default=32)

    def __init__(self, classes: int, colours: int, options: Namespace) -> None:
        if options.condition < 0:
            raise SystemExit(f"--condition must not be negative, got {options.condition}")
        widths, self.noise = dcgan.widths(options.size, options.width), options.noise
        wide = options.condition
        conditions = torch.randn(classes, wide) if wide else torch.eye(classes)
        super().__init__(
            dcgan.Generator(self.noise, conditions, [*widths, colours]),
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


def paper_ndb(gan: GAN, dataset: data.Dataset) -> dict[str, dict[str, float]]:
    """The paper's protocol: for each class, in pixels, with a bin for 20 of its training images."""
    scores = {}
    for label, members in enumerate(dataset.members()):
        real, (fake,) = data.to_float(dataset.images[members]), gan.sample([label], len(members))
        result = metrics.ndb(real, fake, min(max(len(real) // 20, 2), 2500), protocol="published")
        scores[dataset.classes[label]] = {"paper ndb": result.ndb, "paper jsd": result.jsd}
    return scores


if __name__ == "__main__":
    training.main(MMMGAN, __doc__, steps=10_000, final=paper_ndb)
