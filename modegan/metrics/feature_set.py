"""The features of the real and the generated images, and how their labels relate."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modegan.metrics.classes import members
from modegan.metrics.scores.diversity import diversity
from modegan.metrics.two_sample import uneven


@dataclass
class FeatureSet:
    """`pictures` are JPEGs under `ordering.keys` of their features."""

    features: Tensor
    labels: list[str | None]
    pictures: dict[float, bytes] = field(default_factory=dict)
    image_size: tuple[int, ...] | None = None  # Of the largest image.

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, rows: Any) -> "FeatureSet":
        """`rows` are distinct indices. If they cover the whole set, their order is ignored."""
        if len(rows) == len(self):
            return self
        return FeatureSet(self.features[list(rows)], [self.labels[row] for row in rows])


def concatenate(sets: list[FeatureSet]) -> FeatureSet:
    return FeatureSet(
        torch.cat([part.features for part in sets]) if len(sets) > 1 else sets[0].features,
        [label for part in sets for label in part.labels],
        {key: jpeg for part in sets for key, jpeg in part.pictures.items()},
        max((part.image_size or () for part in sets), key=math.prod) or None,
    )


class Pair:
    """Labels are `classes` if the two sets share one, and it has several real samples.

    Otherwise those of the fakes may still be inputs: `conditional` says that one of them repeats.
    """

    def __init__(self, real: FeatureSet, fake: FeatureSet) -> None:
        self.real, self.fake = real, replace(fake, labels=_respelled(fake.labels, real.labels))
        self.x, self.y = real.features, fake.features
        self.real_rows, self.fake_rows = members(real.labels), members(self.fake.labels)
        generated = self.fake_rows.keys() - {None}
        names = {name for name in self.real_rows | self.fake_rows if name is not None}
        shared = any(len(self.real_rows.get(name, ())) > 1 for name in generated)
        self.classes, self.unmatched = names if shared else set(), bool(names) and not shared
        self.conditional = any(len(self.fake_rows[name]) > 1 for name in generated)

    def select(self, label: str | None) -> tuple[FeatureSet, FeatureSet]:
        """One class, or with None everything."""
        if label is None:
            return self.real, self.fake
        real, fake = self.real_rows.get(label, []), self.fake_rows.get(label, [])
        return self.real.select(real), self.fake.select(fake)

    def diversity(self, real: FeatureSet, fake: FeatureSet) -> float:
        a = list(map(repr, real.labels)) if self.classes else None
        b = list(map(repr, fake.labels)) if self.classes or self.conditional else None
        return diversity(real.features, fake.features, a, b)

    def notes(self) -> list[str]:
        """What a reader should know about the two sets before trusting their scores."""
        notes, sizes = [], (self.real.image_size, self.fake.image_size)
        if self.unmatched and len(self.real):
            notes.append(
                "Collapse within a class was not compared with the data, since no class is on both"
                f" sides. Real labels: {_some(self.real_rows)}. Generated: {_some(self.fake_rows)}."
            )
        if strangers := self.classes - self.real_rows.keys():
            notes.append(f"Some generated classes have no real images: {_some(sorted(strangers))}.")
        elif self.classes:
            sides = self.real_rows, self.fake_rows
            a, b = (np.array([len(s.get(name, ())) for name in self.classes]) for s in sides)
            if uneven(a[b > 0], b[b > 0], 0.01).any():
                notes.append(
                    "The classes are in other proportions than the data's, which raises FID."
                )
        if sizes[0] and sizes[1] and not 0.5 < max(sizes[0][1:]) / max(sizes[1][1:]) < 2:
            real, fake = (f"{size[2]}x{size[1]}" for size in (sizes[0], sizes[1]))
            notes.append(
                f"Real images are up to {real} px, and generated ones {fake}. That alone can read"
                " as poor quality. Give both the same size, and one image a file, not grids."
            )
        if 0 < 2 * min(len(self.real), len(self.fake)) < self.y.shape[1]:
            notes.append("FID is mostly sampling bias at these counts. Read it beside its floor.")
        return notes


def _respelled(labels: list[str | None], real: list[str | None]) -> list[str | None]:
    """Gives `Cat` the real set's spelling `cat`, and `03` its `3`, unless a set has both."""

    def by_plain_name(labels: list[str | None]) -> dict[str, str]:
        names = list(filter(None, set(labels)))
        alike = members(re.sub(r"^0+(?=\d+$)", "", name.strip().casefold()) for name in names)
        return {plain: names[places[0]] for plain, places in alike.items() if len(places) == 1}

    theirs = by_plain_name(real)
    spelling: dict[Any, str] = {
        x: theirs.get(plain, x) for plain, x in by_plain_name(labels).items()
    }
    return [spelling.get(label, label) for label in labels]


def _some(labels: Any) -> str:
    names = sorted(repr(name) for name in labels if name is not None)
    return ", ".join(names[:3] + ["..."] * (len(names) > 3)) or "none"
