"""Writes images from a checkpoint, in a subfolder for each class, as modegan score reads them."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import checkpoint, report, training
from papers.fabric_dcgan import FabricDCGAN
from papers.mmmgan import MMMGAN
from papers.pgcgan import PGCGAN
from papers.ss_sagan import SSSAGAN

MODELS = {model.__name__: model for model in (MMMGAN, PGCGAN, FabricDCGAN, SSSAGAN)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument("--count", type=training.positive, default=100, help="for each class")
    parser.add_argument("--out", type=Path, help="default: samples, beside the checkpoint")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    state, out = checkpoint.load(args.checkpoint), args.out or args.checkpoint.parent / "samples"
    known = state["settings"]["classes"]
    for name in args.classes or known:
        if name not in known:
            parser.error(f"there is no class {name!r}: choose from {known}")
        if any((out / name).glob("*")):
            parser.error(f"{out / name} is not empty: choose another --out")

    gan = training.build(MODELS[state["settings"]["model"]], state["settings"])
    gan.load_state_dict(state["model"])
    gan.to(args.device).schedule(state["step"])
    for name in args.classes or known:
        (out / name).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(gan.images(known.index(name), args.count, args.seed)):
            report.to_picture(image).save(out / name / f"{index:06}.png")
    print(f"The images are in {out}")


if __name__ == "__main__":
    main()
