"""Compares MMMLoss with other cures for collapse. Run it again to resume, or to see the table."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import checkpoint, report, training
from common.loop import Loop
from study.methods import METHODS, RIVALS
from study.tasks import COUNTED, TASKS, Bench

TUNING_SEED = 100
TUNED_ON = {"cifar": "cifar", "stacked": "stacked", "healthy": "cifar", "fashion": "cifar"}
Scores = dict[str, float]


class Run(NamedTuple):
    task: str
    method: str
    setting: float
    seed: int

    def path(self, args: argparse.Namespace) -> Path:
        return args.out / self.task / f"{self.method}-{self.setting:g}-{self.seed}.json"


@cache
def bench(task: str, path: Path, size: int) -> Bench:
    return Bench(TASKS[task], path, size)


def train(args: argparse.Namespace, run: Run) -> None:
    task = bench(run.task, getattr(args, TASKS[run.task].source), args.size)
    torch.manual_seed(run.seed)
    gan, start = METHODS[run.method](*task.networks(), run.setting), time.process_time()
    for _ in Loop(gan, task.data, run.seed, args.device).run(args.steps):
        pass
    seconds, classes = time.process_time() - start, len(task.data.classes)
    samples = gan.sample(range(classes), -(-COUNTED // classes))
    scores = task.score(torch.stack(samples, 1).flatten(0, 1)) | {"seconds": seconds}
    path = run.path(args)
    path.parent.mkdir(exist_ok=True)
    rows = samples if classes > 1 else list(samples[0][:80].split(8))
    report.save_picture(path.with_suffix(".png"), {run.method: rows})
    checkpoint.write(path, lambda file: file.write(json.dumps(scores).encode()))


def study(args: argparse.Namespace, each: Callable[..., Iterable[None]]) -> dict[Run, Scores]:
    """Tunes each rival with one seed, then runs its best setting with other seeds."""

    def results(title: str, runs: list[Run]) -> dict[Run, Scores]:
        missing = [run for run in runs if not run.path(args).exists()]
        list(tqdm(each(partial(train, args), missing), title, len(missing), disable=not missing))
        return {run: json.loads(run.path(args).read_bytes()) for run in runs}

    rivals = [method for method in RIVALS if method in args.methods]
    tuning = results(
        "tuning",
        [
            Run(task, method, setting, TUNING_SEED)
            for task in dict.fromkeys(TUNED_ON[task] for task in args.tasks)
            for method in rivals
            for setting in RIVALS[method].settings
        ],
    )
    worst_first = sorted(tuning, key=lambda run: -tuning[run]["distance"])
    best = {(run.task, run.method): [run.setting] for run in worst_first}
    return results(
        "comparing",
        [
            Run(task, method, setting, seed)
            for task in args.tasks
            for method in args.methods
            for setting in best.get((TUNED_ON[task], method), METHODS[method].settings)
            for seed in range(args.seeds)
        ],
    )


def table(results: dict[Run, Scores]) -> str:
    """Markdown, with the mean and the standard deviation over the seeds."""
    rows: dict[tuple[str, str, float], list[Scores]] = {}
    for run, scores in results.items():
        rows.setdefault(run[:3], []).append(scores)
    lines = [
        "| Task | Method | Setting | Distance | Coverage | Missing modes |",
        "| --- " * 6 + "|",
    ]
    for (task, method, setting), seeds in rows.items():
        cells = [task, method, f"{setting:g}"]
        for name, digits in ("distance", 1), ("coverage", 2), ("missing", 0):
            values = [scores[name] for scores in seeds if name in scores]
            spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
            cells.append(f"{fmean(values):.{digits}f}{spread}" if values else "")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, positive = parser.add_argument, training.positive
    add("--cifar", type=Path, required=True, help="a folder with a subfolder for each class")
    add("--fashion", type=Path, required=True, help="a folder of Fashion-MNIST's IDX files")
    add("--out", type=Path, default="runs/study")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--steps", type=positive, default=2500)
    add("--size", type=positive, default=16)
    add("--seeds", type=positive, default=3)
    add("--workers", type=positive, default=1, help="runs at a time, on one thread each")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    for folder in args.cifar, args.fashion:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "settings.json"
    settings = {"steps": args.steps, "size": args.size}
    settings |= {"cifar": str(args.cifar.resolve()), "fashion": str(args.fashion.resolve())}
    if any(args.out.glob("*/*.json")):
        checkpoint.check_settings(path, json.loads(path.read_bytes()), settings)
    checkpoint.write(path, lambda file: file.write(json.dumps(settings).encode()))
    if args.workers == 1:
        results = study(args, map)
    else:
        with ProcessPoolExecutor(
            args.workers, get_context("spawn"), torch.set_num_threads, [1]
        ) as pool:
            results = study(args, pool.map)
    print(table(results))


if __name__ == "__main__":
    main()
