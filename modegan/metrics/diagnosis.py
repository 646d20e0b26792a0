"""Names the faults of a generator, for the whole set and for each class.

Most rules mark the samples that show a symptom, treating each real sample as if it were a fake,
and ask whether more fakes than real samples are marked. docs/scoring.md gives the rules.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.stats import mode, norm

from modegan.metrics import two_sample
from modegan.metrics.checks import TooFewSamples
from modegan.metrics.distances import nearest
from modegan.metrics.faults import FAULTS, Finding
from modegan.metrics.feature_set import Pair
from modegan.metrics.ordering import shuffled
from modegan.metrics.scores.ndb import ndb
from modegan.metrics.scores.prdc import COPY, PRDC
from modegan.metrics.two_sample import Excess, beyond, excess, rank_z

_LEAST, _MOST = 10, 1000  # Samples of a side in one test.
_LEVEL = 0.0015  # The significance level for the whole set. Each of c classes gets _LEVEL / c.
_LEANING = 0.02  # The p-value at which a symptom can name a difference that has been found.
_COLLAPSED, _COLLAPSED_INPUT = 0.4, 0.15  # Diversity. One input's outputs share most of an image.
_REPEAT = 0.25  # Of the median distance from a real sample to its nearest neighbour.
_NARROW = 0.25  # Spread along the data's directions. Heavy blur or noise leaves more than this.
_COPY_RATIOS = (0.7, 0.05)  # The second tells exact copies from the data's own near duplicates.
_VOTERS = 5  # The nearest real samples, which give a sample's apparent class.
Rows = np.ndarray
Symptom = tuple[str, str, Rows, Rows]  # The fault, the evidence, and real and fake examples.


class Diagnosis:
    """Rows are kept in a seeded shuffle, so that their first few are a random sample."""

    def __init__(self, pair: Pair, balls: PRDC, seed: int) -> None:
        if min(len(pair.x), len(pair.y)) < _LEAST:
            raise TooFewSamples(f"it needs at least {_LEAST} samples a side")
        self.pair, self.seed = pair, seed
        self.real, self.fake = (shuffled(s, seed).cpu().numpy() for s in (pair.x, pair.y))
        # Each list has the real side's array, and then the fake side's.
        self.copied = [(d < COPY).cpu().numpy() for d in (balls.real_depths, balls.depths)]
        self.names = sorted(pair.real_rows | pair.fake_rows, key=repr)
        codes = {name: code for code, name in enumerate(self.names)}
        self.codes = [np.array([codes[name] for name in s.labels]) for s in (pair.real, pair.fake)]
        self.places = [_places(self.codes[0], self.real), _places(self.codes[1], self.fake)]
        self.votes = [own.copy() for own in self.codes]  # The class that each sample looks like.
        for side, s in enumerate((pair.x, pair.y) if pair.classes else ()):
            rows, itself = (self.places[side] < _MOST).nonzero()[0], 1 - side
            voters = nearest(s[rows.tolist()], pair.x, itself + _VOTERS)[1][:, itself:]
            self.votes[side][rows] = mode(self.codes[0][voters.numpy()], 1).mode

    def run(self, labels: Sequence[str]) -> list[Finding]:
        """Tests these classes, and then all those without a finding as one set."""
        real, fake, findings = self.real, self.fake, []
        if self.pair.classes:
            a, b = (np.bincount(codes, minlength=len(self.names)) for codes in self.codes)
            # Good-Turing: the share that chance misses is about that of the classes drawn once.
            if excess(b[self.codes[0]] == 0, b[self.codes[1]] == 1).p < _LEVEL:
                for name in filter(None, (self.names[code] for code in (b == 0).nonzero()[0])):
                    rows = self.pair.real_rows[name]
                    findings.append(Finding("lacks_modes", name, "Never generated.", rows, []))
            shared, wanted = np.minimum(a, b), set(labels)
            tested = [c for c in (shared >= _LEAST).nonzero()[0] if self.names[c] in wanted]
            for code in tested:
                own = real[self.codes[0][real] == code], fake[self.codes[1][fake] == code]
                if found := self._findings(self.names[code], *own, _LEVEL / len(tested)):
                    findings += found
                    shared[code] = 0
            # Equal counts in each class, since whoever samples the generator sets the proportions.
            real = real[(self.places[0] < shared[self.codes[0]])[real]]
            fake = fake[(self.places[1] < shared[self.codes[1]])[fake]]
            if not findings and len(real) < _LEAST:
                raise TooFewSamples(f"it needs at least {_LEAST} samples a side in shared classes")
        if len(real) >= _LEAST:
            findings += self._findings(None, real, fake, _LEVEL)
        return sorted(findings, key=lambda finding: list(FAULTS).index(finding.fault))

    def _findings(self, label: str | None, real: Rows, fake: Rows, level: float) -> list[Finding]:
        first: dict[str, Finding] = {}
        for fault, evidence, real_rows, fake_rows in self._symptoms(real, fake, level):
            first.setdefault(fault, Finding(fault, label, evidence, real_rows, fake_rows))
        return list(first.values())

    def _symptoms(self, real: Rows, fake: Rows, level: float) -> Iterator[Symptom]:
        """Collapse, copies and repeats come first, since they would upset the later tests."""
        pair = self.pair
        by_input = not pair.classes and pair.conditional and len(pair.fake_rows) ** 2 > len(fake)
        copies = excess(self.copied[1][fake], self.copied[0][real])
        if copies.p < level:
            yield "copies", _more(copies, "all but equal a real one"), real[:0], fake[copies.marks]
        with contextlib.suppress(TooFewSamples):
            diversity = pair.diversity(pair.real.select(real), pair.fake.select(fake))
            if diversity < (_COLLAPSED_INPUT if by_input else _COLLAPSED):
                alike = fake[self.codes[1][fake] == self.codes[1][fake[0]]]
                yield "ignores_noise", f"Diversity is {diversity:.2f} of the data's.", real, alike
                return
        fake = fake[~copies.marks] if copies.p < level else fake
        if by_input:  # Outputs for one input are not independent samples.
            fake = fake[self.places[1][fake] == 0]
        found = self._of_sample(real[:_MOST], fake[:_MOST], level)
        yield from found or self._of_bins(real, fake, level)

    def _of_sample(self, real: Rows, fake: Rows, level: float) -> list[Symptom]:
        if len(fake) < _LEAST:
            return []
        x, y = self.pair.x[real].double(), self.pair.y[fake].double()
        among_x, among_y = (torch.cdist(s, s).fill_diagonal_(math.inf).cpu() for s in (x, y))
        close = max(_REPEAT * float(among_x.amin(1).median()), 1e-6 * float(x.norm(dim=1).mean()))
        # A sample is a repeat if an earlier one is close to it.
        of_x, of_y = ((among <= close).tril().any(1).numpy() for among in (among_x, among_y))
        found, kept, count = [], ~of_y, min(len(x), len(y))
        if (repeats := excess(of_y[:count], of_x[:count])).p < level:
            alike = (among_y <= close)[(among_y <= close).sum(1).argmax()].numpy()
            found.append(("lacks_modes", _more(repeats, "repeat another"), real, fake[alike]))
        controls, ratios = two_sample.neighbour_ratios(x, y)
        tests = (excess(ratios[kept] <= most, controls <= most) for most in _COPY_RATIOS)
        if (copies := min(tests, key=lambda test: test.p)).p < level:
            evidence = _more(copies, "are far nearer to one real image than to any other")
            found.append(("copies", evidence, real[:0], fake[kept][copies.marks]))
            kept[kept] = ~copies.marks
        if min((~of_x).sum(), kept.sum()) >= _LEAST:
            found += self._differences(real[~of_x], fake[kept], level)
        return found

    def _differences(self, real: Rows, fake: Rows, level: float) -> list[Symptom]:
        """If any test tells the two sets apart, names the difference by its strongest symptom."""
        x, y = self.pair.x[real].double(), self.pair.y[fake].double()
        of_x, of_y = two_sample.discriminant(x, y)
        outside, unreached = beyond(of_y, of_x), beyond(-of_x, -of_y)
        # Leave-one-out scores are correlated, which doubles the statistic's variance.
        separation = rank_z(of_y, of_x) / math.sqrt(2)
        far = beyond(*(gaps[:, 0] for gaps in reversed(two_sample.gaps(x, y))))
        wider = -rank_z(*two_sample.radii(x, y))
        wrong, like = self._misread(real, fake)
        tests = [outside.p, unreached.p, far.p, wrong.p, norm.sf(separation), norm.sf(abs(wider))]
        if min(tests) >= level:
            return []

        spread, along = two_sample.spreads(x, y)
        # Added noise is wider too, but not along the directions in which the data varies.
        widened = spread > 1.05 and along - 1 > (spread - 1) / 2
        if widened and norm.sf(wider) < _LEANING and separation < 1:
            return [("too_much_spread", f"It varies {spread:.2f} times as much.", real, fake)]
        # Dropped modes also put some fakes outside, but leave far more real samples unreached.
        unreal = outside.p < _LEANING and outside.share > 0.55 * unreached.share
        if wrong.p < _LEANING:
            if unreal:  # Poor images are misread too, but other classes do not explain them.
                misread = self._outside_apparent_classes(real, fake) < outside.share / 2
            else:
                misread = wrong.share - wrong.usual > unreached.share / 2
            if misread:
                return [("wrong_class", _more(wrong, f"look like {like}"), real, fake[wrong.marks])]
        if unreal or (far.p < _LEANING and far.share > unreached.share):
            worst = outside if unreal and outside.p < far.p else far
            evidence = f"{worst.share:.0%} of the images are unlike the real ones."
            if spread < 0.75:
                evidence += f" Diversity is {spread:.2f}, from that or from a partial collapse."
            found = [("poor_quality", evidence, real, fake[worst.marks])]
            if along < _NARROW:
                evidence = f"Along the data's own directions it varies only {along:.2f} as much."
                found.append(("lacks_modes", evidence, real, fake))
            return found
        if unreached.p < _LEANING:
            evidence = f"{unreached.share:.0%} of the real images are unlike any generated ones."
            return [("lacks_modes", evidence, real[unreached.marks], fake)]
        if spread < 0.95 and norm.sf(-wider) < _LEANING:
            return [("lacks_modes", f"It varies only {spread:.2f} as much.", real, fake)]
        return [("differs", "A test tells the two sets apart.", real, fake)]

    def _misread(self, real: Rows, fake: Rows) -> tuple[Excess, str]:
        """The fakes that look like another class: any, or the one that most of them do."""
        a, b = (
            np.where(v[r] == c[r], 0, v[r] + 1)
            for v, c, r in zip(self.votes, self.codes, (real, fake), strict=True)
        )
        shares = [np.bincount(s, minlength=len(self.names) + 1)[1:] / len(s) for s in (a, b)]
        code = int((shares[1] - shares[0]).argmax())
        one, other = excess(b == code + 1, a == code + 1), excess(b > 0, a > 0)
        most = 2 * (one.share - one.usual) > other.share - other.usual
        found, like = (one, f"class {self.names[code]}") if most else (other, "another class")
        return found._replace(p=min(one.p * len(self.names), other.p)), like

    def _outside_apparent_classes(self, real: Rows, fake: Rows) -> float:
        """The share of fakes that stay outside once real samples of their apparent classes join."""
        votes = self.votes[1][fake]
        counts = np.bincount(votes[votes != self.codes[1][fake]], minlength=len(self.names))
        joined = np.union1d(real, (self.places[0] < counts[self.codes[0]]).nonzero()[0])
        x, y = self.pair.x[joined].double(), self.pair.y[fake].double()
        of_x, of_y = two_sample.discriminant(x, y)
        return beyond(of_y, of_x).share

    def _of_bins(self, real: Rows, fake: Rows, level: float) -> Iterator[Symptom]:
        """In large sets, NDB's bins find modes that are too rare to show in a subsample."""
        if min(len(real), len(fake)) <= _MOST:
            return
        bins = ndb(self.pair.x[real], self.pair.y[fake], seed=self.seed)
        a, b = bins.real_counts.numpy(), bins.fake_counts.numpy()
        uneven = two_sample.uneven(a, b, level)
        if (rare := uneven & (3 * b / b.sum() < a / a.sum())).any():
            evidence = f"It rarely makes modes that hold {a[rare].sum() / a.sum():.1%} of the data."
            yield "lacks_modes", evidence, real[rare[bins.real_bins]], fake
        elif uneven.any():
            yield "differs", "Some modes get too many or too few images.", real, fake


def _places(codes: np.ndarray, order: Rows) -> np.ndarray:
    """Each sample's place in that order among the samples of its class."""
    rows = order[codes[order].argsort(kind="stable")]
    places = np.empty_like(rows)
    places[rows] = np.arange(len(rows)) - codes[rows].searchsorted(codes[rows])
    return places


def _more(found: Excess, symptom: str) -> str:
    return f"{found.share:.0%} of the images {symptom}, against {found.usual:.0%} of the real ones."
