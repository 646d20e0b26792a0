"""Trains one conditional GAN twice, without and with MMMLoss, on the same seed and budget."""

import torch
from common import data, report, training
from common.gan import GAN, Terms, logistic
from common.loop import Loop
from torch import Tensor, nn
from tqdm import tqdm

from modegan import (
    EqualizedConv2d,
    EqualizedLinear,
    EqualizedResizeConv2d,
    MMMLoss,
    PixelNorm,
    build_info,
    r1_penalty,
)

SIZE, CONDITION, NOISE = 32, 128, 16
R1_GAMMA, R1_EVERY = 2.0, 4
SCORED = 250  # Images of each class that are scored, at most.


class Generator(nn.Module):
    """As in text-to-image models, the condition is a fixed vector much wider than the noise."""

    def __init__(self, classes: int, channels: int) -> None:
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
            EqualizedResizeConv2d(32, channels, gain=0.5),
            nn.Tanh(),
        )

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        return self.layers(torch.cat([self.conditions[labels], noise], 1))


class Critic(nn.Module):
    """DCGAN's strided convolutions, with one score for each class."""

    def __init__(self, classes: int, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            EqualizedConv2d(channels, 32, 4, 2, 1),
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


class Quickstart(GAN):
    """Trained as StyleGAN is: the non-saturating loss, with R1 on every fourth step."""

    noise, per_class = NOISE, 4
    rates, betas = (0.02, 0.02), (0.0, 0.99)

    def __init__(self, classes: int, channels: int, weight: float) -> None:
        super().__init__(Generator(classes, channels), Critic(classes, channels))
        self.mmm, self.weight = MMMLoss(), weight

    def critic_loss(self, real: Tensor, fake: Tensor, labels: Tensor) -> Terms:
        scores = self.critic(real.requires_grad_(self.step % R1_EVERY == 0), labels)
        terms = {"critic": logistic(scores, self.critic(fake, labels))}
        if real.requires_grad:
            terms["r1"] = R1_EVERY * R1_GAMMA / 2 * r1_penalty(scores, real)
        return terms

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        terms = super().generator_loss(real, fake, labels, noise)
        if self.weight:
            terms["mmm"] = self.weight * self.mmm(fake, labels, real=real)
        return terms


def main() -> None:
    parser = training.argument_parser(__doc__, steps=2400, out="runs/quickstart")
    parser.add_argument("--weight", type=float, default=2.0, help="of MMMLoss (default: 2)")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    dataset = data.load(args.data, SIZE, least=Quickstart.per_class)
    classes, channels = len(dataset.classes), dataset.images.shape[1]
    print(f"{len(dataset.images)} images in {classes} classes; {build_info()}")

    torch.manual_seed(args.seed)
    members = [(dataset.labels == c).nonzero()[:, 0] for c in range(classes)]
    members = [m[torch.randperm(len(m))] for m in members]
    halves = [m[: 2 * SCORED].tensor_split(2) for m in members]
    real, other = ([data.to_float(dataset.images[h[side]]) for h in halves] for side in (0, 1))
    samples = {"real": other}  # Scoring one half against the other shows what is attainable.

    for title, weight in [("without MMMLoss", 0.0), ("with MMMLoss", args.weight)]:
        torch.manual_seed(args.seed)
        gan = Quickstart(classes, channels, weight)
        for _ in tqdm(
            Loop(gan, dataset, args.seed, args.device).run(args.steps), title, args.steps
        ):
            pass
        samples[title] = [
            x[: len(y)] for x, y in zip(gan.sample(range(classes), SCORED), other, strict=True)
        ]

    modes = None if dataset.modes is None else data.to_float(dataset.modes)
    report.print_table(real, samples, modes)
    report.save_picture(args.out / "samples.png", samples)
    print(f"\nThe picture is in {args.out / 'samples.png'}")


if __name__ == "__main__":
    main()
