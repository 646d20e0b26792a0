"""Plaids as image files, for scripts that read their data from disk."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from common import data


def plaids(size: int, copies: int = 1) -> Iterator[tuple[str, int, Image.Image]]:
    """Yields the palette's name, a number within it, and the image. A palette has 16 patterns."""
    woven = data.plaids(32, copies)
    for index, (pixels, label) in enumerate(zip(woven.images, woven.labels, strict=True)):
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((size, size))
        yield woven.classes[label], index % (16 * copies), image


def save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
