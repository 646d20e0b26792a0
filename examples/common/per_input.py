"""Scores for a generator of several outputs for each input: a caption, or an image."""

import argparse
import json
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from common import features, report, training
from modegan import metrics

INPUTS, DRAWS, REAL = 100, 5, 500  # Inputs at most, outputs for each, and real images at most.
Extract = Callable[[Tensor], Tensor]  # From images in [-1, 1] to rows of features.


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--features", help=f"scores the result in these, such as {features.NAME}")


def extractor(name: str) -> Extract:
    training.require_scoring(name)
    try:
        network = features.resnet18_64px() if name == features.NAME else name
        return metrics.Evaluator(network, value_range=(-1, 1)).extract
    except OSError as error:
        raise SystemExit(error) from None


def edge_correlation(inputs: Tensor, outputs: Tensor) -> float:
    """Of edge strengths at 16 px, pair by pair. A change of colour or contrast leaves it at 1."""

    def edges(images: Tensor) -> Tensor:
        x = F.interpolate(images, 33, mode="area")
        strength = (x.diff(dim=2)[..., 1:].abs() + x.diff(dim=3)[..., 1:, :].abs()).mean(1)
        cells = F.avg_pool2d(strength, 2).flatten(1)
        return cells - cells.mean(1, keepdim=True)

    return float(F.cosine_similarity(edges(inputs), edges(outputs)).mean())


def class_accuracy(real: Tensor, real_labels: Tensor, fake: Tensor, fake_labels: Tensor) -> float:
    """The share of fakes whose nearest real sample has their label."""
    return float((real_labels[torch.cdist(fake, real).argmin(1)] == fake_labels).float().mean())


def save_scores(
    args: argparse.Namespace, step: int, real: Tensor, fake: Tensor, faithfulness: float
) -> None:
    """Takes features, with DRAWS fakes in a row for each input.

    Diversity is a share of the mean distance between two real images.
    """
    inputs = torch.arange(len(fake)) // DRAWS
    scores = {
        "diversity": metrics.input_diversity(fake, inputs) / float(torch.pdist(real).mean()),
        "faithfulness": faithfulness,
        "fid": metrics.fid(real, fake),
    }
    row = {"step": step, "features": args.features, "scores": scores}
    (args.out / "scores.json").write_text(json.dumps([row]))
    print(", ".join(f"{name} {value:.3f}" for name, value in scores.items()))


def save_picture(args: argparse.Namespace, shown: Tensor, outputs: Tensor) -> None:
    """A row has a real image, and then the outputs for its input."""
    outputs = outputs.unflatten(0, (-1, DRAWS)).expand(-1, -1, 3, -1, -1)
    rows = torch.cat([shown[:, None].expand(-1, -1, 3, -1, -1), outputs], 1)
    report.save_picture(args.out / "samples.png", {f"real, then {args.loss}": list(rows)})
