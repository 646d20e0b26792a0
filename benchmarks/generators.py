"""Times whole generators from your own clones, forward plus backward, before and after `fuse`."""

import argparse
import copy
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from machine import peak_bytes
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from attngan import shims
from common import upstream
from common.upstream import Lines
from timing import race

import modegan

Generator = tuple[nn.Module, Callable[[nn.Module], list[Tensor]]]  # A model, and how to call it.


def attngan(repo: Path, batch: int) -> Generator:
    script = upstream.find_script(repo, "code/main.py")
    additions = [
        Lines(script.name, "", "before", "imsize", "netG = __import__('model').G_NET()"),
        Lines(script.name, "", "before", "imsize", upstream.stop_after(1)),
    ]
    arguments = ["--cfg", script.parent / "cfg" / "bird_attn2.yml"]
    model = upstream.run(script, arguments, additions, shims.modernize)["netG"]
    mask = torch.zeros(batch, 18, dtype=torch.bool)
    inputs = torch.randn(batch, 100), torch.randn(batch, 256), torch.randn(batch, 256, 18), mask
    return model, lambda net: net(*inputs)[0]


def pytorch_gan(repo: Path, batch: int) -> Generator:
    script = upstream.find_script(repo, "implementations/dcgan/dcgan.py")
    stop, before = Lines(script.name, "", "after", "generator", upstream.stop_after(1)), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:  # The script makes a folder where it starts.
        os.chdir(folder)
        try:
            model = upstream.run(script, [], [stop])["generator"]
        finally:
            os.chdir(before)
    z = torch.randn(batch, 100)
    return model, lambda net: [net(z)]


def step(model: nn.Module, call: Callable[[nn.Module], list[Tensor]]) -> list[Tensor]:
    """Returns the images, and all gradients as one vector."""
    torch.manual_seed(0)
    images = call(model)
    grads = torch.autograd.grad(sum(x.square().mean() for x in images), list(model.parameters()))
    return [*images, torch.cat([grad.flatten() for grad in grads])]


def measure(name: str, generator: Generator) -> str:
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
    times = race(steps, cpu, seconds=10)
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
    parser.add_argument("--attngan", type=Path, metavar="PATH", help="either AttnGAN")
    parser.add_argument("--pytorch-gan", type=Path, metavar="PATH")
    args = parser.parse_args()
    models = [
        ("AttnGAN", attngan, args.attngan, 8),
        ("PyTorch-GAN DCGAN", pytorch_gan, args.pytorch_gan, 64),
    ]
    rows = [
        measure(f"{name}, batch {batch}", build(repo, batch))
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
