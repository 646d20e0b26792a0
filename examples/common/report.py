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


def print_table(real: list[Tensor], samples: dict[str, list[Tensor]], modes: Tensor | None) -> None:
    # A plaid has about 16 near copies among the real images, so its neighbours must reach further.
    k = 5 if modes is None else 20
    print(f"\n{'':16}{'diversity':>10}{'coverage':>10}" + ("" if modes is None else "     modes"))
    for title, fake in samples.items():
        found = "" if modes is None else f"{modes_found(modes, fake):7}/{modes.shape[:2].numel()}"
        print(f"{title:16}{diversity(real, fake):10.2f}{coverage(real, fake, k):10.2f}{found}")


def to_picture(image: Tensor) -> Image.Image:
    """Takes (1 or 3, H, W) in [-1, 1]."""
    pixels = ((image + 1) * 127.5).clamp(0, 255).round().byte().expand(3, -1, -1)
    return Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())


def save_picture(
    path: Path, panels: dict[str, list[Tensor]], rows: int = 10, columns: int = 8
) -> None:
    """Writes the panels side by side, each with a row for a class."""
    grids = []
    for samples in panels.values():
        count = min(columns, *map(len, samples))
        tiles = F.pad(torch.stack([x[:count] for x in samples[:rows]]), (0, 2, 0, 2), value=1)
        grid = tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
        grids.append(F.pad(grid, (0, 0, 6, 6, 26, 4), value=1))
    picture = to_picture(torch.cat(grids, 1).permute(2, 0, 1))
    for place, title in enumerate(panels):
        corner = place * grids[0].shape[1] + 6, 4
        ImageDraw.Draw(picture).text(corner, title, fill="black", font_size=15)
    picture.save(path)
