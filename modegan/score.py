"""`modegan score`: compares two folders or files of images."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from modegan import metrics

if TYPE_CHECKING:
    from modegan.metrics.sources import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a folder of images, flat or with a subfolder for each class, or a .npy or .npz file"
    add = parser.add_argument
    add("real", type=Path, metavar="REAL", help=f"{kinds}, or saved statistics")
    add("fake", type=Path, metavar="FAKE", help=kinds)
    add(
        "--features",
        metavar="NAME",
        help="inception, dinov2, pixels or a timm name (default: that of REAL, or inception)",
    )
    add("--weights", type=Path, metavar="FILE", help="of the network, in place of a download")
    add("--json", action="store_true", help="print everything as JSON")
    add("--report", type=Path, metavar="FILE", help="write the collapse report, an HTML page")
    add("--save-real", type=Path, metavar="FILE", help="save REAL's statistics, to use as REAL")
    add("--save-pictures", action="store_true", help="put thumbnails in the saved statistics")
    add(
        "--range",
        type=float,
        nargs=2,
        default=(0, 1),
        metavar=("LOW", "HIGH"),
        help="of floating-point images (default: 0 1)",
    )
    add("--metrics", nargs="+", metavar="NAME", help="some of fid kid is prdc ndb diversity")
    add("--no-floor", action="store_true", help="skip the real-against-real scores")
    add("--no-classes", action="store_true", help="skip the scores for each class")
    add("--k", type=int, default=5, help="neighbours in precision and coverage (default: 5)")
    add("--bins", type=int, help="for NDB (default: one for 20 real images, and 100 at most)")
    add("--seed", type=int, default=0)
    add("--device", help="default: cuda if there is one")


def score(args: argparse.Namespace) -> None:
    evaluator_type = metrics.Evaluator  # First, since it explains a missing extra.
    from modegan.metrics import comparison, extractors, report, sides, sources

    _check_paths(args)
    if sources.is_statistics(args.fake):
        raise ValueError(f"{args.fake} is saved statistics, which can be REAL but not FAKE")
    real = None if sources.is_statistics(args.real) else sources.open_source(args.real)
    fake = sources.open_source(args.fake)
    usual = extractors.GIVEN if fake.has_features else "inception"
    features = args.features or (usual if real else sides.read_header(args.real)["extractor"])
    for path, source in (args.real, real), (args.fake, fake):
        if source and source.has_features != (features == extractors.GIVEN):
            content = "features" if source.has_features else "images"
            raise ValueError(f"{path} holds {content}, which do not go with features {features!r}")
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use --device {device}: {error}") from None

    evaluator = evaluator_type(
        features,
        weights=args.weights,
        value_range=args.range,
        metrics=args.metrics or comparison.METRICS,
        k=args.k,
        bins=args.bins,
        seed=args.seed,
        floor=not args.no_floor,
        per_class=not args.no_classes,
        pictures=100_000 if args.report or args.save_pictures else 0,
        progress=True,
    ).to(device)
    if real is None:
        evaluator.load_real(args.real)
    else:
        _feed(evaluator, args.real, real, True)
    if args.save_real:
        evaluator.save_real(args.save_real, pictures=args.save_pictures)
    _feed(evaluator, args.fake, fake, False)
    summary = evaluator.report(args.report) if args.report else evaluator.compute()
    text = json.dumps(summary, indent=2) if args.json else report.as_text(summary)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _check_paths(args: argparse.Namespace) -> None:
    """Fails before the long part, and keeps an output from replacing an input."""
    for path in args.real, args.fake:
        if not path.exists():
            raise FileNotFoundError(f"there is no {path}")
    taken = {path.resolve() for path in (args.real, args.fake, args.weights) if path}
    for path in filter(None, (args.report, args.save_real)):
        if path.is_dir() or path.resolve() in taken:
            raise ValueError(f"cannot write {path}: it is a folder, or named in another argument")
        path.parent.mkdir(parents=True, exist_ok=True)
        taken.add(path.resolve())


def _feed(evaluator: "metrics.Evaluator", path: Path, source: "Source", real: bool) -> None:
    from tqdm import tqdm

    with tqdm(
        desc="real" if real else "fake", total=source.count, unit="image", leave=False
    ) as bar:
        for images, labels in source.batches:
            try:
                evaluator.update(images, real, labels)
            except (TypeError, ValueError) as error:
                hint = "; state it with --range LOW HIGH" if "stated range" in str(error) else ""
                raise ValueError(f"{path}: {error}{hint}") from None
            bar.update(len(images))
