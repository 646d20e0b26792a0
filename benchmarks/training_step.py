"""Times a whole training step of ProGAN: the critic with WGAN-GP's penalty, then the generator."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import peers
import torch
from contests import Function
from run import LAYOUTS
from timing import race
from torch import Tensor, nn

import modegan

SIZES = ["8x512,512,256,128", "4x256,256,128,64,32,16"]


def progan_generator(widths: list[int]) -> nn.Sequential:
    """ProGAN's blocks: a resize-conv and a convolution, each with LeakyReLU and pixel norm."""
    norm = partial(modegan.PixelNorm, negative_slope=0.2)
    layers = [modegan.EqualizedLinear(512, 16 * widths[0]), nn.Unflatten(1, (-1, 4, 4))]
    for before, width in zip([None, *widths], widths, strict=False):
        layers += [modegan.EqualizedResizeConv2d(before, width)] if before else []
        layers += [norm(), modegan.EqualizedConv2d(width, width, 3, padding=1), norm()]
    return nn.Sequential(*layers, modegan.EqualizedConv2d(widths[-1], 3, 1))


def progan_critic(widths: list[int]) -> nn.Sequential:
    conv, relu = partial(modegan.EqualizedConv2d, padding="same"), nn.LeakyReLU(0.2)
    layers, last = [conv(3, widths[-1], 1), relu], widths[0]
    for width, after in itertools.pairwise(reversed(widths)):
        layers += [conv(width, width, 3), relu, conv(width, after, 3), relu, nn.AvgPool2d(2)]
    layers += [modegan.MinibatchStdDev(), conv(last + 1, last, 3), relu, nn.Flatten()]
    layers += [modegan.EqualizedLinear(16 * last, last), relu, modegan.EqualizedLinear(last, 1)]
    return nn.Sequential(*layers)


def trainer(
    kind: str, batch: int, widths: list[int], layout: torch.memory_format
) -> Callable[[], Tensor]:
    """Returns a step, which gives its two losses. Every kind starts from the same weights."""
    torch.manual_seed(0)
    networks = [make(widths).to(memory_format=layout) for make in (progan_generator, progan_critic)]
    optimizers = [torch.optim.Adam(n.parameters(), 1e-3, (0.0, 0.99), fused=True) for n in networks]
    side = 2 << len(widths)
    real = torch.randn(batch, 3, side, side).contiguous(memory_format=layout)
    generator, critic = networks
    penalty: Function = partial(modegan.gradient_penalty, critic)
    if kind != "modegan":
        generator, critic = (partial(peers.network, network) for network in networks)
        slope = partial(peers.slope, critic)
        if kind == "compiled":  # Through torch.func, the penalty's gradient compiles too.
            slope = torch.compile(torch.func.grad(lambda x, plain=critic: plain(x).sum()))
            generator, critic = torch.compile(generator), torch.compile(critic)
        penalty = partial(peers.gradient_penalty, slope)

    def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def step() -> Tensor:
        with torch.no_grad():
            fake = generator(torch.randn(batch, 512))
        loss = critic(fake).mean() - critic(real).mean() + 10 * penalty(real, fake)
        critic_loss = descend(optimizers[1], loss)
        networks[1].requires_grad_(False)
        generator_loss = descend(optimizers[0], -critic(generator(torch.randn(batch, 512))).mean())
        networks[1].requires_grad_(True)
        return torch.stack([critic_loss, generator_loss])

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sizes", nargs="*", default=SIZES, help="as BATCHxWIDTH,WIDTH,... from 4 px up")
    add("--peers", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    for size in args.sizes:
        batch, *widths = map(int, size.replace("x", ",").split(","))
        torch.compiler.reset()
        # Each network is compiled for several layouts and grad modes, through one Python function.
        settings = torch._dynamo.config.patch(recompile_limit=64, automatic_dynamic_shapes=False)
        with torch.device(args.device), settings:
            steps, losses = {}, []
            for kind, layout in itertools.product(["modegan", *args.peers], LAYOUTS):
                steps[f"{kind}, {layout}"] = step = trainer(kind, batch, widths, LAYOUTS[layout])
                losses.append(step())
                torch.testing.assert_close(losses[-1], losses[0], rtol=0.02, atol=0.02)
            times = race(steps, torch.device(args.device), 0, args.rounds, warm=True)
        for layout in LAYOUTS:
            ours = times[f"modegan, {layout}"]
            ratios = (f"{s / ours:6.2f}x {k}" for k, s in times.items() if "modegan" not in k)
            print(f"{size:26}{layout:14}{ours * 1e3:7.0f} ms", *ratios, flush=True)


if __name__ == "__main__":
    main()
