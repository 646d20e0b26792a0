"""Shows a comparison: as text, and as a page with pictures."""

import base64
from collections import Counter
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import jinja2
import numpy as np
import torch

from modegan.metrics import samples
from modegan.metrics.comparison import Comparison
from modegan.metrics.neighbours import COPY
from modegan.metrics.sides import Side

# Each score's title, number format and meaning.
SCORES = {
    "fid": ("FID", ".4g", "Distance between the two sets as Gaussians. Lower is better."),
    "kid": ("KID", ".3g", "Kernel distance, with no bias from the sample count. Lower is better."),
    "is": ("IS", ".2f", "How confident and varied the classifier's answers are."),
    "precision": ("Precision", ".3f", "Share of generated images near real ones: quality."),
    "density": ("Density", ".3f", "Like precision, but counts how many real ones are near."),
    "recall": ("Recall", ".3f", "Share of real images near generated ones: variety."),
    "coverage": ("Coverage", ".3f", "Share of real images with a generated neighbour."),
    "diversity": ("Diversity", ".3f", "Spread within a class, as a share of the real spread."),
    "ndb": ("NDB", "d", "Modes that get too many or too few generated images."),
    "jsd": ("JSD", ".4f", "How differently the two sets fill those modes."),
    "copied": ("Copied", ".2%", "Share of generated images that all but equal a real one."),
}
CLASS_SCORES = ("coverage", "diversity", "precision", "fid")
MOST_MODES, MOST_COPIES, MOST_PICTURED_CLASSES, ROW = 12, 24, 30, 8


def figure(values: dict[str, float], name: str) -> str:
    return format(values[name], SCORES[name][1]) if name in values else "-"


def as_text(summary: dict[str, Any]) -> str:
    protocol, counts = summary["protocol"], summary["counts"]
    lines = [
        f"{counts['real']} real and {counts['fake']} generated; features: {protocol['extractor']}",
        f"resize: {protocol['resize']}; seed {protocol['seed']}; k {protocol['k']};"
        f" {counts['bins']} bins\n",
        f"{'':10}{'score':>11}{'floor':>11}",
    ]
    for name, (title, *_) in SCORES.items():
        if name in summary["scores"]:
            pair = (f"{figure(summary[part], name):>11}" for part in ("scores", "floor"))
            lines.append(f"{title:10}{''.join(pair)}")
    if summary["classes"]:
        titles = "".join(f"{SCORES[name][0]:>11}" for name in CLASS_SCORES)
        lines.append(f"\n{'Lost':>5}{'Real':>8}{'Fake':>8}{titles}  Class")
    for label, entry in summary["classes"].items():
        lost = "-" if entry["lost"] is None else f"{entry['lost']:.0%}"
        cells = "".join(f"{figure(entry['scores'], name):>11}" for name in CLASS_SCORES)
        shown = label if label.isprintable() else ascii(label)
        lines.append(
            f"{lost:>5}{entry['counts']['real']:8}{entry['counts']['fake']:8}{cells}  {shown}"
        )
    notes = [f"Skipped {name.upper()}: {reason}" for name, reason in summary["skipped"].items()]
    return "\n".join([*lines, "", *notes]).rstrip()


@dataclass
class Mode:
    real_share: float
    fake_share: float
    classes: list[tuple[str, float]]
    real: list[str]
    fake: list[str]


class _Gallery:
    """The pictures of one side, by row."""

    def __init__(self, side: Side, seed: int) -> None:
        keys = samples.keys(side.features)
        self.jpegs = [side.pictures.get(key) for key in keys.tolist()]
        self.shuffled = np.empty(len(keys), int)
        self.shuffled[keys.argsort()] = np.random.RandomState(seed).permutation(len(keys))

    def source(self, row: int) -> str | None:
        jpeg = self.jpegs[row]
        return (jpeg and f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}") or None

    def examples(self, rows: list[int]) -> list[str]:
        """A random few, so that repeats show as repeats."""
        pictured = sorted((row for row in rows if self.jpegs[row]), key=self.shuffled.__getitem__)
        return [source for row in pictured[:ROW] if (source := self.source(row))]


def render(comparison: Comparison) -> str:
    seed, summary = comparison.settings.seed, comparison.summary
    real, fake = _Gallery(comparison.real, seed), _Gallery(comparison.fake, seed)
    class_pictures = {
        label: (
            real.examples(comparison.real_members.get(label, [])),
            fake.examples(comparison.fake_members.get(label, [])),
        )
        for label in list(summary["classes"])[:MOST_PICTURED_CLASSES]
    }
    missing, excess = _modes(comparison, real, fake)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("modegan.metrics", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html").render(
        **summary,
        SCORES=SCORES,
        CLASS_SCORES=CLASS_SCORES,
        MOST_MODES=MOST_MODES,
        figure=figure,
        class_pictures=class_pictures,
        missing=missing,
        excess=excess,
        copies=_copies(comparison, real, fake),
        has_pictures={"real": any(real.jpegs), "generated": any(fake.jpegs)},
    )


def _modes(comparison: Comparison, real: _Gallery, fake: _Gallery) -> tuple[list[Mode], list[Mode]]:
    """The bins that are too empty and too full, the surest first."""
    result = comparison.overall.modes
    if result is None:
        return [], []
    # NDB's own test fails one bin in twenty by chance. This one fails one report in twenty.
    threshold = NormalDist().inv_cdf(1 - 0.025 / result.bins)
    in_real, in_fake = (samples.members(b.tolist()) for b in (result.real_bins, result.fake_bins))
    missing: list[Mode] = []
    excess: list[Mode] = []
    for place in result.z_scores.abs().argsort(descending=True, stable=True).tolist():
        z, rows = float(result.z_scores[place]), in_real.get(place, [])
        if abs(z) > threshold:
            labels = Counter(comparison.real.labels[row] for row in rows)
            named = sorted((-count, label) for label, count in labels.items() if label is not None)
            mode = Mode(
                float(result.real_counts[place] / result.real_counts.sum()),
                float(result.fake_counts[place] / result.fake_counts.sum()),
                [(label, -count / len(rows)) for count, label in named[:2]],
                real.examples(rows),
                fake.examples(in_fake.get(place, [])),
            )
            (excess if z > 0 else missing).append(mode)
    return missing, excess


def _copies(comparison: Comparison, real: _Gallery, fake: _Gallery) -> list[tuple[str, str | None]]:
    """Pictures of the closest copies, each with the real image nearest to it."""
    if comparison.overall.balls is None:
        return []
    depths = comparison.overall.balls.depths.tolist()
    rows = [row for row, depth in enumerate(depths) if depth < COPY]
    rows.sort(key=lambda row: (depths[row], fake.shuffled[row]))
    distinct = {fake.jpegs[row]: row for row in rows if fake.jpegs[row]}
    chosen = list(distinct.values())[:MOST_COPIES]
    if not chosen:
        return []
    copies = comparison.fake.features[chosen].double()
    parts = samples.chunks(comparison.real.features)
    originals = torch.cat([torch.cdist(copies, part) for part in parts], 1).argmin(1).tolist()
    pairs = zip(map(fake.source, chosen), map(real.source, originals), strict=True)
    return [(copy, original) for copy, original in pairs if copy]
