"""The study's tasks: their data, their networks and their scores."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from common import data, dcgan, features
from common.data import Dataset, to_float
from torch import Tensor, nn

from modegan import ResizeConv2d, metrics

NOISE, WIDTH = 32, 32
STACKS, CLASSIFIER_STEPS = 100_000, 2000
SCORED, COUNTED = 2000, 8000  # Images for the distance and the coverage, and for the modes.


@dataclass
class Task:
    source: str  # The option that names its images.
    condition: int  # The width of the fixed random vector for each class, or 0 for one-hot.
    stacked: bool = False  # Three images as the colours of one, with no label: 1,000 modes.
    critic_width: int = WIDTH


TASKS = {
    "cifar": Task("cifar", 128),
    "stacked": Task("fashion", 0, stacked=True, critic_width=WIDTH // 4),
    "healthy": Task("cifar", 0),
    "fashion": Task("fashion", 128),
}


class Bench:
    """One task with its images read."""

    def __init__(self, task: Task, path: Path, size: int) -> None:
        self.task, self.size = task, size
        self.source = self.data = data.load(path, size, least=4)
        random = torch.Generator().manual_seed(0)
        if task.stacked:
            picks = torch.randint(len(self.source.images), (STACKS, 3), generator=random)
            self.data = Dataset(self.source.images[picks, 0], picks[:, 0] * 0, ["stack"])
        self.order = torch.randperm(len(self.data.images), generator=random)

    def networks(self) -> tuple[nn.Module, dcgan.Critic]:
        classes, colours = len(self.data.classes), self.data.images.shape[1]
        widths, narrow = (dcgan.widths(self.size, w) for w in (WIDTH, self.task.critic_width))
        wide = self.task.condition
        conditions = torch.randn(classes, wide) if wide else torch.eye(classes)
        return (
            dcgan.Generator(NOISE, conditions, [*widths, colours], ResizeConv2d),
            dcgan.Critic(classes, [colours, *reversed(narrow)], norm=False),
        )

    def real(self, start: int, count: int) -> Tensor:
        return to_float(self.data.images[self.order[start : start + count]])

    def score(self, fake: Tensor) -> dict[str, float]:
        """Takes COUNTED images, with the classes mixed."""
        real_rows, fake_rows = self._real_rows, self._features(fake[:SCORED])
        scores = {
            "distance": metrics.fid(real_rows, fake_rows),
            "coverage": metrics.prdc(real_rows, fake_rows).coverage,
        }
        if self.task.stacked:
            with torch.no_grad():
                layers = fake.flatten(0, 1)[:, None].split(1000)
                items = torch.cat([self._classifier(x).argmax(1) for x in layers]).view(-1, 3)
            scores["missing"] = len(self.source.classes) ** 3 - len(items.unique(dim=0))
        return scores

    @cached_property
    def _real_rows(self) -> Tensor:
        return self._features(self.real(0, SCORED))

    def _features(self, images: Tensor) -> Tensor:
        return features.resnet18_64px()((images + 1) / 2)

    @cached_property
    def _classifier(self) -> nn.Module:
        """Names the item in one layer of a stack."""
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Flatten(),
            nn.Linear(self.size**2, 256),
            nn.ReLU(),
            nn.Linear(256, len(self.source.classes)),
        )
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        with torch.enable_grad():
            for batch in torch.randint(len(self.source.images), (CLASSIFIER_STEPS, 128)):
                optimizer.zero_grad()
                scores = model(to_float(self.source.images[batch]))
                F.cross_entropy(scores, self.source.labels[batch]).backward()
                optimizer.step()
        return model
