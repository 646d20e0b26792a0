"""The command line of a training run, which resumes from the checkpoint in its folder."""

import argparse
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from common import checkpoint, data, features, require
from common.gan import GAN
from common.loop import Loop

# These may change when a run resumes. The other options are the model's.
RUN_OPTIONS = ("data", "steps", "out", "seed", "device", "amp", "every", "features", "scored")
Final = Callable[[GAN, data.Dataset], dict[str, dict[str, float]]]  # Scores for each class.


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


def share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise ValueError(text)
    return float(text)


def require_scoring(name: str) -> None:
    require("matplotlib", "torchmetrics", *([] if name == "pixels" else ["timm"]))


def main(model: type[GAN], description: str, steps: int, final: Final | None = None) -> None:
    """Trains model(classes, colours, options), whose options `model.add_options` declares.

    `final` adds scores that are too slow to take at every checkpoint.
    """
    name = model.__name__
    parser = argument_parser(description, steps, f"runs/{name.lower()}")
    add = parser.add_argument
    add("--amp", choices=["bfloat16", "float16"], help="mixed precision")
    add("--every", type=positive, default=500, metavar="N", help="steps between checkpoints")
    add("--features", default="pixels", help=f"as in modegan score, or {features.NAME}")
    add("--scored", type=positive, default=200, metavar="N", help="images of each class")
    add("--classes", dest="names", nargs="+", metavar="NAME", help="default: all")
    add("--held-out", type=share, default=0.0, metavar="SHARE", help="of images, only for scoring")
    add("--tiles", type=positive, default=1, metavar="N", help="cut each image into N x N")
    add("--keep", type=positive, nargs="+", metavar="N", help="use so many images of each class")
    model.add_options(parser.add_argument_group("the model"))
    args = parser.parse_args()
    options = {key: value for key, value in vars(args).items() if key not in RUN_OPTIONS}

    require_scoring(args.features)
    least = model(1, 3, args).per_class  # Names a bad option before the images are read.
    dataset, held_out = _datasets(args, least)
    settings = {
        "model": name,
        "classes": dataset.classes,
        "colours": dataset.images.shape[1],
        "images": _checksum(dataset),
        "seed": args.seed,
        **options,
    }
    torch.manual_seed(args.seed)
    gan = build(model, settings)
    with _ranks(torch.device(args.device)) as device:
        loop = Loop(gan, dataset, args.seed, device, args.amp and getattr(torch, args.amp))
        _train(loop, held_out, settings, args, final)


def _datasets(args: argparse.Namespace, least: int) -> tuple[data.Dataset, data.Dataset | None]:
    """Images are held out before they are cut, so the two sets share no photograph."""
    dataset, held_out = data.load(args.data, args.size * args.tiles), None
    if args.names:
        dataset = data.named_classes(dataset, args.names)
    if args.held_out:
        dataset, held_out = data.split(dataset, args.held_out)
        held_out = data.limit(data.tiles(held_out, args.tiles), 2)
    return data.limit(data.tiles(dataset, args.tiles), least, args.keep), held_out


def build(model: type[GAN], settings: dict[str, Any]) -> GAN:
    return model(len(settings["classes"]), settings["colours"], argparse.Namespace(**settings))


def _train(
    loop: Loop,
    held_out: data.Dataset | None,
    settings: dict[str, Any],
    args: argparse.Namespace,
    final: Final | None,
) -> None:
    from common.monitor import Monitor  # It is slow to import, and the other examples need none.

    path = args.out / "checkpoint.pt"
    if path.exists():
        state = checkpoint.load(path)
        checkpoint.check_settings(path, state["settings"], settings)
        loop.load_state_dict(state)
    if loop.rank:
        for _ in loop.run(args.steps):
            pass
        return
    monitor = Monitor(loop, held_out, args.out, args.features, args.scored)
    title, start = settings["model"], loop.gan.step
    for step in tqdm(loop.run(args.steps), title, max(args.steps, start), initial=start):
        if step % args.every == 0 or step == args.steps:
            checkpoint.save(path, settings, loop.state_dict())
            monitor.update()
    if start >= args.steps:
        print(f"{path} is already at step {start}")
        if not monitor.is_current():
            monitor.update()
    if final and "final" not in monitor.rows[-1]:
        monitor.conclude(final(loop.gan, loop.data))
    print(monitor.table())


def _checksum(dataset: data.Dataset) -> str:
    checksum = zlib.crc32(dataset.labels.contiguous().numpy())
    for images in dataset.images.split(64):
        checksum = zlib.crc32(images.contiguous().numpy(), checksum)
    return f"{len(dataset.images)} with checksum {checksum:08x}"


@contextmanager
def _ranks(device: torch.device) -> Iterator[torch.device]:
    """Joins the other processes that torchrun has started, and yields this one's device."""
    launched = dist.is_available() and dist.is_torchelastic_launched()
    if device.type == "cuda":
        index = int(os.environ["LOCAL_RANK"]) if launched else device.index or 0
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if launched:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device
    if launched:
        dist.destroy_process_group()
