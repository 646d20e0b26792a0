"""Times MMMLoss, forward plus backward, as a share of one DCGAN training step."""

import argparse
from itertools import pairwise

import torch
import torch.nn.functional as F
from timing import race
from torch import nn

from modegan import MMMLoss

BATCH, NOISE = 64, 100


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


def measure(widths: list[int], device: torch.device) -> str:
    generator, critic = dcgan(widths)
    optimizers = [torch.optim.Adam(model.parameters(), 2e-4) for model in (critic, generator)]
    side = 4 << len(widths)
    real, labels = torch.randn(BATCH, 3, side, side).tanh(), torch.randint(10, (BATCH,))
    samples, mmm = (0.5 * torch.randn_like(real)).tanh().requires_grad_(), MMMLoss()

    def step() -> None:
        fake = generator(torch.randn(BATCH, NOISE, 1, 1))
        for optimizer, terms in zip(
            optimizers, [[(real, -1), (fake.detach(), 1)], [(fake, -1)]], strict=True
        ):
            optimizer.zero_grad()
            sum(F.softplus(sign * critic(x)).mean() for x, sign in terms).backward()
            optimizer.step()

    steps = {"step": step, "loss": lambda: mmm(samples, labels, real=real).backward()}
    whole, loss = race(steps, device, 1).values()
    return (
        f"{side} px: a step {whole * 1e3:.1f} ms, MMMLoss {loss * 1e3:.2f} ms, {loss / whole:.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    with parser.parse_args().device as device:
        print(measure([256, 128, 64], device), measure([512, 256, 128, 64], device), sep="\n")
