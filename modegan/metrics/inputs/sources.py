"""One interface to folders, zip files and arrays: labels up front, then batches."""

import io
import os
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modegan.metrics.classes import stratified
from modegan.metrics.files import reading
from modegan.metrics.inputs import arrays, folders
from modegan.metrics.inputs.image_files import decode, read_image
from modegan.metrics.numerics import spans

_BATCH, _BATCH_BYTES = 64, 2**25


@dataclass
class Source:
    """`read` yields the images at rising places. With `has_features`, rows stand for images."""

    labels: list[Any]
    read: Callable[[list[int]], Iterator[np.ndarray]]
    has_features: bool = False

    def sample(self, most: int | None, seed: int) -> list[int]:
        """The places of at most so many images, with each class in proportion."""
        count = len(self.labels)
        order = np.random.RandomState(seed).permutation(count)
        return stratified(self.labels, order, min(most or count, count)).nonzero()[0].tolist()

    def batches(self, places: list[int]) -> Iterator[tuple[Any, Any]]:
        """Yields images with their labels or None. Images of mixed sizes come as a list."""
        images, labels = [], [self.labels[place] for place in places]
        for end, image in enumerate(self.read(places), 1):
            images.append(image)
            full = len(images) == _BATCH or sum(x.nbytes for x in images) >= _BATCH_BYTES
            unlabelled = labels[end - 1] is None
            if full or end == len(labels) or unlabelled != (labels[end] is None):
                batch = np.stack(images) if len({x.shape for x in images}) == 1 else images
                yield batch, None if unlabelled else labels[end - len(images) : end]
                images = []


def contents(path: Path) -> set[str]:
    """The names of an .npz file's arrays, and "samples" unless it has statistics alone."""
    if path.is_dir() or path.suffix.lower() in (".npy", ".zip"):
        return {"samples"}
    with reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        names = set(archive)
    statistics = "modegan" in names or ("mu" in names and names.isdisjoint(arrays.SAMPLES))
    return names if statistics else names | {"samples"}


def open_source(path: Path) -> Source:
    files: list[tuple[Any, str | None]]
    if path.is_dir():
        files, load = folders.find_images(path), read_image
    elif path.suffix.lower() == ".zip":
        with reading(path):
            archive = zipfile.ZipFile(path)
            files = folders.label_images(sorted(archive.namelist()), archive.read)

        def load(path: Any) -> Any:
            with reading(f"{path} in {archive.filename}"):
                return decode(io.BytesIO(archive.read(path)))
    else:
        shape, labels = arrays.describe(path)
        return Source(labels, partial(arrays.read_rows, path), len(shape) == 2)
    if not files:
        raise ValueError(f"{path} has no images")

    def read(places: list[int]) -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(threads := min(os.cpu_count() or 1, 8)) as pool:
            for span in spans(len(places), threads):
                for image in pool.map(load, [files[place][0] for place in places[span]]):
                    yield np.asarray(image).transpose(2, 0, 1)

    return Source([label for _, label in files], read)
