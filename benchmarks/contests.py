"""What is timed: the shapes of public GANs, and the PyTorch that users write for each op."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import modegan

Function = Callable[..., Tensor]


@dataclass
class Contest:
    """Contenders take the same tensors. The first `trained` of them get gradients."""

    op: str
    name: str
    shapes: list[tuple[int, ...]]
    trained: int
    contenders: dict[str, Function]
    traffic: float = 0  # If memory-bound: the least bytes that move, in sizes of the first tensor.


# Model, batch, in channels, out channels, input side. All are 3x3 kernels at twice the size.
UPSAMPLERS = [
    *[("DCGAN", 64, *s) for s in [(512, 256, 4), (256, 128, 8), (128, 64, 16), (64, 3, 32)]],
    *[
        ("AttnGAN", 8, *s)
        for s in [
            (512, 512, 4),
            (256, 256, 8),
            (128, 128, 16),
            (64, 64, 32),
            (64, 64, 64),
            (64, 64, 128),
        ]
    ],
    *[("DRIT", 2, *s) for s in [(272, 136, 54), (144, 72, 108)]],
    *[("StackGAN++", 8, c, c, 4096 // c) for c in [1024, 512, 256, 128, 64, 32]],
    *[
        ("pix2pix", 4, *s)
        for s in [
            (1024, 512, 2),
            (1024, 512, 4),
            (1024, 512, 8),
            (1024, 256, 16),
            (512, 128, 32),
            (256, 64, 64),
            (128, 3, 128),
        ]
    ],
    *[("PyTorch-GAN", 64, *s) for s in [(128, 128, 8), (128, 64, 16)]],
    *[("PGAN", 16, 512, 512, side) for side in [4, 8, 16]],
    *[("PGAN", 4, c, c // 2, 16384 // c) for c in [512, 256, 128, 64]],
    ("PGAN", 2, 32, 16, 512),
]

# PGAN's activations, and the last block of its discriminator at several batch sizes.
ACTIVATIONS = [
    (16, 512, 4),
    (16, 512, 8),
    (16, 512, 16),
    (16, 512, 32),
    (4, 256, 64),
    (4, 128, 128),
    (4, 64, 256),
    (2, 32, 512),
]
LAST_BLOCKS = [(16, 512, 4), (32, 512, 4), (64, 512, 4), (128, 512, 4)]

# Conditions and image side: the two DCGANs, AttnGAN's three scales, and DRIT.
IMAGES = [(32, 32), (64, 64), (20, 64), (20, 128), (20, 256), (2, 216)]


def stock_nearest(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(F.interpolate(x, scale_factor=2), weight, bias, padding=1)


def stock_bilinear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    up = F.interpolate(x, scale_factor=2, mode="bilinear")
    return F.conv2d(F.pad(up, (1, 1, 1, 1), "reflect"), weight, bias)


def folded(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Nearest 2x and a 3x3 kernel are one transposed convolution with a 4x4 kernel."""
    w = F.pad(weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    w = w[:, :, 1:] + w[:, :, :-1]
    return F.conv_transpose2d(x, w[..., 1:] + w[..., :-1], bias, stride=2, padding=1)


def pixel_norm(x: Tensor) -> Tensor:
    a = F.leaky_relu(x, 0.2)
    return a * torch.rsqrt(a.square().mean(1, keepdim=True) + 1e-8)


def class_stddev(x: Tensor, labels: Tensor) -> Tensor:
    members = F.one_hot(labels, 10).to(x.dtype)
    average = members.T / members.sum(0).clamp_min(1)[:, None]
    features = x.flatten(1)
    variance = average @ (features - members @ (average @ features)).square()
    spread = (variance + 1e-8).sqrt().mean(1)[labels]
    return torch.cat([x, spread.view(-1, 1, 1, 1).expand(-1, 1, *x.shape[2:])], 1)


def mode_seeking(a: Tensor, b: Tensor, z1: Tensor, z2: Tensor) -> Tensor:
    return 1 / ((a - b).abs().mean() / (z1 - z2).abs().mean() + 1e-5)


def spectral_shortfall(fake: Tensor, real: Tensor) -> Tensor:
    """The MMM loss from each side's independent differences, (differences, ...)."""
    own, data = (
        torch.linalg.eigvalsh(d @ d.T / d.shape[1])
        for d in (fake.flatten(1).float(), real.flatten(1).float())
    )
    floor = 1e-4 * data.mean()
    return ((data + floor).log() - (own + floor).log()).relu().mean() / 2


def mmm_of_pairs(a: Tensor, b: Tensor, real_a: Tensor, real_b: Tensor) -> Tensor:
    return spectral_shortfall(a - b, real_a - real_b)


def mmm_of_labels(fake: Tensor, real: Tensor, labels: Tensor, classes: int) -> Tensor:
    fake, real, same = fake.float(), real.float(), (labels[:, None] == labels).float()
    centre = torch.eye(len(labels), device=fake.device) - same / same.sum(1, keepdim=True)
    own, data = (
        torch.linalg.eigvalsh(d @ d.T / d.shape[1])[classes:]
        for d in (centre @ fake.flatten(1), centre @ real.flatten(1))
    )
    floor = 1e-4 * data.mean()
    return ((data + floor).log() - (own + floor).log()).relu().mean() / 2


def rivals(ours: Function, eager: Function) -> dict[str, Function]:
    return {"modegan": ours, "eager": eager, "compiled": torch.compile(eager, dynamic=False)}


def contests(batch_factor: int = 1) -> Iterator[Contest]:
    """A GPU needs larger batches than a CPU to be kept busy."""
    resize = modegan.functional.resize_conv2d
    for model, n, inputs, outputs, side in UPSAMPLERS:
        n *= batch_factor
        shapes = [(n, inputs, side, side), (outputs, inputs, 3, 3), (outputs,)]
        contenders = {"modegan": resize, "eager": stock_nearest, "folded": folded}
        if model == "pix2pix":  # Bilinear upsampling has no folded form.
            contenders = {
                "modegan": partial(resize, mode="bilinear", padding_mode="reflect"),
                "eager": stock_bilinear,
            }
        yield Contest(
            "resize_conv", f"{model} {n} x {inputs}->{outputs} @{side}", shapes, 3, contenders
        )

    for n, channels, side in ACTIVATIONS:
        n *= batch_factor
        contenders = rivals(modegan.PixelNorm(negative_slope=0.2), pixel_norm)
        yield Contest(
            "pixel_norm", f"{n} x {channels} @{side}", [(n, channels, side, side)], 1, contenders, 5
        )

    for n, channels, side in LAST_BLOCKS:
        n *= batch_factor
        labels = torch.randint(10, (n,))
        contenders = rivals(
            partial(modegan.MinibatchStdDev(), labels=labels), partial(class_stddev, labels=labels)
        )
        yield Contest(
            "class_stddev",
            f"{n} x {channels} @{side}",
            [(n, channels, side, side)],
            1,
            contenders,
            5,
        )

    seeking, mmm = modegan.ModeSeekingLoss(), modegan.MMMLoss()
    for n, side in IMAGES:
        name, image = f"2 x {n} @{side}", (n, 3, side, side)
        contenders = rivals(lambda a, b, z1, z2: seeking([a, b], [z1, z2]), mode_seeking)
        yield Contest("mode_seeking", name, [image, image, (n, 100), (n, 100)], 2, contenders, 6)
        contenders = rivals(lambda a, b, c, d: mmm([a, b], real=[c, d]), mmm_of_pairs)
        yield Contest("mmm_draws", name, [image] * 4, 2, contenders, 8)
        classes = min(n, 10)
        labels = torch.randperm(2 * n) % classes
        contenders = rivals(
            lambda fake, real, labels=labels: mmm(fake, labels, real=real),
            partial(mmm_of_labels, labels=labels, classes=classes),
        )
        yield Contest("mmm_labels", f"{2 * n} @{side}", [(2 * n, *image[1:])] * 2, 1, contenders, 4)
