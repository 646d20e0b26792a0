"""Reads images, a batch at a time, from folders and from .npy and .npz files."""

import math
import os
import zipfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from modegan.metrics.images import MOST_PIXELS
from modegan.metrics.samples import as_labels, spans
from modegan.metrics.sides import reading

# Those that Pillow lacks are here too, so that such an image is named, and not passed over.
_SUFFIXES = "avif bmp gif heic heif jfif jp2 jpe jpeg jpg jxl pbm pgm png pnm ppm tga tif tiff webp"
_BATCH, _BATCH_BYTES = 64, 2**25


@dataclass
class Source:
    """Batches are pairs of images and labels. With `has_features`, rows stand for the images."""

    count: int
    batches: Iterator[tuple[Any, Any]]
    has_features: bool = False


def find_images(root: str | os.PathLike[str]) -> list[tuple[Path, str | None]]:
    """Lists the images at any depth, each with its class: the subfolder of root that it is in.

    Hidden files and folders, and files of other types, are passed over.
    """
    suffixes = {f".{suffix}" for suffix in _SUFFIXES.split()}

    def walk(folder: Path, label: str | None, above: set[Path]) -> Iterator[Any]:
        above = above | {folder.resolve()}
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = Path(entry)
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                yield from [(path, label)] if path.suffix.lower() in suffixes else []
            elif path.resolve() not in above:  # A link may point back up.
                yield from walk(path, label or entry.name, above)

    return list(walk(Path(root), None, set()))


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """Returns the image upright, in 8-bit RGB. Any failure is an OSError that names the file."""
    with reading(path), Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers, whose range is not known")
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white.
            return Image.fromarray(np.asarray(image) / 257 + 0.5).convert("RGB")
        return image.convert("RGBA" if "transparency" in image.info else "RGB").convert("RGB")


def is_statistics(path: Path) -> bool:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return False
    with reading(path), zipfile.ZipFile(path) as archive:
        return "modegan.npy" in archive.namelist()


def open_source(path: Path) -> Source:
    if path.is_dir():
        files = find_images(path)
        if not files:
            raise ValueError(f"{path} has no images")
        return Source(len(files), _decoded(files))
    with reading(path), _array(path) as (_, (shape, _, dtype), labels):
        if dtype.kind not in "uif" or len(shape) < 2 or 0 in shape:
            raise ValueError(f"it holds no images or features, but {dtype} of shape {shape}")
        if math.prod(sorted(shape[1:])[-2:]) > MOST_PIXELS:
            raise ValueError(f"an image may have {MOST_PIXELS:,} pixels, got shape {shape}")
        if labels is not None:
            labels = labels[:, 0] if labels.shape == (shape[0], 1) else labels
            labels = as_labels("its labels", labels, shape[0])
    return Source(shape[0], _rows(path, labels), len(shape) == 2)


def _decoded(files: list[tuple[Path, str | None]]) -> Iterator[tuple[Any, Any]]:
    threads = min(os.cpu_count() or 1, 8)

    def decode(paths: Iterator[Path], ready: deque[np.ndarray]) -> None:
        """Tops up one thread's share of a batch, which is short if the images are large."""
        room = _BATCH_BYTES // threads - sum(image.nbytes for image in ready)
        while room > 0 and len(ready) < _BATCH // threads and (path := next(paths, None)):
            ready.append(np.array(read_image(path)))
            room -= ready[-1].nbytes

    with ThreadPoolExecutor(threads) as pool:
        for label, run in groupby(files, lambda file: file[1]):
            paths, done = [path for path, _ in run], 0
            shares = [iter(paths[first::threads]) for first in range(threads)]
            queues: list[deque[np.ndarray]] = [deque() for _ in shares]
            while done < len(paths):
                list(pool.map(decode, shares, queues))
                images = []
                while queue := queues[done % threads]:  # In the files' order.
                    images.append(queue.popleft())
                    done += 1
                alike = len({image.shape for image in images}) == 1
                labels = None if label is None else [label] * len(images)
                yield (
                    np.stack(images).transpose(0, 3, 1, 2)
                    if alike
                    else [image.transpose(2, 0, 1) for image in images],
                    labels,
                )


@contextmanager
def _array(path: Path) -> Iterator[tuple[IO[bytes], Any, Any]]:
    """Yields a file at the start of the array's data, the array's header, and any labels."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        labels = None
        if path.suffix.lower() != ".npy":
            archive: Any = stack.enter_context(np.lib.npyio.NpzFile(file))
            names = archive.files
            samples: list[str] = [n for n in ("images", "features", "x", "arr_0") if n in names]
            classes = [n for n in ("labels", "y", "arr_1") if n in names]
            others = samples or [n for n in names if n not in classes]
            if not samples and len(others) != 1:
                raise ValueError(f"it needs an array named images or features, but has {names}")
            labels = archive[classes[0]] if classes else None
            file = stack.enter_context(archive.zip.open(f"{others[0]}.npy"))
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        yield file, read(file), labels


def _rows(path: Path, labels: list[Any] | None) -> Iterator[tuple[Any, Any]]:
    """Streams the array, which np.load can do only for a .npy, and only into mapped memory."""
    with reading(path), _array(path) as (file, (shape, fortran, dtype), _):
        size = math.prod(shape[1:]) * dtype.itemsize
        # Column-major samples are spread over the whole file.
        whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F") if fortran else None
        for rows in spans(shape[0], min(_BATCH, _BATCH_BYTES // size + 1)):
            count = rows.stop - rows.start
            if whole is None:
                batch = np.frombuffer(file.read(count * size), dtype).reshape(count, *shape[1:])
            else:
                batch = whole[rows]
            yield batch[:, None] if len(shape) == 3 else batch, labels and labels[rows]
