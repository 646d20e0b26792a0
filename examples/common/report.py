"""Scores and pictures of samples, which come as a list with one batch for each class."""

from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor


def diversity(real: list[Tensor], fake: list[Tensor]) -> float:
    """The pixels' standard deviation within a class, as a share of the real one."""
    spreads = [fmean(x.var(0).mean().sqrt().item() for x in side) for side in (real, fake)]
    return spreads[1] / spreads[0] if spreads[0] else float("nan")


def coverage(real: list[Tensor], fake: list[Tensor], k: int) -> float:
    """The share of real images with a fake nearer than their k-th real neighbour, in pixels."""

    def of_class(x: Tensor, y: Tensor) -> float:
        radii = distances(x, x).kthvalue(min(k + 1, len(x))).values
        return (distances(x, y).amin(1) <= radii).float().mean().item()

    return fmean(map(of_class, real, fake))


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
    pixels = ((torch.cat(grids, 1) + 1) * 127.5).clamp(0, 255).round().byte().expand(-1, -1, 3)
    picture = Image.fromarray(pixels.contiguous().numpy())
    for place, title in enumerate(panels):
        corner = place * grids[0].shape[1] + 6, 4
        ImageDraw.Draw(picture).text(corner, title, fill="black", font_size=15)
    picture.save(path)
