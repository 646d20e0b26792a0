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


def layers_alone(pairs: list[nn.Module], inputs: list[Tensor]) -> Callable[[], None]:
    with torch.no_grad():
        grads = [torch.randn_like(pair(x)) for pair, x in zip(pairs, inputs, strict=True)]

    def run() -> None:
        for pair, x, grad in zip(pairs, inputs, grads, strict=True):
            torch.autograd.grad(pair(x), [x, *pair.parameters()], grad)

    return run


def measure(name: str, generator: Generator) -> str:
    before, call = generator
    after, plain = copy.deepcopy(before), copy.deepcopy(before)
    modegan.fuse(plain, plain_convs=True)
    chains = [entry.layers for entry in modegan.fuse(after).changed]
    inputs: list[Tensor] = []
    hooks = [
        before.get_submodule(chain[0]).register_forward_pre_hook(
            lambda _, args: inputs.append(args[0].detach().requires_grad_())
        )
        for chain in chains
    ]
    expected = step(before, call)
    for model in (after, plain):
        for got, want in zip(step(model, call), expected, strict=True):
            if not (got - want).norm() <= 1e-3 * want.norm():
                raise SystemExit(f"{name} changed when it was fused")
    for hook in hooks:
        hook.remove()

    steps = {"plain": partial(step, plain, call)}
    for key, model in {"before": before, "after": after}.items():
        pairs = [nn.Sequential(*map(model.get_submodule, chain)) for chain in chains]
        steps |= {key: partial(step, model, call), f"{key} alone": layers_alone(pairs, inputs)}
    cpu = torch.device("cpu")
    times = race(steps, cpu, seconds=10)
    peaks = {key: (peak_bytes(steps[key], cpu) or 0) / 1e6 for key in ("before", "after", "plain")}
    cells = [
        name,
        len(chains),
        f"{times['before'] * 1e3:.0f} -> {times['after'] * 1e3:.0f} ms",
        f"{times['before'] / times['after']:.2f}x",
        f"{times['before alone'] / times['before']:.0%}",
        f"{times['before alone'] / times['after alone']:.1f}x",
        f"{peaks['before']:.0f} -> {peaks['after']:.0f} MB",
        f"{times['before'] / times['plain']:.2f}x, {peaks['plain']:.0f} MB",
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
    print("| Generator | Pairs | Time | Speed-up | Time in pairs | Their speed-up |", end=" ")
    print("Peak memory | With `plain_convs` |")
    print("| --- " * 8 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
