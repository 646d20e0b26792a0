"""What is timed: the shapes of public GANs, fresh shapes from a seed, and tiny ones."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import peers
import torch
from torch import Tensor, nn

import modegan

Function = Callable[..., Tensor]
Contenders = tuple[nn.Module, dict[str, Function]]
OURS = "module"


@dataclass
class Contest:
    """`make` returns our layer, whose parameters all share, and the contenders.

    They take tensors of these shapes, and the first `trained` of them get gradients.
    """

    op: str
    name: str
    shapes: list[tuple[int, ...]]
    make: Callable[[], Contenders]
    trained: int = 1
    traffic: int = 0  # If memory-bound: the least bytes that move, in sizes of the first tensor.
    flops: int = 0  # Otherwise: the products'. For resize-conv, those of the taps-first form.


# Model, batch, in channels, out channels, input side. All are 3x3 kernels at twice the size.
UPSAMPLERS = [
    *[("DCGAN", 64, *s) for s in [(512, 256, 4), (256, 128, 8), (128, 64, 16), (64, 3, 32)]],
    *[("AttnGAN", 8, c, c, 2048 // c) for c in [512, 256, 128, 64]],
    *[("AttnGAN", 8, 64, 64, side) for side in [64, 128]],
    *[("DRIT", 2, *s) for s in [(272, 136, 54), (144, 72, 108)]],
    *[("StackGAN++", 8, c, c, 4096 // c) for c in [1024, 512, 256, 128, 64, 32]],
    *[("pix2pix", 4, 1024, 512, side) for side in [2, 4, 8]],
    *[("pix2pix", 4, *s) for s in [(1024, 256, 16), (512, 128, 32), (256, 64, 64), (128, 3, 128)]],
    *[("PyTorch-GAN", 64, *s) for s in [(128, 128, 8), (128, 64, 16)]],
    *[("PGAN", 16, 512, 512, side) for side in [4, 8, 16]],
    *[("PGAN", 4, c, c // 2, 16384 // c) for c in [512, 256, 128, 64]],
    ("PGAN", 2, 32, 16, 512),
]

# PGAN's activations, and the last block of its discriminator at several batch sizes.
ACTIVATIONS = [
    *[(16, 512, side) for side in [4, 8, 16, 32]],
    *[(4, c, 16384 // c) for c in [256, 128, 64]],
    (2, 32, 512),
]
LAST_BLOCKS = [(16, 512, 4), (32, 512, 4), (64, 512, 4), (128, 512, 4)]

# Conditions and image side: the two DCGANs, AttnGAN's three scales, and DRIT.
IMAGES = [(32, 32), (64, 64), (20, 64), (20, 128), (20, 256), (2, 216)]


def resize_conv(
    model: str, n: int, inputs: int, outputs: int, size: tuple[int, int], kernel: int, mode: str
) -> Contest:
    options = {"mode": mode, "padding_mode": "reflect" if model == "pix2pix" else "zeros"}

    def make() -> Contenders:
        layer = modegan.ResizeConv2d(inputs, outputs, kernel, **options)
        contenders = {"module": layer, "eager": partial(peers.resize_conv, layer)}
        if mode == "nearest":  # Bilinear upsampling has no folded form.
            contenders["folded"] = partial(peers.folded, layer)
        return layer, contenders

    name = f"{model} {n} x {inputs}->{outputs} @{size[0]}x{size[1]} {mode} {kernel}x{kernel}"
    flops = 6 * n * inputs * outputs * math.prod(size) * kernel**2
    return Contest("resize_conv", name, [(n, inputs, *size)], make, flops=flops)


def pixel_norm(tag: str, *shape: int) -> Contest:
    layer = modegan.PixelNorm(negative_slope=0.2)
    contenders = {"module": layer, "eager": peers.pixel_norm}
    return Contest("pixel_norm", f"{tag} {shape}", [shape], lambda: (layer, contenders), traffic=5)


def class_stddev(tag: str, *shape: int) -> Contest:
    def make() -> Contenders:
        layer, labels = modegan.MinibatchStdDev(), torch.randint(10, shape[:1])
        calls = {"module": layer, "eager": peers.class_stddev}
        return layer, {name: partial(call, labels=labels) for name, call in calls.items()}

    return Contest("class_stddev", f"{tag} {shape}", [shape], make, traffic=5)


def mode_seeking(tag: str, n: int, *size: int) -> Contest:
    def make() -> Contenders:
        layer = modegan.ModeSeekingLoss()
        return layer, {
            "module": lambda a, b, u, v: layer([a, b], [u, v]),
            "eager": peers.mode_seeking,
        }

    image = n, 3, *size
    shapes = [image, image, (n, 100), (n, 100)]
    return Contest("mode_seeking", f"{tag} {image}", shapes, make, 2, traffic=6)


def other_layers(tag: str, n: int, channels: int, *size: int) -> Iterator[Contest]:
    def contest(op: str, build: Callable[[], nn.Module], eager: Function, rank: int = 4) -> Contest:
        def make() -> Contenders:
            layer = build()
            labels = {"labels": torch.randint(10, (n,))} if op == "conditional_norm" else {}
            if op == "attention":
                nn.init.ones_(layer.gamma)
            calls = {"module": layer, "eager": partial(eager, layer)}
            return layer, {name: partial(call, **labels) for name, call in calls.items()}

        shape = (n, channels, *size)[:rank]
        # Attention's products have 5/8 of the channels: among pixels, and twice within each.
        flops = 6 * math.prod(shape) * 5 // 8 * (math.prod(size) + 2 * channels)
        traffic = 5 * (op == "conditional_norm")
        return Contest(op, f"{tag} {shape}", [shape], make, 1, traffic, flops * (op == "attention"))

    linear = partial(modegan.EqualizedLinear, channels, channels)
    conv = partial(modegan.EqualizedConv2d, channels, channels, 3, padding=1)
    norm = partial(modegan.ConditionalBatchNorm2d, channels, 10)
    yield contest("equalized_linear", linear, peers.linear, rank=2)
    yield contest("equalized_conv", conv, peers.conv)
    yield contest("attention", partial(modegan.SelfAttention2d, channels), peers.attention)
    yield contest("conditional_norm", norm, peers.conditional_norm)


def named(batch: int) -> Iterator[Contest]:
    for model, n, inputs, outputs, side in UPSAMPLERS:
        mode = "bilinear" if model == "pix2pix" else "nearest"
        yield resize_conv(model, n * batch, inputs, outputs, (side, side), 3, mode)
    for inputs, outputs, side in (256, 128, 8), (128, 64, 16), (64, 3, 32):
        for mode in "nearest", "bilinear":
            yield resize_conv("fabric", 16 * batch, inputs, outputs, (side, side), 5, mode)
    for n, channels, side in ACTIVATIONS:
        yield pixel_norm("PGAN", n * batch, channels, side, side)
    for n, channels, side in LAST_BLOCKS:
        yield class_stddev("PGAN", n * batch, channels, side, side)
    for n, side in IMAGES:
        yield mode_seeking("public", n, side, side)
    for n, channels, side in (32, 512, 4), (16, 128, 16), (8, 64, 32):
        yield from other_layers("SAGAN", n * batch, channels, side, side)


def fresh(seed: int, batch: int) -> Iterator[Contest]:
    """Every size is drawn evenly on a log scale, so most are odd and few images are square."""
    generator = random.Random(seed)

    def draw(*ranges: tuple[int, int], work: tuple[float, float]) -> list[int]:
        while True:
            sizes = [round(math.exp(generator.uniform(*map(math.log, r)))) for r in ranges]
            if work[0] <= math.prod(sizes) <= work[1]:
                return [sizes[0] * batch, *sizes[1:]]

    batches, channels, side = (1, 64), (3, 1024), (4, 256)
    for kernel, mode in [(3, "nearest"), (3, "bilinear"), (5, "nearest"), (5, "bilinear")] * 4:
        n, inputs, outputs, *size = draw(batches, channels, channels, side, side, work=(1e5, 1e8))
        yield resize_conv("fresh", n, inputs, outputs, tuple(size), kernel, mode)
    for _ in range(3):
        yield pixel_norm("fresh", *draw(batches, channels, side, side, work=(1e4, 1e7)))
        yield class_stddev("fresh", *draw((8, 128), channels, (4, 16), (4, 16), work=(1e4, 1e7)))
        yield mode_seeking("fresh", *draw((2, 64), (16, 256), (16, 256), work=(1e4, 2e6)))
    for _ in range(3):
        yield from other_layers(
            "fresh", *draw((2, 64), (16, 512), (4, 48), (4, 48), work=(1e5, 2e6))
        )


def tiny() -> Iterator[Contest]:
    """Nothing but the cost of a call."""
    yield resize_conv("tiny", 1, 4, 4, (4, 4), 3, "nearest")
    yield pixel_norm("tiny", 2, 4, 4, 4)
    yield class_stddev("tiny", 16, 4, 2, 2)
    yield mode_seeking("tiny", 2, 4, 4)
    yield from other_layers("tiny", 2, 8, 4, 4)


def contests(seed: int = 0, batch: int = 1) -> list[Contest]:
    """`batch` multiplies the batch sizes: a GPU needs larger ones than a CPU to be kept busy."""
    return [*named(batch), *fresh(seed, batch), *tiny()]
