"""Times MMMLoss, forward plus backward, as a share of one training step."""

import argparse
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from timing import race
from torch import Tensor, nn

from modegan import MMMLoss

NOISE = 100


def dcgan(widths: list[int]) -> tuple[nn.Module, nn.Module]:
    generator = nn.Sequential(nn.ConvTranspose2d(NOISE, widths[0], 4, bias=False))
    critic = nn.Sequential(nn.Conv2d(widths[0], 1, 4, bias=False))
    for wide, narrow in pairwise([*widths, 3]):
        up = nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)
        generator.extend([nn.BatchNorm2d(wide), nn.ReLU(True), up])
        norm = nn.Identity() if narrow == 3 else nn.BatchNorm2d(wide)
        down = nn.Conv2d(narrow, wide, 4, 2, 1, bias=False)
        critic = nn.Sequential(down, norm, nn.LeakyReLU(0.2, True), *critic)
    return generator.append(nn.Tanh()), critic


def perceptron(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def measure(
    generator: nn.Module, critic: nn.Module, noise: Tensor, labels: Tensor | None, compiled: bool
) -> str:
    optimizers = [torch.optim.Adam(model.parameters(), 2e-4) for model in (critic, generator)]
    real = torch.randn_like(generator(noise)).tanh()
    samples = (0.5 * torch.randn_like(real)).tanh().requires_grad_()

    def step() -> None:
        fake = generator(torch.randn_like(noise))
        for optimizer, terms in zip(
            optimizers, [[(real, -1), (fake.detach(), 1)], [(fake, -1)]], strict=True
        ):
            optimizer.zero_grad()
            sum(F.softplus(sign * critic(x)).mean() for x, sign in terms).backward()
            optimizer.step()

    def call(mmm: nn.Module) -> None:
        mmm(samples, labels, real=real).backward()

    losses = {"eager": MMMLoss()}
    if compiled:
        losses["compiled"] = torch.compile(mmm := MMMLoss(), dynamic=False)
        call(mmm)  # The first call makes the memory, and would have a graph of its own.
    steps = {name: partial(call, mmm) for name, mmm in losses.items()}
    times = race({"step": step, **steps}, noise.device, 3)
    cells = [f"{name} {t * 1e3:.2f} ms ({t / times['step']:.1%})" for name, t in times.items()]
    return f"{tuple(real.shape)}: {', '.join(cells)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--compiled", action="store_true", help="also under torch.compile")
    args = parser.parse_args()
    if args.device.type != "cpu":  # A default device slows every call.
        torch.set_default_device(args.device)
    small = perceptron(256, 2), perceptron(2, 1)
    print(measure(*small, torch.randn(256, 256), None, args.compiled))
    noise, labels = torch.randn(64, NOISE, 1, 1), torch.randint(10, (64,))
    for widths in [256, 128, 64], [512, 256, 128, 64]:
        print(measure(*dcgan(widths), noise, labels, args.compiled))
