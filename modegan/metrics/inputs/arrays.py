"""Streams the rows of .npy and .npz files. np.load would hold a whole .npz, often 10 GB."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from modegan.metrics.checks import as_labels
from modegan.metrics.files import reading
from modegan.metrics.images import MOST_PIXELS

SAMPLES, _LABELS = ("images", "features", "x", "arr_0"), ("labels", "y", "arr_1")


def describe(path: Path) -> tuple[tuple[int, ...], list[Any]]:
    """Returns the array's shape, and a label or None for each row."""
    with _opened(path) as (_, (shape, _, dtype), labels):
        if dtype.kind not in "uif" or len(shape) < 2 or 0 in shape:
            raise ValueError(f"it holds no images or features, but {dtype} of shape {shape}")
        if math.prod(sorted(shape[1:])[-2:]) > MOST_PIXELS:
            raise ValueError(f"an image may have {MOST_PIXELS:,} pixels, got shape {shape}")
        if labels is None:
            return shape, [None] * shape[0]
        labels = labels[:, 0] if labels.shape == (shape[0], 1) else labels
        return shape, as_labels("its labels", labels, shape[0])


def read_rows(path: Path, rows: list[int]) -> Iterator[np.ndarray]:
    with _opened(path) as (file, (shape, fortran, dtype), _):
        start, size = file.tell(), math.prod(shape[1:]) * dtype.itemsize
        # Column-major samples are spread over the whole file.
        whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F") if fortran else None
        for row in rows:
            if whole is None:
                file.seek(start + row * size)
            x = (
                np.frombuffer(file.read(size), dtype).reshape(shape[1:])
                if whole is None
                else whole[row]
            )
            yield x[None] if x.ndim == 2 else x


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], Any, Any]]:
    """Yields a file at the start of the array's data, the array's header, and any labels."""
    with reading(path), ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        labels = None
        if path.suffix.lower() != ".npy":
            archive: Any = stack.enter_context(np.lib.npyio.NpzFile(file))
            samples: list[str] = [name for name in SAMPLES if name in archive]
            others = samples or [name for name in archive if name not in _LABELS]
            if not samples and len(others) != 1:
                raise ValueError(f"it needs an array named images or features, got {others[:9]}")
            labels = next((archive[name] for name in _LABELS if name in archive), None)
            file = stack.enter_context(archive.zip.open(f"{others[0]}.npy"))
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        yield file, read(file), labels
