"""Times `modegan score` on two folders, against the packages that give the same scores.

Both run the Inception network with the same random weights, which cost what trained ones do.
"""

import argparse
import contextlib
import io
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
from PIL import Image
from sklearn.cluster import KMeans
from torch_fidelity import feature_extractor_inceptionv3 as inception
from torch_fidelity import utils

from modegan import score
from modegan.metrics import find_images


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    score.add_arguments(parser)
    args, times = parser.parse_args(), {}
    folders = str(args.real), str(args.fake)
    files = [[path for path, _ in find_images(folder)] for folder in folders]
    with tempfile.TemporaryDirectory() as scratch:
        args.weights, args.json = Path(scratch, "weights.pth"), True
        save_random_weights(args.weights)
        options = {
            "cuda": torch.cuda.is_available(),
            "feature_extractor_weights_path": args.weights,
            "samples_find_deep": True,
            "kid_subset_size": min(1000, *map(len, files)),
            "verbose": False,
        }
        with timed(times, "modegan score") as output:
            score.score(args)
        with timed(times, "torch-fidelity: FID, KID, IS"):
            theirs = torch_fidelity.calculate_metrics(
                input1=folders[1], input2=folders[0], fid=True, kid=True, isc=True, **options
            )
        with timed(times, "features for prdc"):
            network = utils.create_feature_extractor("inception-v3-compat", ["2048"], **options)
            inputs = {"input1": folders[0], "input2": folders[1], **options}
            rows = [utils.extract_featuresdict_from_input_id(i, network, **inputs) for i in (1, 2)]
    with timed(times, "prdc"):
        balls = prdc.compute_prdc(*(side["2048"].numpy() for side in rows), 5)
    with timed(times, "k-means on pixels, for NDB"):
        real, fake = (np.float32([np.ravel(Image.open(f)) for f in side]) for side in files)
        KMeans(min(100, len(real) // 20), n_init=1, random_state=0).fit(real).predict(fake)

    ours, seconds = json.loads(output.getvalue())["scores"], times.pop("modegan score")
    np.testing.assert_allclose(ours["fid"], theirs["frechet_inception_distance"], rtol=1e-3)
    np.testing.assert_allclose(ours["coverage"], balls["coverage"], atol=0.01)
    total = sum(times.values())
    print(f"{total / seconds:.2f}x as fast as the peers one after another")
    print(f"{(total - times['features for prdc']) / seconds:.2f}x if they share one extraction")


if __name__ == "__main__":
    main()
