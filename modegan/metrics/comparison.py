"""Every score of a real and a generated side: overall and per class, each beside its floor."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modegan.metrics import samples
from modegan.metrics.bins import NDB, check_bins, default_bins, ndb
from modegan.metrics.confidence import inception_score
from modegan.metrics.frechet import fid
from modegan.metrics.kernel import kid
from modegan.metrics.neighbours import PRDC, prdc
from modegan.metrics.sides import Side
from modegan.metrics.spread import diversity

METRICS = ("fid", "kid", "is", "prdc", "ndb", "diversity")
Progress = Callable[[list[Any]], Iterable[Any]]


@dataclass(frozen=True)
class Settings:
    metrics: tuple[str, ...]
    k: int
    bins: int | None
    seed: int
    floor: bool
    per_class: bool

    def __post_init__(self) -> None:
        if not self.metrics or set(self.metrics) - set(METRICS):
            raise ValueError(f"metrics must be some of {METRICS}, got {self.metrics}")
        samples.check_count("k", self.k)
        samples.check_count("seed", self.seed, 0)
        if self.bins is not None:
            check_bins(self.bins)


@dataclass
class Scores:
    """A metric that lacked samples has its reason in `skipped`, in place of values."""

    values: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    balls: PRDC | None = None
    modes: NDB | None = None


class Comparison:
    """`summary` is the Evaluator's result. `overall` also has the details for the report."""

    def __init__(
        self,
        real: Side,
        fake: Side,
        settings: Settings,
        head: Tensor | None,
        device: torch.device,
        progress: Progress,
    ) -> None:
        self.real, self.fake, self.settings = real, fake, settings
        self._x, self._y = real.features.to(device), fake.features.to(device)
        self._head = None if head is None else head.to(device)
        self._has_classes = bool((set(real.labels) & set(fake.labels)) - {None})
        self.real_members, self.fake_members = (samples.members(s.labels) for s in (real, fake))
        self._stands_in = self._split()

        names = [name for name in self.real_members | self.fake_members if name is not None]
        classes = sorted(names, key=_natural) if self._has_classes and settings.per_class else []
        entries = {}
        for name in progress([None, *classes]):
            entries[name], scores = self._entry(name)
            if name is None:
                self.overall = scores
        self.summary = entries.pop(None)
        if names and not self._has_classes:
            self.summary["skipped"]["classes"] = "no label is on both real and generated samples"
        for entry in entries.values():
            entry["lost"] = _lost(entry)
        self.summary["classes"] = dict(sorted(entries.items(), key=lambda e: -(e[1]["lost"] or 0)))

    def _split(self) -> np.ndarray:
        """Marks the real samples that play the fakes in the floor: a like share of each class."""
        count = len(self._x)
        share = min(len(self._y) / count, 0.5)
        order = samples.shuffled(self._x, self.settings.seed)
        by_class = sorted(order.tolist(), key=lambda row: self.real.labels[row] or "")
        marks = np.zeros(count, bool)
        marks[by_class] = np.diff(np.floor(np.arange(count + 1) * share + 1e-9)) > 0
        return marks

    def _entry(self, name: str | None) -> tuple[dict[str, Any], Scores]:
        """The result for one class, or with None for everything."""
        real, fake = (
            np.arange(len(side.labels)) if name is None else np.array(places.get(name, []), int)
            for side, places in [(self.real, self.real_members), (self.fake, self.fake_members)]
        )
        reference, stand_ins = real[~self._stands_in[real]], real[self._stands_in[real]]
        # The floor has the same number of bins, or its NDB would be out of another total.
        bins = default_bins(len(real)) if name or not self.settings.bins else self.settings.bins
        labelled = name is None and self._has_classes

        def take(side: Side, x: Tensor, rows: np.ndarray) -> tuple[Tensor, Any]:
            labels = [repr(side.labels[row]) for row in rows] if labelled else None
            return x if len(rows) == len(x) else x[torch.from_numpy(rows)], labels

        scores = self._score(take(self.real, self._x, real), take(self.fake, self._y, fake), bins)
        entry: dict[str, Any] = {"scores": scores.values, "floor": {}, "skipped": scores.skipped}
        entry["counts"] = {"real": len(real), "fake": len(fake), "bins": bins}
        if self.settings.floor:
            halves = (take(self.real, self._x, rows) for rows in (reference, stand_ins))
            entry["floor"] = self._score(next(halves), next(halves), bins).values
            entry["counts"] |= {"floor_real": len(reference), "floor_fake": len(stand_ins)}
        return entry, scores

    def _score(self, real: tuple[Tensor, Any], fake: tuple[Tensor, Any], bins: int) -> Scores:
        (x, x_labels), (y, y_labels) = real, fake
        scores, seed = Scores(), self.settings.seed
        values = scores.values
        for name in self.settings.metrics:
            try:
                if name == "fid":
                    values["fid"] = fid(x, y)
                elif name == "kid":
                    values["kid"], values["kid_std"] = kid(x, y, seed=seed)
                elif name == "is" and self._head is not None:
                    values["is"], values["is_std"] = inception_score(y @ self._head.T, seed=seed)
                elif name == "prdc":
                    scores.balls = prdc(x, y, self.settings.k)
                    values |= {k: v for k, v in vars(scores.balls).items() if k != "depths"}
                elif name == "ndb":
                    scores.modes = ndb(x, y, bins, seed=seed)
                    values |= {"ndb": scores.modes.ndb, "jsd": scores.modes.jsd}
                elif name == "diversity":
                    values["diversity"] = diversity(x, y, x_labels, y_labels)
                else:
                    scores.skipped[name] = "these features come with no classifier"
            except samples.TooFewSamples as error:
                scores.skipped[name] = str(error)
        return scores


def _lost(entry: dict[str, Any]) -> float | None:
    """The share of a class's diversity that is gone: by spread or by coverage, the greater."""
    scores, floor = entry["scores"], entry["floor"]
    kept = [scores["diversity"]] if "diversity" in scores else []
    if floor.get("coverage"):
        kept.append(scores["coverage"] / floor["coverage"] if "coverage" in scores else 0.0)
    if not entry["counts"]["fake"]:
        return 1.0
    return max(0.0, 1 - min(kept)) if kept else None


def _natural(name: str) -> tuple[float, str]:
    return int(name) if re.fullmatch(r"-?[0-9]{1,18}", name) else math.inf, name
