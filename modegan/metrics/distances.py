"""Squared distances from matrix products, a tile at a time."""

import math

import torch
from torch import Tensor

from modegan.metrics.numerics import chunks, fast_dtype, mean_of, spans

TILE = 2048
_MOST_KEPT = 2**23  # Elements. A larger set is centred again for each tile, to save memory.


class Points:
    """Samples and a centre near them, which is subtracted to reduce cancellation."""

    def __init__(self, x: Tensor, centre: Tensor) -> None:
        self.x, self.centre = x, centre.float()
        norms = [(part - self.centre).square_().sum(1) for part in chunks(x)]
        self.norms = torch.cat(norms)
        self.kept = x.float() - self.centre if x.numel() <= _MOST_KEPT else None

    def centred(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        if self.kept is not None and dtype == torch.float32:
            return self.kept[rows]
        return self.x[rows].to(dtype) - self.centre

    def distances(
        self, rows: slice | Tensor, other: "Points", columns: slice | Tensor, dtype: torch.dtype
    ) -> Tensor:
        a, b = self.centred(rows, dtype), other.centred(columns, dtype)
        norms = self.norms[rows, None].to(dtype) + other.norms[columns].to(dtype)
        return norms.addmm_(a, b.T, alpha=-2)

    def rounding(self, rows: slice | Tensor, radii: Tensor, dtype: torch.dtype) -> Tensor:
        """How far off these points' squared distances can be, for distances up to the radii."""
        unit = torch.finfo(dtype).eps * (8 + math.sqrt(self.x.shape[1]))
        return unit * (self.norms[rows] + radii)


def nearest(queries: Tensor, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the distances and the rows of each query's k nearest samples of x, on the CPU."""
    centre, dtype, found = mean_of(x), fast_dtype(queries, x), []
    a, b = Points(queries, centre), Points(x, centre)
    for rows in spans(len(queries), 2**25 // len(x) + 1):
        tiles = [a.distances(rows, b, columns, dtype) for columns in spans(len(x), TILE)]
        found.append(torch.cat(tiles, 1).topk(k, largest=False))
    squares, places = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
    return squares.clamp_min(0).sqrt(), places
