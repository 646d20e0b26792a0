"""What the training loop needs of a model, with the standard GAN as the default."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

Terms = dict[str, Tensor]  # The loop minimises their sum, and keeps a curve of each.


class GAN(nn.Module):
    """generator(noise, labels) against critic(images, labels), on images in [-1, 1].

    In a batch, each run of `per_class` samples has one label. `average` follows the generator's
    weights, and makes the samples that are shown and scored.
    """

    noise, batch_size, per_class = 100, 32, 2
    rates, betas = (2e-4, 2e-4), (0.5, 0.999)  # Adam's, with the generator's rate first.

    def __init__(self, generator: nn.Module, critic: nn.Module, decay: float = 0.98) -> None:
        super().__init__()
        self.generator, self.critic = generator, critic
        self.average = AveragedModel(
            generator, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True
        )
        self.step = 0

    @staticmethod
    def add_options(parser: Any) -> None:
        """Declares the model's options, `--size` among them, for `training.main`."""

    def schedule(self, step: int) -> None:
        """Sets whatever depends on the number of steps taken."""
        self.step = step

    def prepare(self, real: Tensor) -> Tensor:
        """Augments or resizes a batch of real images."""
        return real

    def critic_loss(self, real: Tensor, fake: Tensor, labels: Tensor) -> Terms:
        return {"critic": logistic(self.critic(real, labels), self.critic(fake, labels))}

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        return {"generator": non_saturating(self.critic(fake, labels))}

    def measure(self, samples: list[Tensor]) -> dict[str, float]:
        """Scores of the model's own, from a batch of samples for each class."""
        return {}

    def draws(self, batch: Tensor) -> list[Tensor]:
        """The batch as `per_class` draws for the same labels."""
        return list(batch.unflatten(0, (-1, self.per_class)).unbind(1))

    @torch.no_grad()
    def images(self, label: int, count: int, seed: int = 0) -> Iterator[Tensor]:
        """Yields images of one class, on the CPU."""
        generator, device = self.average.module.eval(), self.average.n_averaged.device
        random = torch.Generator().manual_seed(seed * 1_000_003 + label)
        for noise in torch.randn(count, self.noise, generator=random).to(device).split(64):
            labels = torch.full((len(noise),), label, device=device)
            yield from generator(noise, labels).clamp(-1, 1).cpu()

    def sample(self, classes: Iterable[int], count: int) -> list[Tensor]:
        """Returns a batch of `count` images for each class."""
        return [torch.stack([*self.images(label, count)]) for label in classes]


def logistic(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    return non_saturating(real_scores) + non_saturating(-fake_scores)


def non_saturating(scores: Tensor) -> Tensor:
    return F.softplus(-scores.float()).mean()
