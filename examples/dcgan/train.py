"""Trains the DCGAN of pytorch/examples, or MSGAN's conditional one, from your own clone."""

import argparse
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import data, report, stand_in, training, upstream
from common.retrofit import Progress
from common.upstream import Upstream

HERE, SAMPLES = Path(__file__).parent, 5000
PYTORCH_EXAMPLES = Upstream(
    "dcgan/main.py",
    ("77f55b912142",),
    HERE / "pytorch-examples.patch",
    needs={"torchvision": "torchvision"},
)
MSGAN = Upstream(
    "DCGAN-Mode-Seeking/train.py",
    ("e386c252f059",),
    HERE / "msgan.patch",
    needs={"torchvision": "torchvision", "tensorboardX": "tensorboardX"},
)


def unconditional(args: argparse.Namespace, others: list[str]) -> Progress:
    script, folder = PYTORCH_EXAMPLES.patched_copy(args.repo, args.out), args.data
    if folder is None:
        folder = args.out / "plaids"
        for palette, number, image in stand_in.plaids(32, copies=16):
            stand_in.save(image, folder / palette / f"{number}.png")
    own = ["--dataset", "folder", "--dataroot", folder, "--outf", args.out]
    own += ["--manualSeed", args.seed, "--niter", args.steps, *upstream.given(args, "replace")]
    if args.width:
        own += ["--ngf", args.width, "--ndf", args.width]
    if (gpu := upstream.gpu_index(args.device)) >= 0:
        torch.cuda.set_device(gpu)
        own.append("--accel")
    progress = upstream.run(script, args, own, others)

    for name in ("netG", "netD"):
        torch.save(progress.objects[name].state_dict(), args.out / f"{name}.pth")
    noise = torch.randn(args.samples, progress.options.nz, 1, 1, device=args.device)
    with torch.no_grad():
        images = torch.cat([progress.objects["netG"].eval()(z).cpu() for z in noise.split(100)])
    save_samples(args, images, None)
    return progress


def conditional(args: argparse.Namespace, others: list[str]) -> Progress:
    script = MSGAN.patched_copy(args.repo, args.out)
    dataset = data.load(args.data, 32, least=2)
    classes = len(dataset.classes)
    pairs = TensorDataset(data.to_float(dataset.images).expand(-1, 3, -1, -1), dataset.labels)
    pairs.targets = dataset.labels
    own = ["--dataroot", args.out, "--result_dir", args.out, "--display_dir", args.out]
    own += ["--name", "msgan", "--no_display_img", "--class_num", classes, "--n_ep", args.steps]
    own += ["--gpu", upstream.gpu_index(args.device), *upstream.given(args, "replace", "width")]
    with patch("torchvision.datasets.CIFAR10", return_value=pairs):  # It reads no other data.
        progress = upstream.run(script, args, own, others)

    model, labels = progress.objects["model"], torch.arange(args.samples) % classes
    model.save(args.out / "model.pth", progress.epoch, progress.steps)
    with torch.no_grad():
        images = torch.cat([model.eval().test_forward(y).cpu() for y in labels.split(100)])
    save_samples(args, images, labels)
    save_real(args.out / "real.npz", dataset, args.samples)
    return progress


def save_samples(args: argparse.Namespace, images: Tensor, labels: Tensor | None) -> None:
    arrays = {"images": ((images + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)}
    rows = list(images[: max(len(images) // 8 * 8, 1)].split(8))
    if labels is not None:
        arrays["labels"], rows = labels, [images[labels == c] for c in labels.unique()]
    np.savez(args.out / "samples.npz", **{name: x.numpy() for name, x in arrays.items()})
    report.save_picture(args.out / "samples.png", {args.loss: rows})
    print(f"The weights, samples.npz and samples.png are in {args.out}")


def save_real(path: Path, dataset: data.Dataset, count: int) -> None:
    """The first images of each class, as the other side for `modegan score`."""
    share = -(-count // len(dataset.classes))
    real = dataset.subset([members[:share] for members in dataset.members()])
    np.savez(path, images=real.images.permute(0, 2, 3, 1).numpy(), labels=real.labels.numpy())


def main(argv: list[str] | None = None) -> Progress:
    folders = "a folder of images with a subfolder for each class (default: plaids)"
    parser = upstream.argument_parser(__doc__, 1000, "runs/dcgan", folders)
    parser.add_argument("--replace", choices=["nearest", "bilinear"], help="replace_transposed")
    parser.add_argument(
        "--samples", type=training.positive, default=SAMPLES, help="to save at the end"
    )
    args, others = parser.parse_known_args(argv)
    if args.data and not args.data.is_dir():
        raise SystemExit(f"--data {args.data} is not a folder")
    for repository, train in (PYTORCH_EXAMPLES, unconditional), (MSGAN, conditional):
        if (args.repo / repository.script).is_file():
            return train(args, others)
    scripts = f"{PYTORCH_EXAMPLES.script} or {MSGAN.script}"
    raise SystemExit(f"--repo {args.repo} has no {scripts}: is it the right clone?")


if __name__ == "__main__":
    main()
