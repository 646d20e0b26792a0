"""Stored real statistics: modegan's own files, and the `mu` and `sigma` of FID packages."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modegan.metrics.feature_set import FeatureSet
from modegan.metrics.files import Path, atomic_write, reading
from modegan.metrics.ordering import keys

FORMAT, VERSION = "modegan statistics", 1
Moments = tuple[Tensor, Tensor]  # The mean and the covariance.


def save(path: Path, origin: dict[str, Any], real: FeatureSet, moments: Moments | None) -> None:
    """`origin` has the extractor's name, its resize, and its features of a probe image."""
    header = {"format": FORMAT, "version": VERSION, **origin}
    header |= {"labels": real.labels, "image_size": real.image_size}
    pictures = [real.pictures.get(key, b"") for key in keys(real.features).tolist()]
    arrays: dict[str, Any] = {"mu": moments[0], "sigma": moments[1]} if moments else {}
    with atomic_write(path) as file:
        np.savez(
            file,
            modegan=np.frombuffer(json.dumps(header).encode(), np.uint8),
            features=real.features.numpy(),
            pictures=np.frombuffer(b"".join(pictures), np.uint8),
            picture_sizes=np.array([len(picture) for picture in pictures], np.int64),
            **arrays,
        )


def load(path: Path) -> tuple[dict[str, Any], FeatureSet | None, Moments | None]:
    """Returns what `save` was given. Another package's file has moments alone."""
    with reading(path), np.load(path) as archive:
        if "modegan" not in archive:
            if "mu" in archive and "sigma" in archive:
                return {}, None, _moments(archive)
            raise ValueError(f"it has neither {FORMAT} nor mu and sigma, but {archive.files[:9]}")
        header = _header(archive)
        features = torch.from_numpy(archive["features"])
        jpegs = np.split(archive["pictures"], archive["picture_sizes"].cumsum()[:-1])
        rows = zip(keys(features).tolist(), jpegs, header["labels"], strict=True)
        pictures = {key: jpeg.tobytes() for key, jpeg, _ in rows if len(jpeg)}
        size = header["image_size"] and tuple(header["image_size"])
        real = FeatureSet(features, header["labels"], pictures, size)
        return header, real, _moments(archive) if "mu" in archive else None


def extractor_name(path: Path) -> str:
    """Reads only the header of one of modegan's files."""
    with reading(path), np.load(path) as archive:
        return _header(archive)["extractor"]


def _header(archive: Any) -> dict[str, Any]:
    header = json.loads(archive["modegan"].tobytes())
    if header["version"] > VERSION:
        raise ValueError(f"its version {header['version']} needs a newer modegan")
    return header


def _moments(archive: Any) -> Moments:
    mu, sigma = (torch.from_numpy(archive[name].astype("f8")) for name in ("mu", "sigma"))
    if mu.dim() != 1 or sigma.shape != 2 * mu.shape or not (mu + sigma).isfinite().all():
        shapes = f"{tuple(mu.shape)} and {tuple(sigma.shape)}"
        raise ValueError(f"mu and sigma must be finite, of shapes (d,) and (d, d), got {shapes}")
    return mu, sigma
