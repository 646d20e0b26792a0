"""Times whole generators from your own clones, forward plus backward, before and after `fuse`."""

import argparse
import contextlib
import copy
import importlib
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from machine import peak_bytes
from timing import race
from torch import Tensor, nn

import modegan

Generator = tuple[nn.Module, Callable[[nn.Module], list[Tensor]]]  # A model, and how to call it.


def attngan(repo: Path, batch: int) -> Generator:
    sys.path.insert(0, str(repo / "code"))
    module = importlib.import_module("model")  # It needs easydict.
    module.cfg.CUDA = False
    module.cfg.GAN.GF_DIM, module.cfg.GAN.R_NUM = 32, 2  # As in cfg/bird_attn2.yml.
    mask = torch.zeros(batch, 18, dtype=torch.bool)
    inputs = torch.randn(batch, 100), torch.randn(batch, 256), torch.randn(batch, 256, 18), mask
    return module.G_NET(), lambda net: net(*inputs)[0]


def pytorch_gan(repo: Path, batch: int) -> Generator:
    """Runs the script up to the end of its generator. It reads sys.argv, and makes a folder."""
    script = (repo / "implementations/dcgan/dcgan.py").read_text(encoding="utf-8")
    names: dict[str, Any] = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch("sys.argv", ["dcgan.py"]),
    ):
        exec(script.partition("class Discriminator")[0], names)
    z = torch.randn(batch, 100)
    return names["Generator"](), lambda net: [net(z)]


def step(model: nn.Module, call: Callable[[nn.Module], list[Tensor]]) -> list[Tensor]:
    """Returns the images, and all gradients as one vector."""
    torch.manual_seed(0)
    images = call(model)
    grads = torch.autograd.grad(sum(x.square().mean() for x in images), list(model.parameters()))
    return [*images, torch.cat([grad.flatten() for grad in grads])]


def measure(name: str, generator: Generator, rounds: int) -> str:
    before, call = generator
    after, pairs = copy.deepcopy(before), copy.deepcopy(before)
    modegan.fuse(after)
    report = modegan.fuse(pairs, plain_convs=False)
    models = {"before": before, "after": after, "pairs": pairs}
    steps = {key: partial(step, model, call) for key, model in models.items()}
    expected = steps["before"]()
    for key in ("after", "pairs"):
        for got, want in zip(steps[key](), expected, strict=True):
            if not (got - want).norm() <= 1e-3 * want.norm():
                raise SystemExit(f"{name} changed when it was fused")

    cpu = torch.device("cpu")
    times = race(steps, cpu, seconds=10, least_rounds=rounds)
    peaks = {key: (peak_bytes(run, cpu) or 0) / 1e6 for key, run in steps.items()}
    cells = [
        name,
        len(report.changed),
        f"{times['before'] * 1e3:.0f} -> {times['after'] * 1e3:.0f} ms",
        f"{times['before'] / times['after']:.2f}x",
        f"{peaks['before']:.0f} -> {peaks['after']:.0f} MB",
        f"{times['before'] / times['pairs']:.2f}x, {peaks['pairs']:.0f} MB",
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attngan", type=Path, metavar="PATH", help="davidstap/AttnGAN")
    parser.add_argument("--pytorch-gan", type=Path, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=3, help="at least (default: 3)")
    args = parser.parse_args()
    models = [
        ("AttnGAN", attngan, args.attngan, 8),
        ("PyTorch-GAN DCGAN", pytorch_gan, args.pytorch_gan, 64),
    ]
    rows = [
        measure(f"{name}, batch {batch}", build(repo, batch), args.rounds)
        for name, build, repo, batch in models
        if repo
    ]
    if not rows:
        parser.error("name at least one clone")
    print(f"\n{torch.get_num_threads()} threads, torch {torch.__version__}, {modegan.build_info()}")
    print("| Generator | Pairs | Time | Speed-up | Peak memory | With `plain_convs=False` |")
    print("| --- " * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
