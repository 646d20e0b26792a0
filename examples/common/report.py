"""Scores and pictures of samples, which come as a list with one batch for each class."""

from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from modegan import metrics


def diversity(real: list[Tensor], fake: list[Tensor]) -> float:
    labels = ([c for c, x in enumerate(side) for _ in x] for side in (real, fake))
    return metrics.diversity(torch.cat(real), torch.cat(fake), *labels)


def coverage(real: list[Tensor], fake: list[Tensor], k: int) -> float:
    """Within each class, in pixels."""
    pairs = zip(real, fake, strict=True)
    return fmean(metrics.prdc(x, y, min(k, len(x) - 1, len(y) - 1)).coverage for x, y in pairs)


def modes_found(modes: Tensor, fake: list[Tensor]) -> int:
    """Counts the modes with a fake nearer than half the way to the next mode."""
    return sum(
        int((distances(x, y).amin(1) < distances(x, x).kthvalue(2).values / 2).sum())
        for x, y in zip(modes, fake, strict=True)
    )


def distances(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x.flatten(1), y.flatten(1))


def to_picture(image: Tensor) -> Image.Image:
    """Takes (1 or 3, H, W) in [-1, 1]."""
    pixels = ((image + 1) * 127.5).clamp(0, 255).round().byte().expand(3, -1, -1)
    return Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())


def grid(rows: list[Tensor]) -> Tensor:
    """Lays out batches as the rows of one image, as long as the shortest."""
    count = min(map(len, rows))
    tiles = F.pad(torch.stack([x[:count] for x in rows]), (0, 2, 0, 2), value=1)
    return tiles.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)


def save_picture(
    path: Path, panels: dict[str, list[Tensor]], rows: int = 10, columns: int = 8
) -> None:
    """Writes the panels side by side, each with a row for a class."""
    grids = [grid([x[:columns] for x in samples[:rows]]) for samples in panels.values()]
    grids = [F.pad(x, (6, 6, 26, 4), value=1) for x in grids]
    picture = to_picture(torch.cat(grids, 2))
    for place, title in enumerate(panels):
        corner = place * grids[0].shape[2] + 6, 4
        ImageDraw.Draw(picture).text(corner, title, fill="black", font_size=15)
    picture.save(path)
