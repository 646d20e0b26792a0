"""The study's tasks: each one's data, networks and training recipe."""

import math
from dataclasses import dataclass

import torch
from common import dcgan
from torch import Tensor, nn

from modegan import ResizeConv2d


@dataclass(frozen=True, kw_only=True)
class Task:
    steps: int
    noise: int
    batch_size: int
    rates: tuple[float, float]  # Adam's, with the generator's first.
    betas: tuple[float, float] = (0.5, 0.999)
    decay: float  # Of the average of the generator's weights, which makes the scored samples.

    def networks(self, classes: int, colours: int, pack: int) -> tuple[nn.Module, nn.Module]:
        """The generator, and a critic of `pack` samples at once with `layers` and `scores`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Points(Task):
    """A mixture of Gaussians in the plane, by default under the protocol of the BuresGAN paper."""

    centres: Tensor
    deviation: float
    masses: Tensor
    steps: int = 25_000
    noise: int = 256
    batch_size: int = 256
    rates: tuple[float, float] = (1e-3, 1e-3)
    decay: float = 0.0

    def networks(self, classes: int, colours: int, pack: int) -> tuple[nn.Module, nn.Module]:
        return Perceptron(self.noise, 2), Perceptron(2 * pack, 1)


class Perceptron(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh()
        )
        self.scores = nn.Linear(128, outputs)
        for layer in *self.layers[::2], self.scores:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.scores(self.layers(x))


@dataclass(frozen=True, kw_only=True)
class Images(Task):
    """A DCGAN, by default with the classic recipe."""

    source: str  # The option that names the images.
    condition: int = 0  # The width of a fixed random vector for each class, or 0 for one-hot.
    stacked: bool = False  # Three images as the colours of one, with no label: 1,000 modes.
    size: int = 32
    widths: tuple[int, int] = (32, 32)
    norms: tuple[bool, bool] = (True, True)
    upsample: dcgan.Upsample = dcgan.transposed
    steps: int = 4000
    noise: int = 32
    batch_size: int = 32
    rates: tuple[float, float] = (2e-4, 2e-4)
    decay: float = 0.98

    def networks(self, classes: int, colours: int, pack: int) -> tuple[nn.Module, nn.Module]:
        up, down = (dcgan.widths(self.size, width) for width in self.widths)
        conditions = torch.randn(classes, self.condition) if self.condition else torch.eye(classes)
        return (
            dcgan.Generator(
                self.noise, conditions, [*up, colours], self.upsample, 4, self.norms[0]
            ),
            dcgan.Critic(classes, [colours * pack, *reversed(down)], norm=self.norms[1]),
        )


_ANGLES, _LINE = torch.arange(8) * math.pi / 4, torch.linspace(-4, 4, 5)
_RING, _GRID = torch.stack([_ANGLES.cos(), _ANGLES.sin()], 1), torch.cartesian_prod(_LINE, _LINE)
_UNEVEN = 1 / (1 + torch.arange(25) * 7 % 25)  # Zipf's law, with the ranks scattered over the grid.
_SMALL = dict(
    size=16,
    norms=(True, False),
    upsample=ResizeConv2d,
    steps=2500,
    rates=(1e-3, 1e-3),
    betas=(0.5, 0.99),
)

TASKS = {
    "grid": Points(centres=_GRID, deviation=0.05, masses=torch.ones(25)),
    "uneven": Points(centres=_GRID, deviation=0.05, masses=_UNEVEN, rates=(1e-3, 1e-4)),
    "ring": Points(centres=2.5 * _RING, deviation=0.01, masses=torch.ones(8)),
    "stacked": Images(source="mnist", stacked=True, widths=(16, 4), noise=100, batch_size=64),
    "dcgan": Images(source="cifar", condition=128),
    "dcgan-no-norm": Images(source="cifar", condition=128, norms=(False, False)),
    "cifar": Images(source="cifar", condition=128, **_SMALL),
    "fashion": Images(source="fashion", condition=128, **_SMALL),
    "healthy": Images(source="cifar", **_SMALL),
}
