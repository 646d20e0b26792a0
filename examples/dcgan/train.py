"""Trains the DCGAN of pytorch/examples, or MSGAN's conditional one, from your own clone."""

import argparse
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import data, report, stand_in, training, upstream
from common.upstream import Lines, Variables

import modegan

SAMPLES = 5000

UNCONDITIONAL_LOSS = {
    "none": "",
    "mode-seeking": """
other = torch.randn_like(noise)
errG = errG + {weight} * modegan.ModeSeekingLoss()([fake, netG(other)], [noise, other])
""",
    "mmm": """
errG = errG + {weight} * mmm(fake, real=real_cpu)
""",
}
CONDITIONAL_LOSS = {
    "none": "self.loss_lz = 0",
    "mode-seeking": """
draws = [self.fake_image1, self.fake_image2]
self.loss_lz = {weight} * modegan.ModeSeekingLoss()(draws, [self.z_random, self.z_random2])
""",
    "mmm": """
draws = [self.fake_image1, self.fake_image2]
self.loss_lz = {weight} * self.mmm(draws, self.label, real=self.real_image)
""",
}
MODULE, CONDITIONAL_MODULE = "mmm = modegan.MMMLoss()", "self.mmm = modegan.MMMLoss()"
REPLACE = "print(modegan.replace_transposed({generator}, mode={mode!r}))"


def unconditional(script: Path, args: argparse.Namespace, options: list[str]) -> Variables:
    """pytorch/examples needs no shims."""
    loss = UNCONDITIONAL_LOSS[args.loss].format(weight=args.weight)
    additions = [
        Lines(script.name, "", "after", "errG", loss),
        Lines(script.name, "", "after", "optimizerG.step", upstream.stop_after(args.steps)),
    ]
    if args.loss == "mmm":
        additions.append(Lines(script.name, "", "after", "netG", MODULE))
    if args.replace:
        replace = REPLACE.format(generator="netG", mode=args.replace)
        additions.append(Lines(script.name, "", "before", "optimizerG", replace))
    if args.data is None:
        args.data = args.out / "plaids"
        for palette, number, image in stand_in.plaids(32, copies=16):
            stand_in.save(image, args.data / palette / f"{number}.png")
    arguments = ["--dataset", "folder", "--dataroot", args.data, "--outf", args.out]
    arguments += ["--manualSeed", args.seed, "--niter", args.steps]
    if args.width:
        arguments += ["--ngf", args.width, "--ndf", args.width]
    if (gpu := upstream.gpu_index(args.device)) is not None:
        torch.cuda.set_device(gpu)
        arguments.append("--accel")
    variables = upstream.run(script, [*arguments, *options], additions)

    for name in ("netG", "netD"):
        torch.save(variables[name].state_dict(), args.out / f"{name}.pth")
    noise = torch.randn(args.samples, variables["nz"], 1, 1, device=variables["device"])
    with torch.no_grad():
        images = torch.cat([variables["netG"].eval()(z).cpu() for z in noise.split(100)])
    save_samples(args, images, None)
    return variables


def conditional(script: Path, args: argparse.Namespace, options: list[str]) -> Variables:
    dataset = data.load(args.data, 32, least=2)
    classes = len(dataset.classes)
    loss = CONDITIONAL_LOSS[args.loss].format(weight=args.weight)
    additions = [
        Lines("model.py", "update_G", "instead of", "self.loss_lz", loss),
        Lines(script.name, "main", "after", "model.update_G", upstream.stop_after(args.steps)),
    ]
    if args.loss == "mmm":
        additions.append(Lines("model.py", "__init__", "after", "self.G", CONDITIONAL_MODULE))
    if args.replace:
        replace = REPLACE.format(generator="self.G", mode=args.replace)
        additions.append(Lines("model.py", "__init__", "after", "self.G", replace))
    if args.width:
        width = f"networks.{{}}.__init__.__defaults__ = ({args.width},)"
        code = "\n".join(map(width.format, ["generator", "discriminator"]))
        additions.append(Lines("model.py", "__init__", "before", "self.G", code))

    images = data.to_float(dataset.images).expand(-1, 3, -1, -1)
    pairs, loader = (
        torch.utils.data.TensorDataset(images, dataset.labels),
        torch.utils.data.DataLoader,
    )

    def batches(_: object, batch_size: int, **options: object) -> torch.utils.data.DataLoader:
        if batch_size > classes:
            return loader(pairs, batch_size, **options)
        # A shuffled batch might not repeat any label, which MMMLoss needs.
        return loader(pairs, batch_sampler=modegan.ClassGroupedSampler(dataset.labels, batch_size))

    arguments = ["--dataroot", args.out, "--result_dir", args.out, "--display_dir", args.out]
    arguments += ["--name", "msgan", "--no_display_img", "--class_num", classes]
    arguments += ["--n_ep", args.steps, "--gpu", upstream.gpu_index(args.device) or 0]
    upstream.seed_all(args.seed)
    with (
        upstream.cuda_calls_on(args.device),
        # The script would download CIFAR-10.
        patch("torchvision.datasets.CIFAR10"),
        patch("torch.utils.data.DataLoader", batches),
    ):
        variables = upstream.run(script, [*arguments, *options], additions)
        model = variables["model"]
        model.save(args.out / "model.pth", variables["ep"], variables["total_it"] + 1)
        labels = torch.arange(args.samples) % classes
        with torch.no_grad():
            images = torch.cat([model.eval().test_forward(y).cpu() for y in labels.split(100)])
    save_samples(args, images, labels)
    save_real(args.out / "real.npz", dataset, args.samples)
    return variables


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
    classes = len(dataset.classes)
    members = [(dataset.labels == c).nonzero()[: -(-count // classes), 0] for c in range(classes)]
    images, labels = (x[torch.cat(members)] for x in (dataset.images, dataset.labels))
    np.savez(path, images=images.permute(0, 2, 3, 1).numpy(), labels=labels.numpy())


def main(argv: list[str] | None = None) -> Variables:
    folders = "a folder of images with a subfolder for each class (default: plaids)"
    parser = upstream.argument_parser(__doc__, 1000, "runs/dcgan", folders)
    parser.add_argument("--replace", choices=["nearest", "bilinear"], help="replace_transposed")
    parser.add_argument("--width", type=training.positive, help="of both networks")
    parser.add_argument(
        "--samples", type=training.positive, default=SAMPLES, help="to save at the end"
    )
    args, options = parser.parse_known_args(argv)
    args.weight = upstream.weight(args)
    script = upstream.find_script(args.repo, "dcgan/main.py", "DCGAN-Mode-Seeking/train.py")
    if args.data and not args.data.is_dir():
        raise SystemExit(f"--data {args.data} is not a folder")
    args.out.mkdir(parents=True, exist_ok=True)
    return (unconditional if script.name == "main.py" else conditional)(script, args, options)


if __name__ == "__main__":
    main()
