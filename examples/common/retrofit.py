"""What the patches add to every training script: options, checkpoints and two shims.

Copy this file beside the patched script. It needs nothing else from these examples.
"""

import argparse
import math
import multiprocessing
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modegan.metrics import atomic_write

WEIGHTS = {"none": 0.0, "mode-seeking": 1.0, "mmm": 2.0}
PRINT_EVERY, SAVE_EVERY = 100, 500


def finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text)


def add_loss_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--loss", choices=WEIGHTS, default="mmm")
    parser.add_argument("--weight", type=finite, help="of the loss (default: 1, or 2 for mmm)")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_loss_options(parser)
    parser.add_argument("--steps", type=int, help="stop after so many updates of the generator")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")


def weight(options: argparse.Namespace) -> float:
    return WEIGHTS[options.loss] if options.weight is None else options.weight


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class Finished(SystemExit):
    """Ends the script, with status 0, once --steps have been taken."""

    def __init__(self, progress: "Progress") -> None:
        super().__init__()
        self.progress = progress


class Progress:
    """Counts steps, prints the loss's parts, and saves those `objects` that have a state dict.

    A resumed run starts its epoch again, with new random numbers.
    """

    def __init__(self, options: argparse.Namespace, **objects: Any) -> None:
        self.options, self.objects, self.steps, self.epoch = options, objects, 0, 0
        self.saved = {name: x for name, x in objects.items() if hasattr(x, "state_dict")}
        if options.checkpoint and options.checkpoint.exists():
            state = torch.load(options.checkpoint, "cpu", weights_only=True)
            for name, x in self.saved.items():
                x.load_state_dict(state["objects"][name])
            self.steps, self.epoch = state["steps"], state["epoch"]
            seed_all(torch.initial_seed() + 1_000_003 * self.steps)
            print(f"Resumed {options.checkpoint} at step {self.steps}")
        if self._finished():
            raise Finished(self)

    def step(self, epoch: int, parts: dict[str, Tensor]) -> None:
        self.steps, self.epoch = self.steps + 1, epoch
        if parts and (self.steps % PRINT_EVERY == 1 or self._finished()):
            values = ", ".join(f"{name} {part:.3f}" for name, part in parts.items())
            print(f"MMMLoss at step {self.steps}: {values}")
        if self.options.checkpoint and (self.steps % SAVE_EVERY == 0 or self._finished()):
            objects = {name: x.state_dict() for name, x in self.saved.items()}
            with atomic_write(self.options.checkpoint) as file:
                torch.save({"steps": self.steps, "epoch": epoch, "objects": objects}, file)
        if self._finished():
            raise Finished(self)

    def _finished(self) -> bool:
        return self.options.steps is not None and self.steps >= self.options.steps


def allow_cpu(gpu: int) -> None:
    """With a negative `gpu`, code that hard-codes CUDA stays on the CPU."""
    if gpu < 0:
        torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
        torch.cuda.FloatTensor, torch.cuda.set_device = torch.FloatTensor, lambda _: None


def forked_workers(count: int) -> int:
    """The number of loader workers for a script whose workers must inherit its globals.

    Python 3.14 no longer forks them by default, and only on Linux is it safe to.
    """
    if sys.platform != "linux":
        return 0
    multiprocessing.set_start_method("fork", force=True)
    return count
