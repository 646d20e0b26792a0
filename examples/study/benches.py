"""A task with its data at hand, and its scores."""

from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from common import data, features, report
from common.data import Dataset, to_float
from matplotlib.figure import Figure
from study.tasks import Images, Points
from torch import Tensor, nn

from modegan import metrics

SAMPLES, CLASSIFIER_STEPS = 100_000, 1500  # Points or stacks to train on.
SCORED, COUNTED = 2000, 26_000  # Images for the distances and the coverage, and for the modes.
JUDGES = {"resnet": features.resnet18_64px, "dinov2": features.dinov2_56px}
Scores = dict[str, float]


def divergence(counts: Tensor, masses: Tensor) -> float:
    """KL of the counts' shares from the masses'. With no counts, it is the most that it can be."""
    shares, wanted = counts / counts.sum(), masses / masses.sum()
    return float(shares.xlogy(shares / wanted).sum() if counts.any() else -wanted.min().log())


class PointBench:
    count = 2500

    def __init__(self, task: Points) -> None:
        self.task, random = task, torch.Generator().manual_seed(0)
        modes = torch.multinomial(task.masses, SAMPLES, True, generator=random)
        points = task.centres[modes] + task.deviation * torch.randn(SAMPLES, 2, generator=random)
        self.data = Dataset(points, 0 * modes, ["points"])

    def perfect(self) -> Tensor:
        return self.data.images[: self.count]

    def score(self, fake: Tensor) -> Scores:
        """A sample is good within 3 deviations of its nearest centre, and only good ones count."""
        distances, modes = torch.cdist(fake.double(), self.task.centres.double()).min(1)
        good = distances < 3 * self.task.deviation
        counts = modes[good].bincount(minlength=len(self.task.centres))
        return {
            "modes": int(counts.count_nonzero()),
            "kl": divergence(counts, self.task.masses),
            "good": float(good.float().mean()),
        }

    def draw(self, path: Path, fake: Tensor) -> None:
        figure = Figure((4, 4))
        axes = figure.add_subplot(aspect=1)
        axes.scatter(*self.task.centres.T, 60, "lightgrey")
        axes.scatter(*fake.T, 1)
        figure.savefig(path)


class ImageBench:
    def __init__(self, task: Images, path: Path, device: str) -> None:
        self.task, self.device, random = task, device, torch.Generator().manual_seed(0)
        self.source = self.data = data.load(path, task.size, least=4)
        self.count = COUNTED if task.stacked else SCORED
        if task.stacked:
            picks = torch.randint(len(self.source.images), (SAMPLES, 3), generator=random)
            self.data = Dataset(self.source.images[picks, 0], picks[:, 0] * 0, ["stack"])
        self.order = torch.randperm(len(self.data.images), generator=random)
        self.real_rows = self._features(to_float(self.data.images[self.order[:SCORED]]))

    def perfect(self) -> Tensor:
        """Real images other than those that samples are scored against."""
        return to_float(self.data.images[self.order[-self.count :]])

    def score(self, fake: Tensor) -> Scores:
        real, rows = self.real_rows, self._features(fake[:SCORED])
        scores = {judge: metrics.fid(real[judge], rows[judge]) for judge in JUDGES}
        scores["coverage"] = metrics.prdc(real["resnet"], rows["resnet"]).coverage
        if self.task.stacked:
            with torch.no_grad():
                layers = fake.flatten(0, 1)[:, None].to(self.device).split(500)
                digits = (
                    torch.cat([self._classifier(x).argmax(1) for x in layers]).view(-1, 3).cpu()
                )
            base = len(self.source.classes)
            counts = (digits @ base ** torch.arange(3)).bincount(minlength=base**3)
            scores["modes"] = int(counts.count_nonzero())
            scores["kl"] = divergence(counts, torch.ones(base**3))
        return scores

    def draw(self, path: Path, fake: Tensor) -> None:
        rows = max(len(self.data.classes), 10)
        report.save_picture(path, {path.stem: [fake[row::rows] for row in range(rows)]})

    def _features(self, images: Tensor) -> dict[str, Tensor]:
        images = (images.to(self.device) + 1) / 2
        return {judge: make(self.device)(images) for judge, make in JUDGES.items()}

    @cached_property
    def _classifier(self) -> nn.Module:
        """Names the digit in one layer of a stack."""
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(2 * self.task.size**2, 128), nn.ReLU()),
            nn.Linear(128, len(self.source.classes)),
        ).to(self.device)
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        with torch.enable_grad():
            for batch in torch.randint(len(self.source.images), (CLASSIFIER_STEPS, 128)):
                optimizer.zero_grad()
                scores = model(to_float(self.source.images[batch, :1].to(self.device)))
                F.cross_entropy(scores, self.source.labels[batch].to(self.device)).backward()
                optimizer.step()
        return model
