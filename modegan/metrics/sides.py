"""One side of a comparison, real or generated, and the file that stores it."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from modegan.metrics.samples import keys

FORMAT, VERSION = "modegan statistics", 1


@dataclass
class Side:
    """`pictures` are JPEGs under `samples.keys` of their features."""

    features: Tensor
    labels: list[str | None]
    pictures: dict[float, bytes] = field(default_factory=dict)
    image_size: tuple[int, ...] | None = None  # Of any one image.


@dataclass
class Origin:
    """What made a side's features. `probe` is that extractor's answer to a fixed image."""

    extractor: str
    resize: str
    probe: list[float]


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` only once it is whole."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def save(path: str | os.PathLike[str], side: Side, origin: Origin) -> None:
    header = {"format": FORMAT, "version": VERSION, **vars(origin)}
    header |= {"labels": side.labels, "image_size": side.image_size}
    pictures = [side.pictures.get(key, b"") for key in keys(side.features).tolist()]
    with replacing(path) as file:
        np.savez(
            file,
            modegan=np.frombuffer(json.dumps(header).encode(), np.uint8),
            features=side.features.numpy(),
            pictures=np.frombuffer(b"".join(pictures), np.uint8),
            picture_sizes=np.array([len(picture) for picture in pictures], np.int64),
        )


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Names the file in whatever error a decoder raises."""
    try:
        yield
    except Exception as error:
        raise OSError(f"cannot read {path}: {error}") from error


def read_header(path: str | os.PathLike[str]) -> dict[str, Any]:
    with reading(path), np.load(path) as archive:
        if "modegan" not in archive:
            raise ValueError(f"it is not {FORMAT}, but holds {archive.files}")
        header: dict[str, Any] = json.loads(archive["modegan"].tobytes())
        if header["version"] > VERSION:
            raise ValueError(f"its version {header['version']} needs a newer modegan")
    return header


def load(path: str | os.PathLike[str]) -> tuple[Side, Origin]:
    header = read_header(path)
    with reading(path), np.load(path) as archive:
        features = torch.from_numpy(archive["features"])
        jpegs = np.split(archive["pictures"], archive["picture_sizes"].cumsum()[:-1])
        rows = zip(keys(features).tolist(), jpegs, header["labels"], strict=True)
        pictures = {key: jpeg.tobytes() for key, jpeg, _ in rows if len(jpeg)}
        size = header["image_size"] and tuple(header["image_size"])
        origin = Origin(header["extractor"], header["resize"], header["probe"])
    return Side(features, header["labels"], pictures, size), origin
