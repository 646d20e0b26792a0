"""Every score of a real and a generated set: overall and per class, each beside its floor."""

import math
import re
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from modegan import metrics
from modegan.metrics.checks import TooFewSamples, as_samples, check_count
from modegan.metrics.classes import stratified
from modegan.metrics.diagnosis import Diagnosis
from modegan.metrics.faults import Finding
from modegan.metrics.feature_set import FeatureSet, Pair, concatenate
from modegan.metrics.ordering import keys, shuffled
from modegan.metrics.scores.fid import Gaussian, fit_gaussian, frechet_distance
from modegan.metrics.scores.ndb import check_bins, default_bins
from modegan.metrics.scores.prdc import COPY

ONE_SET = ("is", "vendi", "input_diversity")  # These need no real images.
METRICS = ("fid", "kid", "prdc", "ndb", "diversity", *ONE_SET, "diagnosis")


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
        check_count("k", self.k)
        check_count("seed", self.seed, 0)
        if self.bins is not None:
            check_bins(self.bins)


@dataclass
class Scores:
    """A metric that lacked samples has its reason in `skipped`, in place of values."""

    values: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    balls: metrics.PRDC | None = None
    modes: metrics.NDB | None = None


@dataclass
class Comparison:
    """`summary` is the Evaluator's result. `stored` stands for the real set in overall FID."""

    pair: Pair
    settings: Settings
    head: Tensor | None
    stored: Gaussian | None
    summary: dict[str, Any] = field(default_factory=dict)
    overall: Scores = field(default_factory=Scores)
    findings: list[Finding] = field(default_factory=list)

    def run(self, progress: Callable[[list[Any]], Iterable[Any]]) -> None:
        pair, settings = self.pair, self.settings
        labels = sorted(pair.classes, key=_natural) if settings.per_class else []
        entries = {label: self._entry(label) for label in progress([None, *labels])}
        summary = self.summary = entries.pop(None) | {"findings": None, "notes": pair.notes()}
        if pair.unmatched:
            summary["skipped"]["classes"] = "no class has both real and generated samples"
        if "diagnosis" in settings.metrics:
            try:
                balls = self.overall.balls or metrics.prdc(pair.x, pair.y, settings.k)
                self.findings = Diagnosis(pair, balls, settings.seed).run(labels)
                summary["findings"] = [finding.as_dict() for finding in self.findings]
            except TooFewSamples as error:
                summary["skipped"]["diagnosis"] = str(error)
        for label, entry in entries.items():
            entry["faults"] = [f.fault for f in self.findings if f.label == label]
            entry["lost"] = _lost(entry)
        ranked = sorted(entries.items(), key=lambda e: (not e[1]["faults"], -(e[1]["lost"] or 0)))
        summary["classes"] = dict(ranked)

    def _entry(self, label: str | None) -> dict[str, Any]:
        """The result for one class, or with None for everything."""
        real, fake = self.pair.select(label)
        n, m, whole = len(real), len(fake), label is None
        bins = (whole and self.settings.bins) or default_bins(n)
        names = [name for name in self.settings.metrics if name != "diagnosis"]
        stored = self.stored if whole else None
        scores = self._score(names, real, fake, bins, stored)
        counts = {"real": n, "fake": m, "bins": bins}
        floor = {}
        if self.settings.floor and n and m:
            names = [name for name in names if name not in scores.skipped]
            floor = self._floor([x for x in names if x != "fid" or not stored], real, fake, bins)
            if scores.balls:
                floor["copied"] = float((scores.balls.real_depths < COPY).double().mean())
            counts |= {"floor_real": n, "floor_fake": m}
        if whole:
            self.overall = scores
        return {
            "scores": scores.values,
            "floor": floor,
            "skipped": scores.skipped,
            "counts": counts,
        }

    def _floor(
        self, names: list[str], real: FeatureSet, fake: FeatureSet, bins: int
    ) -> dict[str, float]:
        """What a perfect generator would score at these counts.

        FID and the neighbour scores depend on both counts, and real samples alone cannot fill both
        sets. So the two are pooled and dealt out again, as in a permutation test. Scores of one set
        would be those of a mixture, so they are taken on the real samples instead.
        """
        n, m, random = len(real), len(fake), np.random.RandomState(self.settings.seed)
        order = np.concatenate([keys(real.features), keys(fake.features)]).argsort()
        labels = real.labels + fake.labels if self.pair.classes else [None] * (n + m)

        def pooled(marks: np.ndarray) -> FeatureSet:
            own, other = marks[:n].nonzero()[0], marks[n:].nonzero()[0]
            return concatenate([real.select(own), fake.select(other)])

        def dealt(names: list[str]) -> dict[str, float]:
            marks = stratified(labels, order[random.permutation(n + m)], m)
            return self._score(names, pooled(~marks), pooled(marks), bins).values

        floor = dealt([name for name in names if name not in ONE_SET])
        # Small sets vary most, and there repeats are cheap.
        cheap = [name for name in names if name in ("fid", "prdc")]
        repeats = [dealt(cheap) for _ in range(min(4000 // (n + m), 3))]
        for name in repeats[0] if repeats else ():
            floor[name] = statistics.fmean(values[name] for values in [floor, *repeats])

        def of_part(side: FeatureSet, names: list[str]) -> dict[str, float]:
            order = shuffled(side.features, self.settings.seed).tolist()
            part = side.select(stratified(side.labels, order, min(n, m)).nonzero()[0])
            return self._score(names, part, part, bins).values

        floor |= of_part(real, [name for name in names if name in ONE_SET])
        if m > n:  # IS and Vendi grow with the count: extrapolate by the fakes' growth from n to m.
            growing: list[str] = [name for name in ("is", "vendi") if name in floor]
            whole, part = self._score(growing, fake, fake, bins).values, of_part(fake, growing)
            floor |= {name: floor[name] * whole[name] / part[name] for name in growing}
        if self.pair.conditional and not self.pair.classes:  # No real set varies within an input.
            floor = {name: x for name, x in floor.items() if not name.endswith("diversity")}
        return floor

    def _score(
        self,
        names: list[str],
        real: FeatureSet,
        fake: FeatureSet,
        bins: int,
        stored: Gaussian | None = None,
    ) -> Scores:
        x, y, scores, seed = real.features, fake.features, Scores(), self.settings.seed
        values = scores.values
        for name in names:
            try:
                if name == "fid":
                    of_real = stored or fit_gaussian(as_samples("real", x, 2))
                    values[name] = frechet_distance(of_real, fit_gaussian(as_samples("fake", y, 2)))
                elif name == "kid":
                    values[name], std = metrics.kid(x, y, seed=seed)
                    values |= {} if math.isnan(std) else {"kid_std": std}
                elif name == "prdc":
                    scores.balls = metrics.prdc(x, y, self.settings.k)
                    values |= {k: v for k, v in vars(scores.balls).items() if "depths" not in k}
                elif name == "ndb":
                    scores.modes = metrics.ndb(x, y, bins, seed=seed)
                    values |= {"ndb": scores.modes.ndb, "jsd": scores.modes.jsd}
                elif name == "diversity":
                    values[name] = self.pair.diversity(real, fake)
                elif name == "vendi":
                    values[name] = metrics.vendi(y)
                elif name == "input_diversity" and self.pair.conditional:
                    values[name] = metrics.input_diversity(y, list(map(repr, fake.labels)))
                elif name == "input_diversity":
                    scores.skipped[name] = "no label marks several outputs of one input"
                elif self.head is not None:
                    logits = y @ self.head.T.to(y)
                    values["is"], values["is_std"] = metrics.inception_score(logits, seed=seed)
                else:
                    scores.skipped[name] = "these features come with no classifier"
            except TooFewSamples as error:
                scores.skipped[name] = str(error)
        return scores


def _lost(entry: dict[str, Any]) -> float | None:
    """The share of a class's diversity that is gone: by spread or by coverage, the greater."""
    scores, floor = entry["scores"], entry["floor"]
    if not entry["counts"]["fake"]:
        return 1.0
    if {"wrong_class", "poor_quality", "too_much_spread"} & set(entry["faults"]):
        return None  # Coverage then falls for another reason.
    kept = [scores["diversity"]] if "diversity" in scores else []
    if floor.get("coverage"):
        kept.append(scores["coverage"] / floor["coverage"])
    return max(0.0, 1 - min(kept)) if kept else None


def _natural(name: str) -> tuple[float, str]:
    return int(name) if re.fullmatch(r"-?[0-9]{1,18}", name) else math.inf, name
