"""The command line and the training loop of a conditional GAN."""

import argparse
from collections.abc import Callable
from itertools import chain, repeat
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import trange

from common.data import Dataset, to_float
from modegan import ClassGroupedSampler, r1_penalty

BATCH_SIZE, PER_CLASS = 32, 4
R1_GAMMA, R1_EVERY = 2.0, 4


def argument_parser(description: str, steps: int, out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    data = "a folder of images with a subfolder for each class, or of IDX files (default: plaids)"
    parser.add_argument("--data", type=Path, metavar="PATH", help=data)
    parser.add_argument(
        "--steps", type=positive, default=steps, metavar="N", help=f"default: {steps}"
    )
    parser.add_argument("--out", type=Path, default=out, metavar="DIR", help=f"default: {out}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def train(
    generator: nn.Module,
    critic: nn.Module,
    data: Dataset,
    steps: int,
    title: str,
    extra_loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    learning_rate: float = 0.02,
) -> nn.Module:
    """Trains generator(labels) against critic(images, labels) as StyleGAN is trained.

    The loss is the non-saturating one, with R1 on every fourth step. extra_loss(fake, labels, real)
    is added to the generator's. Returns the generator's moving average.
    """
    device = next(generator.parameters()).device
    batches = chain.from_iterable(repeat(ClassGroupedSampler(data.labels, BATCH_SIZE, PER_CLASS)))
    average = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.98))
    g_optimizer, d_optimizer = (
        torch.optim.Adam(model.parameters(), learning_rate, betas=(0.0, 0.99), fused=True)
        for model in (generator, critic)
    )
    for step, batch in zip(trange(steps, desc=title), batches, strict=False):
        real, labels = to_float(data.images[batch].to(device)), data.labels[batch].to(device)
        fake = generator(labels)

        critic.requires_grad_(True)
        scores = critic(real.requires_grad_(step % R1_EVERY == 0), labels)
        loss = F.softplus(-scores).mean() + F.softplus(critic(fake.detach(), labels)).mean()
        if real.requires_grad:
            loss = loss + R1_EVERY * R1_GAMMA / 2 * r1_penalty(scores, real)
        descend(d_optimizer, loss)

        critic.requires_grad_(False)
        loss = F.softplus(-critic(fake, labels)).mean()
        descend(g_optimizer, loss + extra_loss(fake, labels, real) if extra_loss else loss)
        average.update_parameters(generator)
    return average.module.eval()


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
