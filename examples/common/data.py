"""Labelled images: woven plaids, a folder with a subfolder for each class, or IDX files."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch import Tensor
from tqdm import tqdm

from modegan import metrics

# A sett is the order of a plaid's three colours across one repeat, two threads to a digit.
SETTS = ["00001111", "00220011", "01111102", "22220000"]
PALETTES = {
    "red": [(176, 32, 40), (24, 40, 56), (240, 220, 170)],
    "green": [(28, 104, 64), (216, 184, 64), (20, 28, 72)],
    "blue": [(40, 72, 160), (236, 236, 228), (200, 56, 48)],
    "camel": [(204, 164, 112), (32, 28, 28), (168, 40, 48)],
    "heather": [(128, 72, 144), (168, 200, 168), (40, 32, 56)],
    "teal": [(24, 136, 144), (244, 140, 56), (240, 236, 220)],
}


@dataclass
class Dataset:
    images: Tensor  # uint8, (N, channels, size, size), or points as floats
    labels: Tensor  # Indices into `classes`.
    classes: list[str]
    modes: Tensor | None = None  # If they can be counted: (classes, modes, channels, size, size)

    def counts(self) -> Tensor:
        return self.labels.bincount(minlength=len(self.classes))

    def members(self) -> list[Tensor]:
        """The indices of each class's images."""
        return [(self.labels == c).nonzero()[:, 0] for c in range(len(self.classes))]

    def subset(self, indices: list[Tensor]) -> "Dataset":
        """Takes a tensor of indices for each of the first classes."""
        chosen = torch.cat(indices)
        return Dataset(self.images[chosen], self.labels[chosen], self.classes[: len(indices)])


def to_float(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 127.5 - 1


def load(path: Path | None, size: int, least: int = 1, keep: list[int] | None = None) -> Dataset:
    """Reads `path`, or weaves plaids. Every class must have `least` images.

    `keep` has a count for each class, in order. Classes with no count are left out.
    """
    if path is None:
        dataset = plaids(size)
    elif not path.is_dir():
        raise SystemExit(f"--data {path} is not a folder")
    elif any(path.glob("train-images*idx3-ubyte*")):
        dataset = idx_files(path, size)
    else:
        dataset = class_folders(path, size)
    return limit(dataset, least, keep)


def limit(dataset: Dataset, least: int, keep: list[int] | None = None) -> Dataset:
    if keep:
        dataset = first_of_each(dataset, keep)
    for name, count in zip(dataset.classes, dataset.counts().tolist(), strict=True):
        if count < least:
            raise SystemExit(f"class {name!r} has {count} images, and needs {least} or more")
    return dataset


def first_of_each(dataset: Dataset, counts: list[int]) -> Dataset:
    have = dataset.counts().tolist()
    if len(counts) > len(have) or any(n > most for n, most in zip(counts, have, strict=False)):
        raise SystemExit(f"cannot keep {counts} images of classes that have {have}")
    return dataset.subset([m[:n] for m, n in zip(dataset.members(), counts, strict=False)])


def named_classes(dataset: Dataset, names: list[str]) -> Dataset:
    if len(set(names) & set(dataset.classes)) < len(names):
        raise SystemExit(f"--classes takes different names from {dataset.classes}, got {names}")
    members = [dataset.members()[dataset.classes.index(name)] for name in names]
    labels = torch.repeat_interleave(torch.tensor([len(m) for m in members]))
    return Dataset(dataset.images[torch.cat(members)], labels, names)


def split(dataset: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """Holds out a random `share` of each class, the same in every run, and returns it second."""
    random = torch.Generator().manual_seed(0)
    members = [m[torch.randperm(len(m), generator=random)] for m in dataset.members()]
    held, kept = zip(*(m.tensor_split([round(share * len(m))]) for m in members), strict=True)
    return dataset.subset(kept), dataset.subset(held)


def tiles(dataset: Dataset, n: int) -> Dataset:
    """Cuts each image into n x n. The first tiles of all images come before any second one."""
    images = [tile for row in dataset.images.chunk(n, 2) for tile in row.chunk(n, 3)]
    return Dataset(torch.cat(images), dataset.labels.repeat(n * n), dataset.classes)


def plaids(size: int, copies: int = 32) -> Dataset:
    """A class is a palette. Its 16 modes pair a sett for the warp with a sett for the weft."""
    thread = torch.arange(size)
    setts = torch.tensor([[int(digit) for digit in sett] for sett in SETTS])[:, thread // 2 % 8]
    yarn = torch.tensor(list(PALETTES.values()), dtype=torch.float32)[:, setts].transpose(2, 3)
    warp, weft = yarn[:, :, None, :, None, :], yarn[:, None, :, :, :, None]
    twill = 0.4 + 0.2 * ((thread[:, None] + thread) // 2 % 2)  # How much of the warp shows.
    modes = (twill * warp + (1 - twill) * weft).flatten(1, 2)
    images = modes.flatten(0, 1).repeat_interleave(copies, 0)
    generator = torch.Generator().manual_seed(0)
    light = 1 + 0.04 * torch.randn(len(images), 1, 1, 1, generator=generator)
    images = images * light + 4 * torch.randn(images.shape, generator=generator)
    labels = torch.arange(len(modes)).repeat_interleave(len(images) // len(modes))
    return Dataset(images.clamp(0, 255).byte(), labels, list(PALETTES), modes.byte())


def idx_files(folder: Path, size: int) -> Dataset:
    """Reads the training set of MNIST or Fashion-MNIST, packed with gzip or not."""

    def read(pattern: str, rank: int) -> Tensor:
        path = min((p for p in folder.glob(pattern) if p.is_file()), default=folder / pattern)
        try:
            raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            shape = np.frombuffer(raw, ">u4", rank, offset=4)
            return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + 4 * rank).reshape(shape))
        except (OSError, EOFError, ValueError) as error:
            raise SystemExit(f"cannot read {path}: {error}") from None

    images, labels = read("train-images*idx3-ubyte*", 3), read("train-labels*idx1-ubyte*", 1)
    if len(images) != len(labels):
        raise SystemExit(f"{folder} has {len(images)} images but {len(labels)} labels")
    classes, labels = labels.unique(return_inverse=True)
    images = F.interpolate(images[:, None], size, mode="bilinear", antialias=True)
    return Dataset(images, labels, [str(c) for c in classes.tolist()])


def class_folders(root: Path, size: int) -> Dataset:
    """Crops images to their central square."""
    files = [(path, label) for path, label in metrics.find_images(root) if label is not None]
    if not files:
        raise SystemExit(f"--data {root} has no subfolder with images: it needs one for each class")
    classes, labels = np.unique([label for _, label in files], return_inverse=True)
    try:
        images = [
            np.asarray(ImageOps.fit(metrics.read_image(path), (size, size)))
            for path, _ in tqdm(files, "reading", leave=False)
        ]
    except OSError as error:
        raise SystemExit(error) from None
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return Dataset(pixels, torch.tensor(labels), classes.tolist())
