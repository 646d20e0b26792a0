"""Precision, recall, density and coverage: from each sample's k-nearest-neighbour ball.

Squared distances come from float32 matrix products, a tile at a time. A ball with a point so near
its edge that rounding could decide is done again in float64.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from modegan.metrics.checks import Array, as_pair, check_count
from modegan.metrics.distances import TILE, Points
from modegan.metrics.numerics import fast_dtype, mean_of, metric, spans

COPY = 1 / 3  # A fake within this share of a real sample's radius counts as its copy.


@dataclass(frozen=True)
class PRDC:
    """`copied` is the share of fakes that all but equal a real sample.

    `depths` gives each fake's least distance to a real sample, in units of that sample's radius,
    or infinity outside every ball. Copies have depths under 1/3. `real_depths` gives the same for
    each real sample against its nearest other one, which shows the data's own duplicates.
    """

    precision: float
    recall: float
    density: float
    coverage: float
    copied: float
    depths: Tensor = field(compare=False, repr=False)
    real_depths: Tensor = field(compare=False, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"real_depths": torch.empty(0)} | state)  # Pickles of 0.2.0 lack it.


@metric
def prdc(real: Array, fake: Array, k: int = 5) -> PRDC:
    """Precision and recall (Kynkaanniemi et al., 2019), density and coverage (Naeem et al., 2020).

    A sample's ball reaches to its k-th neighbour in its own set, itself excluded. A point on the
    edge is outside, as in the `prdc` package, except that a ball always holds its centre's equals.

    >>> real, fake = torch.tensor([[0, 1, 10, 11], [0.5, 0.6, 0.7, 4]])[..., None]
    >>> scores = prdc(real, fake, k=1)
    >>> scores.precision, scores.coverage
    (0.75, 0.5)
    """
    check_count("k", k)
    x, y = as_pair(real, fake, k + 1)
    centre, dtype = mean_of(x), fast_dtype(x, y)
    of_real, of_fake = (_Balls(Points(s, centre), k, dtype, len(t)) for s, t in [(x, y), (y, x)])
    for rows in spans(len(x), TILE):
        for columns in spans(len(y), TILE):
            tile = of_real.points.distances(rows, of_fake.points, columns, dtype)
            of_real.screen(tile, rows, columns, 0)
            of_fake.screen(tile, columns, rows, 1)
    of_real.settle(of_fake.points)
    of_fake.settle(of_real.points)

    def share(flags: Tensor) -> float:
        return int(flags.sum()) / len(flags)

    depths = of_real.depths.sqrt()
    return PRDC(
        precision=share(depths.isfinite()),
        recall=share(of_fake.depths.isfinite()),
        density=math.fsum(of_real.held.tolist()) / (k * len(y)),
        coverage=share(of_real.held > 0),
        copied=share(depths < COPY),
        depths=depths,
        real_depths=of_real.own_depths.sqrt(),
    )


class _Balls:
    """The balls around one set: how many of the other set each holds, and how deep those lie."""

    def __init__(self, points: Points, k: int, dtype: torch.dtype, others: int) -> None:
        self.points, self.k = points, k
        nearest = points.norms.new_full((len(points.x), k + 1), math.inf, dtype=dtype)
        tiles = spans(len(points.x), min(len(points.x) // 8 + 256, TILE))
        for i, rows in enumerate(tiles):
            for columns in tiles[i:]:  # A tile above the diagonal serves its mirror image too.
                tile = points.distances(rows, points, columns, dtype)
                nearest[rows] = _least(nearest[rows], tile)
                if rows != columns:
                    nearest[columns] = _least(nearest[columns], tile.T)
        self.radii = nearest[:, k].clamp_min(0)
        self.margins = points.rounding(slice(None), self.radii, dtype).to(dtype)
        self.own_depths = (nearest[:, 1] / self.radii).masked_fill_(
            nearest[:, 1] <= self.margins, 0
        )
        self.unsure = torch.zeros_like(self.radii, dtype=torch.bool)
        self.held = torch.zeros_like(points.norms)
        self.depths = points.norms.new_full((others,), math.inf)

    def screen(self, tile: Tensor, balls: slice, others: slice, ball_axis: int) -> None:
        """Counts the points that are surely inside, and marks the balls that are in doubt."""
        radii, margins = self.radii[balls], self.margins[balls]
        pairs = (tile <= (radii + margins).unsqueeze(1 - ball_axis)).nonzero(as_tuple=True)
        ball, other, distances = pairs[ball_axis], pairs[1 - ball_axis], tile[pairs]
        sure = distances < (radii - margins)[ball]
        self.unsure[balls][ball[~sure]] = True
        self.held[balls] += ball[sure].bincount(minlength=len(radii))
        depths = (distances / radii[ball])[sure].double().clamp_min_(0)
        self.depths[others].scatter_reduce_(0, other[sure], depths, "amin")

    def settle(self, others: Points) -> None:
        """Finds the radius and the members of each ball in doubt, in float64."""
        doubted = self.unsure.nonzero()[:, 0]
        step = 2**24 // max(len(self.points.x), len(others.x)) + 1
        for balls in (doubted[span] for span in spans(len(doubted), step)):
            (own, _), (across, near) = (self._near(balls, side) for side in (self.points, others))
            radii = own.topk(self.k + 1, largest=False).values[:, -1].clamp_min(0)
            tie = 16 * self.points.rounding(balls, radii, torch.float64)[:, None]
            equal = across <= tie
            inside = equal | (across < radii[:, None] - tie)
            # If d > k samples are equal, each of their balls counts a point as k / d.
            weights = self.k / (own <= tie).sum(1).clamp_min(self.k).double()
            self.held[balls] = weights * inside.sum(1)
            depths = across.div_(radii[:, None]).masked_fill_(equal, 0)
            depths = depths.masked_fill_(~inside, math.inf).amin(0)
            self.depths[near] = torch.minimum(self.depths[near], depths)

    def _near(self, balls: Tensor, side: Points) -> tuple[Tensor, Tensor]:
        """The float64 distances to the points that may touch any of the balls, and their rows."""
        reach, distances = (self.radii + 32 * self.margins)[balls, None], self.points.distances
        tiles = (distances(balls, side, span, reach.dtype) for span in spans(len(side.x), TILE))
        near = torch.cat([(tile <= reach).any(0) for tile in tiles]).nonzero()[:, 0]
        exact = [distances(balls, side, rows, torch.float64) for rows in near.split(256)]
        return torch.cat(exact, 1), near


def _least(known: Tensor, tile: Tensor) -> Tensor:
    """The least values of each row, among those known and the tile's."""
    count = known.shape[1]
    found = tile.topk(min(count, tile.shape[1]), largest=False, sorted=False).values
    return torch.cat([known, found], 1).topk(count, largest=False).values
