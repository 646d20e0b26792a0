"""Times the metrics, from features, against the packages that compute them today."""

import argparse
import contextlib
import io
import platform
import warnings
from collections.abc import Callable, Iterator

import machine
import prdc
import torch
from timing import race
from torch import Tensor
from torch_fidelity import metric_fid, metric_kid, metric_prc
from torchmetrics.image import FrechetInceptionDistance, KernelInceptionDistance

from modegan import metrics

Contenders = dict[str, Callable[[], float]]
SIZES = ["1000x2048", "3000x384", "10000x512", "10000x2048"]


def features(count: int, width: int, shift: float) -> Tensor:
    """Like a network's: clustered, not negative, and with a spectrum that falls as a power."""
    shared = torch.Generator().manual_seed(0)
    basis = torch.randn(width, width, generator=shared) / torch.arange(1, width + 1)[:, None] ** 0.7
    clusters = torch.randn(30, width, generator=shared)
    latent = clusters[torch.randint(30, (count,))] + torch.randn(count, width)
    return (latent @ basis / 6 + 0.3 + shift).relu()


class Given(torch.nn.Identity):
    """Stands in for a network, so that torchmetrics takes features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_features = width


def torchmetrics_score(kind: type, real: Tensor, fake: Tensor) -> float:
    metric = kind(feature=Given(real.shape[1]))
    for side in real, fake:
        for batch in side.split(1000):
            metric.update(batch, real=side is real)
    score = metric.compute()
    return float(score[0] if isinstance(score, tuple) else score)


def fidelity_fid(real: Tensor, fake: Tensor) -> float:
    statistics = map(metric_fid.fid_features_to_statistics, (real, fake))
    return metric_fid.fid_statistics_to_metric(*statistics, False)[metric_fid.KEY_METRIC_FID]


def fidelity_kid(real: Tensor, fake: Tensor) -> float:
    scores = metric_kid.kid_features_to_metric(real, fake, verbose=False)
    return scores[metric_kid.KEY_METRIC_KID_MEAN]


def fidelity_precision(real: Tensor, fake: Tensor) -> float:
    return metric_prc.prc_features_to_metric(fake, real, prc_neighborhood=5, verbose=False)[
        "precision"
    ]


def prdc_precision(real: Tensor, fake: Tensor) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        return prdc.compute_prdc(real.numpy(), fake.numpy(), 5)["precision"]


def contests(real: Tensor, fake: Tensor) -> Iterator[tuple[str, Contenders, float]]:
    """Yields a name, contenders, and how closely their results must agree."""
    fid = {
        "modegan": lambda: metrics.fid(real, fake),
        "torch-fidelity": lambda: fidelity_fid(real, fake),
        "torchmetrics": lambda: torchmetrics_score(FrechetInceptionDistance, real, fake),
    }
    yield "FID", fid, 1e-4
    kid = {
        "modegan": lambda: metrics.kid(real, fake).mean,
        "torch-fidelity": lambda: fidelity_kid(real, fake),
        "torchmetrics": lambda: torchmetrics_score(KernelInceptionDistance, real, fake),
    }
    yield "KID", kid, 0.1  # Each draws its own subsets.
    balls = {
        "modegan": lambda: metrics.prdc(real, fake).precision,
        "torch-fidelity": lambda: fidelity_precision(real, fake),
        "prdc": lambda: prdc_precision(real, fake),
    }
    yield "PRDC", balls, 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help="as SAMPLESxFEATURES")
    parser.add_argument("--only", nargs="+", default=["FID", "KID", "PRDC"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="run modegan alone, for its peak")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torchmetrics")
    warnings.filterwarnings("ignore", "FID from")
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for size in args.sizes:
        torch.manual_seed(1)
        count, width = map(int, size.split("x"))
        real, fake = features(count, width, 0), features(count, width, 0.1)
        for name, contenders, tolerance in contests(real, fake):
            if name not in args.only:
                continue
            if args.memory:
                peak = machine.peak_bytes(contenders["modegan"], real.device)
                print(f"{name:5}{size:>12}{peak / 1e9:8.2f} GB beyond the inputs", flush=True)
                continue
            results: dict[str, float] = {}
            steps = {
                who: lambda who=who, run=run, results=results: results.update({who: run()})
                for who, run in contenders.items()
            }
            times = race(steps, real.device, 0, args.rounds, rest=0.3, warm=True)
            ours, value = times.pop("modegan"), results["modegan"]
            row = f"{name:5}{size:>12}{ours:8.3f} s"
            for who, seconds in times.items():
                gap = value / results[who] - 1
                if abs(gap) > tolerance:
                    raise SystemExit(f"{name} at {size} is {gap:+.1e} off {who}'s")
                row += f"  {who} {seconds / ours:5.2f}x ({gap:+.0e})"
            print(row, flush=True)


if __name__ == "__main__":
    main()
