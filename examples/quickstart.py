"""Trains two small GANs that collapse, each without and with MMMLoss, on one seed and budget.

The first draws points from 25 Gaussians of uneven mass, and drops modes. The second draws images of
a given class, and ignores its noise. The cure for both is the marked line in `train`.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from common import data, report, require
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import trange

import modegan
from modegan import EqualizedConv2d, EqualizedLinear, EqualizedResizeConv2d, MMMLoss, PixelNorm

NOISE = 16
Batch = tuple[Tensor, Tensor | None]  # Real samples, and their labels if they have any.


def train(
    generator: nn.Module,
    critic: nn.Module,
    next_batch: Callable[[], Batch],
    weight: float,
    steps: int,
    device: str,
    r1: float = 0.0,
    **adam: object,
) -> nn.Module:
    """An ordinary GAN loop. Returns a moving average of the generator, on the CPU."""
    generator, critic, mmm = generator.to(device), critic.to(device), MMMLoss()
    g_optimizer = torch.optim.Adam(generator.parameters(), fused=True, **adam)
    d_optimizer = torch.optim.Adam(critic.parameters(), fused=True, **adam)
    average = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.98))

    for step in (progress := trange(steps, desc=f"weight {weight:g}")):
        real, labels = (x if x is None else x.to(device) for x in next_batch())
        fake = generator(torch.randn(len(real), NOISE, device=device), labels)

        penalize = r1 > 0 and step % 4 == 0  # Lazy R1, as in StyleGAN2.
        scores = critic(real.requires_grad_(penalize), labels)
        d_loss = F.softplus(-scores).mean() + F.softplus(critic(fake.detach(), labels)).mean()
        if penalize:
            d_loss = d_loss + 4 * r1 / 2 * modegan.r1_penalty(scores, real)
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_loss = F.softplus(-critic(fake, labels)).mean()
        if weight:
            g_loss = g_loss + weight * mmm(fake, labels, real=real)  # <-- The cure.
        g_optimizer.zero_grad()
        g_loss.backward(inputs=list(generator.parameters()))
        g_optimizer.step()

        average.update_parameters(generator)
        if step % 100 == 0:
            progress.set_postfix({name: part.item() for name, part in mmm.parts.items()})
    return average.module.cpu().requires_grad_(False)


# Dropped modes. The masses are 1, 1/2, ..., 1/25, scattered over a 5 x 5 grid.

CENTRES = torch.cartesian_prod(*[torch.linspace(-4, 4, 5)] * 2)
MASSES, DEVIATION, POINTS = F.normalize(1 / (1 + torch.arange(25) * 7 % 25), 1, 0), 0.1, 5000


def real_points(count: int) -> Tensor:
    return CENTRES[torch.multinomial(MASSES, count, True)] + DEVIATION * torch.randn(count, 2)


class Perceptron(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        hidden = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        super().__init__(*hidden, nn.Linear(64, outputs))

    def forward(self, x: Tensor, labels: None = None) -> Tensor:
        return super().forward(x)


def learn_points(weight: float, steps: int, device: str) -> Tensor:
    parts = Perceptron(NOISE, 2), Perceptron(2, 1), lambda: (real_points(256), None)
    generator = train(*parts, weight, steps, device, lr=0.004, betas=(0.5, 0.99))
    return generator(torch.randn(POINTS, NOISE))


def found_modes(points: Tensor) -> Tensor:
    """Whether each mode has a quarter of its share of the points, within 3 deviations."""
    return (torch.cdist(points, CENTRES) < 3 * DEVIATION).float().mean(0) > MASSES / 4


# Ignored noise. As in text-to-image models, the condition is a vector much wider than the noise.

SIZE, CONDITION, PER_CLASS, SCORED = 32, 128, 4, 250


class Generator(nn.Module):
    def __init__(self, classes: int, colours: int) -> None:
        super().__init__()
        self.register_buffer("conditions", torch.randn(classes, CONDITION))
        self.layers = nn.Sequential(
            EqualizedLinear(CONDITION + NOISE, 128 * 4 * 4),
            nn.Unflatten(1, (128, 4, 4)),
            PixelNorm(negative_slope=0.2),
            EqualizedResizeConv2d(128, 64),
            PixelNorm(negative_slope=0.2),
            EqualizedResizeConv2d(64, 32),
            PixelNorm(negative_slope=0.2),
            EqualizedResizeConv2d(32, colours, gain=0.5),
            nn.Tanh(),
        )

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        return self.layers(torch.cat([self.conditions[labels], noise], 1))


class Critic(nn.Module):
    """DCGAN's strided convolutions, with a shared score and one for each class."""

    def __init__(self, classes: int, colours: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            EqualizedConv2d(colours, 32, 4, 2, 1),
            nn.LeakyReLU(0.2),
            EqualizedConv2d(32, 48, 4, 2, 1),
            nn.LeakyReLU(0.2),
            EqualizedConv2d(48, 96, 4, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            EqualizedLinear(96 * 4 * 4, 1 + classes, gain=1),
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        scores = self.layers(images.contiguous(memory_format=torch.channels_last))
        return scores[:, :1] + scores.gather(1, 1 + labels[:, None])


def learn_images(dataset: data.Dataset, weight: float, steps: int, device: str) -> list[Tensor]:
    """Returns a batch of images for each class."""
    # The loss measures the spread within a class, so a batch must repeat its labels.
    sampler = modegan.ClassGroupedSampler(dataset.labels, 32, PER_CLASS)
    batches = (batch for _ in range(steps) for batch in sampler)

    def next_batch() -> Batch:
        batch = next(batches)
        return data.to_float(dataset.images[batch]), dataset.labels[batch]

    classes, colours = len(dataset.classes), dataset.images.shape[1]
    parts = Generator(classes, colours), Critic(classes, colours), next_batch
    generator = train(*parts, weight, steps, device, r1=2.0, lr=0.02, betas=(0.0, 0.99))
    return [generator(torch.randn(SCORED, NOISE), torch.full([SCORED], c)) for c in range(classes)]


def image_scores(dataset: data.Dataset, real: list[Tensor], fake: list[Tensor]) -> str:
    fake = [x[: len(y)] for x, y in zip(fake, real, strict=True)]
    # A plaid has about 16 near copies among the real images, so its neighbours must reach further.
    coverage = report.coverage(real, fake, k=5 if dataset.modes is None else 20)
    text = f"diversity {report.diversity(real, fake):.2f}, coverage {coverage:.2f}"
    if dataset.modes is not None:
        found = report.modes_found(data.to_float(dataset.modes), fake)
        text += f", {found} of {dataset.modes.shape[:2].numel()} patterns"
    return text


def draw(path: Path, points: dict[str, Tensor], images: dict[str, list[Tensor]]) -> None:
    """A column for each title. Lost modes are ringed in red, and a row of images is one class."""
    from matplotlib.figure import Figure

    figure = Figure((10, 6.6), layout="constrained")
    for (above, below), title in zip(figure.subplots(2, 3).T, points, strict=True):
        found = found_modes(points[title])
        above.scatter(*points[title].T, s=3, alpha=0.4, linewidths=0)
        above.scatter(*CENTRES[~found].T, s=330, facecolors="none", edgecolors="red", linewidths=2)
        above.set(xlim=(-5, 5), ylim=(-5, 5), aspect=1, xlabel=f"{found.sum()} of 25 modes")
        above.set_title(title, fontsize=16)
        grid = report.grid([x[:6] for x in images[title][:6]])
        below.imshow(report.to_picture(grid), interpolation="nearest")
        below.set(xlabel="a row for each class", frame_on=False)
    for axes in figure.axes:
        axes.set(xticks=[], yticks=[])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a subfolder for each class, or IDX files (default: plaids)")
    add("--steps", type=int, help="of each run (default: 4000 on points, 2000 on images)")
    add("--weight", type=float, default=2.0, help="of MMMLoss (default: 2)")
    add("--out", type=Path, default="runs/quickstart", help="default: runs/quickstart")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps must be positive, got {args.steps}")
    require("matplotlib")
    args.out.mkdir(parents=True, exist_ok=True)
    dataset = data.load(args.data, SIZE, least=PER_CLASS)
    print(f"{len(dataset.images)} images in {len(dataset.classes)} classes; {modegan.build_info()}")

    # Scoring one half of the real images against the other shows what is attainable.
    torch.manual_seed(args.seed)
    halves = [m[torch.randperm(len(m))][: 2 * SCORED].tensor_split(2) for m in dataset.members()]
    real, other = ([data.to_float(dataset.images[h[side]]) for h in halves] for side in (0, 1))
    points, images = {"real": real_points(POINTS)}, {"real": other}

    for title, weight in {"without MMMLoss": 0.0, "with MMMLoss": args.weight}.items():
        torch.manual_seed(args.seed)
        points[title] = learn_points(weight, args.steps or 4000, args.device)
        torch.manual_seed(args.seed)
        images[title] = learn_images(dataset, weight, args.steps or 2000, args.device)

    for title in points:
        modes, scores = found_modes(points[title]).sum(), image_scores(dataset, real, images[title])
        print(f"{title:16} points: {modes:2} of 25 modes   images: {scores}")
    draw(args.out / "samples.png", points, images)
    print(f"The picture is in {args.out / 'samples.png'}")


if __name__ == "__main__":
    main()
