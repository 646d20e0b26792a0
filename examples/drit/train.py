"""Trains DRIT from your own clone of HsinYingLee/DRIT."""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import per_input, stand_in, upstream
from common.per_input import DRAWS, INPUTS, REAL
from common.retrofit import Progress

DRIT = upstream.Upstream(
    "src/train.py",
    ("f19f50a8fa5f",),
    Path(__file__).with_name("drit.patch"),
    needs={"torchvision": "torchvision", "tensorboardX": "tensorboardX"},
)


def write_stand_in(folder: Path) -> Path:
    for palette, number, image in stand_in.plaids(256):
        if palette in ("red", "blue"):
            domain = "trainA" if palette == "red" else "trainB"
            stand_in.save(image, folder / domain / f"{number}.png")
    return folder


def read_domain(options: argparse.Namespace, domain: str, count: int) -> Tensor:
    """Images of the test set if there is one, cropped as the repository's test.py crops them."""
    from dataset import dataset_single  # The patched copy's.

    phase = "test" if Path(options.dataroot, f"test{domain}").is_dir() else "train"
    colours = options.input_dim_a if domain == "A" else options.input_dim_b
    images = dataset_single(argparse.Namespace(**vars(options) | {"phase": phase}), domain, colours)
    images.img.sort()
    return torch.stack([images[i] for i in torch.randperm(len(images))[:count].tolist()])


@torch.no_grad()
def score(progress: Progress, args: argparse.Namespace, extract: per_input.Extract) -> None:
    """Translates from A to B. An output is faithful if it has the edges of its input."""
    torch.manual_seed(0)
    inputs = read_domain(progress.options, "A", INPUTS)
    real = read_domain(progress.options, "B", REAL)
    model, repeated = progress.objects["model"].eval(), inputs.repeat_interleave(DRAWS, 0)
    batches = repeated.split(DRAWS)
    outputs = torch.cat([model.test_forward(x.to(args.device)).cpu() for x in batches])
    faithfulness = per_input.edge_correlation(repeated, outputs)
    per_input.save_scores(args, progress.steps, extract(real), extract(outputs), faithfulness)
    per_input.save_picture(args, inputs, outputs)


def main(argv: list[str] | None = None) -> Progress:
    folders = "a folder with images in trainA and trainB (default: red and blue plaids)"
    parser = upstream.argument_parser(__doc__, 100, "runs/drit", folders)
    parser.add_argument("--replace", choices=["nearest", "bilinear"], help="replace_transposed")
    per_input.add_options(parser)
    args, others = parser.parse_known_args(argv)
    script, gpu = DRIT.patched_copy(args.repo, args.out), upstream.gpu_index(args.device)
    extract = args.features and per_input.extractor(args.features)
    root = args.data or write_stand_in(args.out / "plaids")
    for domain in (root / "trainA", root / "trainB"):
        if not domain.is_dir() or not any(domain.iterdir()):
            raise SystemExit(f"{domain} must be a folder of images")

    own = ["--dataroot", root, "--result_dir", args.out, "--display_dir", args.out]
    own += ["--name", "drit", "--gpu", gpu, *upstream.given(args, "replace", "width")]
    if gpu < 0:
        own += ["--nThreads", 0]  # Its eight workers would take the cores from the training.
    progress = upstream.run(script, args, own, others)
    progress.objects["model"].save(args.out / "model.pth", progress.epoch, progress.steps)
    if extract:
        score(progress, args, extract)
    print(f"The weights are in {args.out / 'model.pth'}")
    return progress


if __name__ == "__main__":
    main()
