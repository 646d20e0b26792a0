"""Times `modegan score` on two folders, against the packages that give the same scores.

Both run Inception with the same random weights, which cost what trained ones do. With
`--features dinov2`, the peers get their features from a plain loop over timm's model.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import prdc
import torch
import torch_fidelity
from metrics import fidelity_fid
from PIL import Image
from sklearn.cluster import KMeans
from torch import Tensor
from torch_fidelity import feature_extractor_inceptionv3 as inception
from torch_fidelity import metric_kid, utils
from torchvision import transforms

from modegan import score
from modegan.metrics import extractors, find_images


def save_random_weights(path: Path) -> None:
    with (
        mock.patch.object(inception, "load_state_dict_from_url"),
        mock.patch.object(torch.nn.Module, "load_state_dict"),
    ):
        network = inception.FeatureExtractorInceptionV3("", ["2048"])
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    torch.save(network.state_dict(), path)


@contextlib.contextmanager
def timed(times: dict[str, float], name: str) -> Iterator[io.StringIO]:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        yield output
    times[name] = time.perf_counter() - start
    print(f"{name:32}{times[name]:8.1f} s", flush=True)


def inception_peers(
    args: argparse.Namespace, subset_size: int, times: dict[str, float]
) -> tuple[float, list[Tensor]]:
    """Returns FID, and each side's features."""
    folders = str(args.real), str(args.fake)
    options = {
        "cuda": torch.cuda.is_available(),
        "feature_extractor_weights_path": args.weights,
        "samples_find_deep": True,
        "kid_subset_size": subset_size,
        "verbose": False,
    }
    with timed(times, "torch-fidelity: FID, KID, IS"):
        scores = torch_fidelity.calculate_metrics(
            input1=folders[1], input2=folders[0], fid=True, kid=True, isc=True, **options
        )
    with timed(times, "features for prdc"):
        network = utils.create_feature_extractor("inception-v3-compat", ["2048"], **options)
        inputs = {"input1": folders[0], "input2": folders[1], **options}
        rows = [utils.extract_featuresdict_from_input_id(i, network, **inputs) for i in (1, 2)]
    return scores["frechet_inception_distance"], [side["2048"] for side in rows]


@torch.inference_mode()
def dinov2_peers(
    files: list[list[Path]], subset_size: int, times: dict[str, float]
) -> tuple[float, list[Tensor]]:
    """The same. timm's model gets Meta's position embeddings, so that the scores compare."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with timed(times, "timm loop"):
        model = extractors.create("dinov2", None).network.model.to(device)
        normalize = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])

        def read(path: Path) -> Tensor:
            image = Image.open(path).convert("RGB").resize((224, 224), Image.BICUBIC)
            return normalize(transforms.functional.to_tensor(image))

        def run(paths: tuple[Path, ...]) -> Tensor:
            return model(torch.stack(list(map(read, paths))).to(device)).cpu()

        rows = [torch.cat(list(map(run, itertools.batched(side, 32)))) for side in files]
    with timed(times, "torch-fidelity: FID, KID"):
        metric_kid.kid_features_to_metric(*rows, kid_subset_size=subset_size, verbose=False)
        return fidelity_fid(*rows), rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    score.add_arguments(parser)
    args, times = parser.parse_args(), {}
    files = [[path for path, _ in find_images(folder)] for folder in (args.real, args.fake)]
    subset_size, dinov2 = min(1000, *map(len, files)), args.features == "dinov2"
    importlib.import_module("timm" if dinov2 else "torch_fidelity")  # Neither side pays for it.
    with tempfile.TemporaryDirectory() as scratch:
        args.json, args.report = True, Path(scratch, "report.html")
        if not dinov2:
            args.weights = Path(scratch, "weights.pth")
            save_random_weights(args.weights)
        with timed(times, "modegan score") as output:
            score.score(args)
        peers, given = (dinov2_peers, files) if dinov2 else (inception_peers, args)
        fid, rows = peers(given, subset_size, times)
    with timed(times, "prdc"):
        balls = prdc.compute_prdc(*(side.numpy() for side in rows), 5)
    with timed(times, "k-means on pixels, for NDB"):
        small = ([Image.open(f).convert("RGB").resize((32, 32)) for f in side] for side in files)
        real, fake = (np.float32(list(map(np.ravel, side))) for side in small)
        KMeans(min(100, len(real) // 20), n_init=1, random_state=0).fit(real).predict(fake)

    ours, seconds = json.loads(output.getvalue())["scores"], times.pop("modegan score")
    for name, theirs in {"fid": fid, **balls}.items():
        print(f"{name:12}{ours[name]:12.4f}{theirs:12.4f}")
        np.testing.assert_allclose(ours[name], theirs, rtol=1e-3, atol=0.01)
    total = sum(times.values())
    print(f"{total / seconds:.2f}x as fast as the peers one after another")
    if not dinov2:
        print(f"{(total - times['features for prdc']) / seconds:.2f}x if they share one extraction")


if __name__ == "__main__":
    main()
