"""`modegan score`: compares two folders or files of images."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from modegan import metrics
from modegan.metrics.checks import check_count

if TYPE_CHECKING:
    from modegan.metrics.inputs.sources import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a folder or zip of images, with any classes as subfolders, or a .npy or .npz file"
    add = parser.add_argument
    real = f"{kinds}; saved statistics; or mu and sigma. Without it, only diversity is scored"
    add("real", type=Path, nargs="?", metavar="REAL", help=real)
    add("fake", type=Path, metavar="FAKE", help=kinds)
    features = "inception, dinov2, dinov2-large, pixels or a timm name"
    add("--features", metavar="NAME", help=f"{features} (default: that of REAL, or inception)")
    add("--weights", type=Path, metavar="FILE", help="of the network, in place of a download")
    add("--max-images", type=int, metavar="N", help="score a seeded sample of each side")
    add("--json", action="store_true", help="print everything as JSON")
    add("--report", type=Path, metavar="FILE", help="write the collapse report, an HTML page")
    add("--save-real", type=Path, metavar="FILE", help="save REAL's statistics, to use as REAL")
    add("--save-pictures", action="store_true", help="put thumbnails in the saved statistics")
    for flag, whose in ("", "both sides' (default: 0 1)"), ("real-", "REAL's"), ("fake-", "FAKE's"):
        about = f"the range of floating-point images: {whose}"
        add(f"--{flag}range", type=float, nargs=2, metavar=("LOW", "HIGH"), help=about)
    names = "fid kid is prdc ndb diversity vendi input_diversity diagnosis"
    add("--metrics", nargs="+", metavar="NAME", help=f"some of {names}")
    add("--no-floor", action="store_true", help="skip what a perfect generator would score")
    add("--no-classes", action="store_true", help="skip the scores for each class")
    add("--k", type=int, default=5, help="neighbours in precision and coverage (default: 5)")
    add("--bins", type=int, help="for NDB (default: one for 20 real images, and 100 at most)")
    add("--seed", type=int, default=0)
    add("--device", help="default: cuda if there is one")


def score(args: argparse.Namespace) -> None:
    evaluator_type = metrics.Evaluator  # First, since it explains a missing extra.
    from modegan.metrics import comparison, report

    _check(args)
    features, stored, sources = _inputs(args)
    evaluator = evaluator_type(
        features,
        weights=args.weights,
        value_range=args.range or (0, 1),
        metrics=args.metrics or (comparison.METRICS if args.real else comparison.ONE_SET),
        k=args.k,
        bins=args.bins,
        seed=args.seed,
        floor=not args.no_floor,
        per_class=not args.no_classes,
        pictures=100_000 if args.report or args.save_pictures else 0,
        progress=True,
    ).to(_device(args.device))
    if stored:
        evaluator.load_real(args.real)
    notes = _feed(evaluator, sources, args)
    result = evaluator._compare(local=True)
    result.summary["notes"] += notes
    text = json.dumps(result.summary, indent=2) if args.json else report.as_text(result.summary)
    encoding = sys.stdout.encoding or "utf-8"
    try:  # The scores come first, in case the disk is full. A closed pipe must not cost the report.
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    finally:
        if args.report:
            report.write(result, args.report)


def _check(args: argparse.Namespace) -> None:
    """Fails before the long part, and keeps an output from replacing an input."""
    if args.max_images is not None:
        check_count("--max-images", args.max_images, 2)
    if args.save_real and not args.real:
        raise ValueError("--save-real needs both REAL and FAKE")
    for path in filter(None, (args.real, args.fake)):
        if not path.exists():
            raise FileNotFoundError(f"there is no {path}")
    taken = {path.resolve() for path in (args.real, args.fake, args.weights) if path}
    for path in filter(None, (args.report, args.save_real)):
        if path.is_dir() or path.resolve() in taken:
            raise ValueError(f"cannot write {path}: it is a folder, or named in another argument")
        path.parent.mkdir(parents=True, exist_ok=True)
        taken.add(path.resolve())


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use --device {name}: {error}") from None


def _inputs(args: argparse.Namespace) -> tuple[str, bool, dict[str, "Source"]]:
    """Returns the features' name, whether REAL has statistics to load, and the sides to read."""
    from modegan.metrics.extractors import GIVEN, INCEPTION
    from modegan.metrics.inputs.sources import contents, open_source
    from modegan.metrics.statistics_file import extractor_name

    real, sources = contents(args.real) if args.real else set(), {}
    if "samples" not in contents(args.fake):
        raise ValueError(f"{args.fake} is saved statistics, which can be REAL but not FAKE")
    if "samples" in real:
        sources["real"] = open_source(args.real)
    sources["fake"] = open_source(args.fake)
    if "modegan" in real:
        usual = extractor_name(args.real)
    elif sources["fake"].has_features:
        usual = GIVEN
    elif "mu" not in real or "mu_s" in real or "_legacy_tensorflow_" in args.real.name:
        usual = "inception"  # ADM's files also hold spatial statistics, mu_s and sigma_s.
    else:  # clean-fid puts its mode in the file's name.
        usual = "inception-clean-fid" if "_clean_" in args.real.name else "inception-pytorch-fid"
    features = args.features or usual
    for side, source in sources.items():
        if source.has_features != (features == GIVEN):
            held = f"{getattr(args, side)} holds {'features' if source.has_features else 'images'}"
            raise ValueError(f"{held}, which do not go with features {features!r}")
    # ADM's mu is Inception's, so other features can use only the images beside it.
    moments = "mu" in real and ("real" not in sources or features in INCEPTION)
    return features, "modegan" in real or moments, sources


def _feed(
    evaluator: "metrics.Evaluator", sources: dict[str, "Source"], args: argparse.Namespace
) -> list[str]:
    """Reads both sides under one progress bar, which shows the time left. Returns any notes."""
    from tqdm import tqdm

    chosen = {side: source.sample(args.max_images, args.seed) for side, source in sources.items()}
    total = sum(map(len, chosen.values()))
    with tqdm(desc="features", total=total, unit="image", leave=False, smoothing=0.05) as bar:
        for side in "real", "fake":
            if side == "fake" and args.save_real:
                evaluator.save_real(args.save_real, pictures=args.save_pictures)
            for images, labels in sources[side].batches(chosen[side]) if side in sources else ():
                try:
                    value_range = getattr(args, f"{side}_range")
                    evaluator.update(images, side == "real", labels, value_range=value_range)
                except (TypeError, ValueError) as error:
                    hint = f"; state it with --{side}-range LOW HIGH" * (
                        "stated range" in str(error)
                    )
                    raise ValueError(f"{getattr(args, side)}: {error}{hint}") from None
                bar.update(len(images))
    if "real" in sources and len(chosen["real"]) < (count := len(sources["real"].labels)):
        return [f"Copies were looked for in only {len(chosen['real']):,} of {count:,} real images."]
    return []
