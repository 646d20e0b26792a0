"""Plants faults in real images, and counts how often the diagnosis names them rightly.

The "generator" is a second part of the data set, so without a planted fault it is perfect.
"""

import argparse
import io
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

from modegan import metrics
from modegan.metrics import extractors

ALTERED = 3  # The classes whose images are also blurred, made noisy, and so on.
ALTERATIONS = ("blur 0.5", "blur 1.5", "noise 8", "noise 32", "jitter", "jpeg")
Features = dict[str, np.ndarray]  # For "clean" and each alteration: (classes, images, features).


def altered(images: list[Image.Image], how: str, random: np.random.Generator) -> list[Image.Image]:
    """Alters the class's second half, which plays the fakes. JPEG copies are of the first."""
    (name, *amount), half = how.split(), len(images) // 2

    def noisy(image: Image.Image, deviation: float) -> Image.Image:
        pixels = np.asarray(image) + random.normal(0, deviation, (*image.size, 3))
        return Image.fromarray(pixels.round().clip(0, 255).astype("u1"))

    def saved_again(image: Image.Image) -> Image.Image:
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        return Image.open(file)

    if name == "blur":  # The radius is in pixels at 32 px.
        blur = ImageFilter.GaussianBlur(float(amount[0]) * images[0].width / 32)
        return [image.filter(blur) for image in images[half:]]
    if name == "noise":
        return [noisy(image, float(amount[0])) for image in images[half:]]
    if name == "jitter":
        return [noisy(images[half], 4) for _ in range(half)]
    return [saved_again(image) for image in images[:half]]


def extract(args: argparse.Namespace) -> Features:
    random, files = np.random.default_rng(0), defaultdict(list)
    for path, label in metrics.find_images(args.data):
        files[label].append(path)
    extractor = extractors.create(args.features, None)
    if args.bfloat16:
        network = extractor.network
        network.forward = torch.autocast("cpu", torch.bfloat16)(network.forward)

    def rows(images: list[Image.Image]) -> np.ndarray:
        return extractor(
            torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), torch.device("cpu")
        )

    found = defaultdict(list)
    for place, paths in enumerate(files.values()):
        chosen = (paths[i] for i in random.permutation(len(paths))[: 2 * args.count])
        images = [ImageOps.fit(metrics.read_image(path), (args.size,) * 2) for path in chosen]
        found["clean"].append(rows(images))
        for how in ALTERATIONS if place < ALTERED else ():
            found[how].append(rows(altered(images, how, random)))
    return {name: np.stack(parts) for name, parts in found.items()}


@dataclass
class Case:
    """Both sides have an array for each class. `expected` has pairs of a fault and a class."""

    name: str
    real: list[np.ndarray]
    fake: list[np.ndarray]
    expected: set[tuple[str, str | None]]
    clear: bool = False
    labelled: bool = True


def changed(features: Features, c: int) -> Iterator[tuple[str, str, bool, np.ndarray]]:
    """Yields a name, the fault, whether it is clear, and the faulty fakes of class c."""
    real, fake = np.split(features["clean"][c], 2)

    def mixed(faulty: np.ndarray, share: float) -> np.ndarray:
        count = round(share * len(fake))
        return np.concatenate([faulty[:count], fake[count:]])

    yield "one image, jittered", "ignores_noise", True, features["jitter"][c]
    for scale in 0, 0.25, 0.6:
        shrunk = fake[0] + scale * (fake - fake[0])
        yield f"spread x {scale}", "ignores_noise", scale < 0.5, shrunk
    for scale in 1.1, 1.4, 2:
        widened = fake.mean(0) + scale * (fake - fake.mean(0))
        yield f"spread x {scale}", "too_much_spread", scale > 1.2, widened
    for times in 2, 5:
        repeats = fake[: len(fake) // times].repeat(times, 0)
        yield f"each image {times} times", "lacks_modes", times > 2, repeats
    for how in "blur 0.5", "noise 8":
        yield how, "poor_quality", False, features[how][c]
    for share in 0.1, 0.5, 1:
        for how in "blur 1.5", "noise 32":
            yield f"{share:.0%} {how}", "poor_quality", share > 0.1, mixed(features[how][c], share)
        yield f"{share:.0%} exact copies", "copies", share > 0.1, mixed(real, share)
        yield f"{share:.0%} JPEG copies", "copies", share > 0.1, mixed(features["jpeg"][c], share)


def faulty_cases(features: Features) -> Iterator[Case]:
    real, fake = (list(half) for half in np.split(features["clean"], 2, 1))
    classes, count = len(real), len(real[0])
    changes = [list(changed(features, c)) for c in range(ALTERED)]
    for alike in zip(*changes, strict=True):
        name, fault, clear, _ = alike[0]
        for c, (*_, faulty) in enumerate(alike):  # In one class of many.
            planted = [*fake[:c], faulty, *fake[c + 1 :]]
            yield Case(name, real, planted, {(fault, str(c))}, clear)
        # In a whole set with no labels. Several classes that each ignore the noise would be modes.
        used = 1 if name.startswith(("spread", "one")) else ALTERED
        planted = [faulty for *_, faulty in alike[:used]]
        yield Case(name, real[:used], planted, {(fault, None)}, clear, labelled=False)

    for c in range(ALTERED):
        for share in 0.1, 0.5, 1:
            swapped, other, cut = list(fake), c + 4, round(share * count)
            for a, b in (c, other), (other, c):
                swapped[a] = np.concatenate([fake[b][:cut], fake[a][cut:]])
            expected = {("wrong_class", str(c)), ("wrong_class", str(other))}
            yield Case(f"{share:.0%} of two classes swapped", real, swapped, expected, share > 0.1)
        absent = [f[:0] if i == c else f for i, f in enumerate(fake)]
        yield Case("a class is absent", real, absent, {("lacks_modes", str(c))}, True)
        a, b = real[c:] + real[:c], fake[c:] + fake[:c]
        for tenths in 1, 4, 9:
            kept, name = b[round(classes * tenths / 10) :], f"{tenths}0% of the classes dropped"
            yield Case(name, a, kept, {("lacks_modes", None)}, tenths > 1, labelled=False)
        for dropped in 1, 2, 4:  # Five classes become the modes of one.
            merged = [np.concatenate(a[:5]), *a[5:]], [np.concatenate(b[dropped:5]), *b[5:]]
            name = f"{dropped} of a class's 5 modes dropped"
            yield Case(name, *merged, {("lacks_modes", "0")}, dropped > 1)


def healthy_cases(features: Features, runs: int) -> Iterator[Case]:
    """New splits of the data: even and uneven, with and without labels, with drawn class counts."""
    random, clean = np.random.default_rng(1), features["clean"]
    for run in range(runs):
        size, share = clean.shape[1], (0.5, 0.25, 0.75)[run % 3]
        shuffled = [random.permutation(rows) for rows in clean]
        cuts = (
            random.binomial(size, share, len(clean))
            if run % 4 > 1
            else [int(size * share)] * len(clean)
        )
        real, fake = zip(
            *(np.split(rows, [cut]) for rows, cut in zip(shuffled, cuts, strict=True)), strict=True
        )
        yield Case("healthy", list(real), list(fake), set(), labelled=run % 2 == 0)


def evaluate(case: Case, **options: object) -> dict:
    evaluator = metrics.Evaluator("given", **options)
    for real, side in (True, case.real), (False, case.fake):
        for label, rows in enumerate(side):
            evaluator.update(rows, real, [label] * len(rows) if case.labelled else None)
    return evaluator.compute()


def diagnose(features: Features, runs: int) -> None:
    totals, rows = Counter(), defaultdict(list)
    for case in [*faulty_cases(features), *healthy_cases(features, runs)]:
        findings = evaluate(case, metrics="diagnosis", floor=False)["findings"]
        found = {(finding["fault"], finding["class"]) for finding in findings}
        kind = "clear" if case.clear else "faint" if case.expected else "healthy"
        totals.update({(kind, "runs"): 1, (kind, "any finding"): bool(found)})
        totals.update(
            {(kind, "named"): case.expected <= found, (kind, "alone"): case.expected == found}
        )
        if found != case.expected:
            rows[kind, case.name].append("+".join(sorted(f"{f}:{c}" for f, c in found)) or "none")
    for (kind, name), outcomes in sorted(rows.items()):
        print(f"{kind:8}{name:32}{', '.join(outcomes)}")
    for kind in "clear", "faint":
        counts = (
            f"{part} {totals[kind, part]}" for part in ("runs", "any finding", "named", "alone")
        )
        print(f"{kind} faults: {', '.join(counts)}")
    print(f"healthy runs with any finding: {totals['healthy', 'any finding']} of {runs}")


def floors(features: Features, runs: int) -> None:
    """Prints a perfect generator's mean score over its mean floor, and FID's worst single run."""
    rows, random = np.concatenate(features["clean"]), np.random.default_rng(2)
    for n, m in (50, 50), (100, 1000), (1000, 100), (500, 500), (2000, 2000), (300, 5000):
        if n + m > len(rows):
            continue
        draws = (random.permutation(rows) for _ in range(runs))
        cases = (Case("", [x[:n]], [x[n : n + m]], set(), labelled=False) for x in draws)
        names = ["fid", "prdc", "ndb", "diversity", "vendi"]
        results = [evaluate(case, metrics=names) for case in cases]
        line = f"{n:5} real {m:5} fake:"
        for name in "fid", "precision", "recall", "density", "coverage", "jsd", "vendi":
            score, floor = (
                np.array([r[part][name] for r in results]) for part in ("scores", "floor")
            )
            line += f" {name} {score.mean() / floor.mean():.2f}"
            line += f" (worst {np.abs(score / floor - 1).max():.0%})" if name == "fid" else ""
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with a subfolder for 10 or more classes")
    parser.add_argument("--features", default="dinov2")
    parser.add_argument("--count", type=int, default=100, help="images of a class on each side")
    parser.add_argument(
        "--size", type=int, default=32, help="in pixels, to which images are fitted"
    )
    parser.add_argument("--runs", type=int, default=36, help="without a fault")
    parser.add_argument("--bfloat16", action="store_true", help="run the network faster")
    parser.add_argument("--cache", type=Path, help="an .npz file that keeps the features")
    parser.add_argument("--floors", action="store_true", help="measure the floors instead")
    args = parser.parse_args()
    if args.cache and args.cache.exists():
        features = dict(np.load(args.cache))
    else:
        features = extract(args)
        if args.cache:
            np.savez(args.cache, **features)
    (floors if args.floors else diagnose)(features, args.runs)


if __name__ == "__main__":
    main()
