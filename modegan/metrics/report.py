"""Shows a comparison: as text, and as a page with pictures."""

import base64
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jinja2
import torch

from modegan.metrics.classes import members
from modegan.metrics.comparison import Comparison
from modegan.metrics.distances import nearest
from modegan.metrics.faults import FAULTS
from modegan.metrics.feature_set import FeatureSet
from modegan.metrics.files import Path, atomic_write
from modegan.metrics.ordering import keys, shuffled
from modegan.metrics.scores.prdc import COPY
from modegan.metrics.two_sample import uneven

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
    "input_diversity": ("Per input", ".4g", "Mean distance between two outputs for one label."),
    "vendi": ("Vendi", ".4g", "The effective number of different images."),
    "ndb": ("NDB", "d", "Modes that get too many or too few generated images."),
    "jsd": ("JSD", ".4f", "How differently the two sets fill those modes."),
    "copied": ("Copied", ".2%", "Share of generated images that all but equal a real one."),
}
CLASS_SCORES = ("coverage", "diversity", "precision", "fid")
MOST_MODES, MOST_COPIES, MOST_PICTURED, ROW = 12, 24, 30, 8


def _figure(values: dict[str, float], name: str) -> str:
    return format(values[name], SCORES[name][1]) if name in values else "-"


def _verdict(summary: dict[str, Any]) -> str:
    if summary["findings"] is None:
        return "Faults were not looked for."
    count = len(summary["findings"])
    return f"{count} finding{'s' * (count > 1)}" if count else "No fault found."


def as_text(summary: dict[str, Any]) -> str:
    protocol, counts, findings = summary["protocol"], summary["counts"], summary["findings"] or []
    lines = [_verdict(summary)]
    for fault, places in members(finding["fault"] for finding in findings).items():
        lines += ["", FAULTS[fault].title]
        for finding in (findings[place] for place in places):
            where = "Whole set" if finding["class"] is None else f"Class {finding['class']}"
            lines.append(f"  {where}: {finding['evidence']}")
        lines += textwrap.wrap(f"  Next: {FAULTS[fault].next_step}", 100, subsequent_indent=" " * 8)
    for note in summary["notes"]:
        lines += ["", *textwrap.wrap(f"Note: {note}", 100)]
    lines += ["", f"{'':10}{'score':>11}{'floor':>11}"]
    for name in (name for name in SCORES if name in summary["scores"]):
        cells = "".join(f"{_figure(summary[part], name):>11}" for part in ("scores", "floor"))
        lines.append(f"{SCORES[name][0]:10}{cells}")
    if summary["classes"]:
        titles = "".join(f"{SCORES[name][0]:>11}" for name in CLASS_SCORES)
        lines += ["", f"{'Real':>8}{'Fake':>8}{titles}  Class"]
    for label, entry in summary["classes"].items():
        cells = "".join(f"{_figure(entry['scores'], name):>11}" for name in CLASS_SCORES)
        lines.append(f"{entry['counts']['real']:8}{entry['counts']['fake']:8}{cells}  {label}")
    lines += [
        "",
        f"{counts['real']} real and {counts['fake']} generated; features: {protocol['extractor']}",
        f"resize: {protocol['resize']}; seed {protocol['seed']}; k {protocol['k']};"
        f" {counts['bins']} bins",
        *(f"Skipped {name.upper()}: {reason}" for name, reason in summary["skipped"].items()),
    ]
    # A label may hold a terminal's control characters.
    return "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


class _Gallery:
    """The pictures of one side, by row."""

    def __init__(self, side: FeatureSet, seed: int) -> None:
        self.jpegs = [side.pictures.get(key) for key in keys(side.features).tolist()]
        self.ranks = shuffled(side.features, seed).argsort().tolist()

    def examples(self, rows: Iterable[int]) -> list[str]:
        """A random few as data URLs, so that repeats show as repeats."""
        pictured = sorted((self.ranks[row], jpeg) for row in rows if (jpeg := self.jpegs[row]))
        return [f"data:image/jpeg;base64,{base64.b64encode(x).decode()}" for _, x in pictured[:ROW]]


def write(comparison: Comparison, path: Path) -> None:
    pair = comparison.pair
    real, fake = (_Gallery(side, comparison.settings.seed) for side in (pair.real, pair.fake))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("modegan.metrics", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html").render(
        **comparison.summary,
        SCORES=SCORES,
        CLASS_SCORES=CLASS_SCORES,
        FAULTS=FAULTS,
        MOST_MODES=MOST_MODES,
        MOST_PICTURED=MOST_PICTURED,
        verdict=_verdict(comparison.summary),
        found=comparison.findings,
        figure=_figure,
        pair=pair,
        real=real,
        fake=fake,
        modes=_modes(comparison),
        copies=_copies(comparison, fake),
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))


def _modes(comparison: Comparison) -> list[dict[str, Any]]:
    """The bins that are too empty or too full, the surest first."""
    result, modes = comparison.overall.modes, []
    if result is None:
        return []
    # NDB's own test fails one bin in twenty by chance. This one fails one report in twenty.
    for place in uneven(result.real_counts.numpy(), result.fake_counts.numpy(), 0.05).nonzero()[0]:
        real, fake = (
            b.eq(int(place)).nonzero()[:, 0].tolist() for b in (result.real_bins, result.fake_bins)
        )
        labels = Counter(sorted(filter(None, (comparison.pair.real.labels[row] for row in real))))
        shares = [float(c[place] / c.sum()) for c in (result.real_counts, result.fake_counts)]
        mode = {"z": float(result.z_scores[place]), "real": real, "fake": fake, "shares": shares}
        modes.append(mode | {"classes": labels.most_common(2)})
    return sorted(modes, key=lambda mode: -abs(mode["z"]))


def _copies(comparison: Comparison, fake: _Gallery) -> list[tuple[int, int]]:
    """The rows of the closest copies, each with that of its original."""
    balls, pair = comparison.overall.balls, comparison.pair
    depths = [] if balls is None else balls.depths.tolist()
    ranked = sorted((d, fake.ranks[row], row) for row, d in enumerate(depths) if d < COPY)
    distinct = {fake.jpegs[row]: row for *_, row in ranked if fake.jpegs[row]}
    rows = list(distinct.values())[:MOST_COPIES]
    originals = nearest(pair.y[rows], pair.x, 1)[1] if rows else torch.empty(0, 1)
    return list(zip(rows, originals[:, 0].tolist(), strict=True))
