"""Compares MMMLoss with other cures for collapse. Run it again to resume, or to see the tables."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import batched
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import training
from common.loop import Loop
from study import graphs
from study.benches import ImageBench, PointBench, Scores
from study.methods import METHODS, Method
from study.tasks import TASKS, Points

TUNING_SEED, PERFECT = 100, "real data"
CAPTURABLE, STREAMS = [name for name, method in METHODS.items() if method.capturable], 32
DIGITS = {"resnet": 1, "dinov2": 0, "coverage": 2, "modes": 1, "kl": 3, "good": 2}


class Run(NamedTuple):
    task: str
    method: str
    setting: float
    seed: int
    steps: int


@cache
def _bench(name: str, folder: Path | None, device: str) -> PointBench | ImageBench:
    task = TASKS[name]
    return PointBench(task) if isinstance(task, Points) else ImageBench(task, folder, device)


def bench(args: argparse.Namespace, task: str) -> PointBench | ImageBench:
    return _bench(task, folder_of(args, task), args.device)


def folder_of(args: argparse.Namespace, task: str) -> Path | None:
    return None if isinstance(TASKS[task], Points) else getattr(args, TASKS[task].source)


def model(args: argparse.Namespace, run: Run) -> Method:
    data = bench(args, run.task).data
    torch.manual_seed(run.seed)
    return METHODS[run.method](
        TASKS[run.task], len(data.classes), data.images.shape[1], run.setting
    )


@torch.no_grad()
def score(args: argparse.Namespace, run: Run, gan: Method) -> Scores:
    task = bench(args, run.task)
    labels = (torch.arange(task.count, device=args.device) % len(task.data.classes)).split(250)
    noise = (torch.randn(len(x), gan.noise).to(args.device) for x in labels)
    samples = torch.cat([*map(gan.average.module.eval(), noise, labels)]).cpu()
    task.draw(args.out / f"{run.task}-{run.method}-{run.setting:g}-{run.seed}.png", samples)
    return task.score(samples)


def train(args: argparse.Namespace, run: Run) -> Scores:
    task = bench(args, run.task)
    if run.method == PERFECT:
        return task.score(task.perfect())
    gan = model(args, run)
    for _ in Loop(gan, task.data, run.seed, args.device).run(run.steps):
        pass
    return score(args, run, gan)


def train_in_graphs(args: argparse.Namespace, runs: tuple[Run, ...]) -> list[Scores]:
    on_gpu = {}
    for name in {run.task for run in runs}:
        data = bench(args, name).data
        on_gpu[name] = replace(data, images=data.images.cuda(), labels=data.labels.cuda())
    gans = {run: model(args, run) for run in runs}
    graphs.train_together([(gans[run], on_gpu[run.task], run.seed, run.steps) for run in runs])
    return [score(args, run, gans[run]) for run in runs]


def record(args: argparse.Namespace, runs: Iterable[Run], results: Iterable[Scores]) -> None:
    for run, scores in zip(runs, results, strict=True):
        row = run._asdict() | {name: float(f"{x:.5g}") for name, x in scores.items()}
        with args.scores.open("a") as file:
            file.write(json.dumps(row | {"device": args.device}) + "\n")
        print(row, file=sys.stderr)


def finished(args: argparse.Namespace) -> dict[Run, Scores]:
    rows = [json.loads(line) for line in args.scores.read_text().splitlines()]
    return {Run(*(row.pop(name) for name in Run._fields)): row for row in rows}


def plan(args: argparse.Namespace, done: dict[Run, Scores], task: str, method: str) -> list[Run]:
    """The runs that tuning needs next, on one seed, or else the best setting's on other seeds."""
    run = partial(Run, task, method, steps=args.steps or TASKS[task].steps)
    if method == PERFECT:
        return [run(0, 0)]
    settings = METHODS[method].settings
    place, best = None, settings.index(METHODS[method].first)
    while len(settings) > 1 and place != best:  # Until neither neighbour is better.
        place = best
        places = [i for i in (place, place - 1, place + 1) if 0 <= i < len(settings)]
        trials = [run(settings[i], TUNING_SEED) for i in places]
        if not all(trial in done for trial in trials):
            return trials
        badness = [done[trial].get("kl", done[trial].get("resnet")) for trial in trials]
        best = places[badness.index(min(badness))]
    return [run(settings[best], seed) for seed in range(args.seeds)]


def compare(
    args: argparse.Namespace, pairs: list[tuple[str, str]], map_: Callable = map
) -> list[dict[Run, Scores]]:
    """Runs whatever the plans lack, until they lack nothing."""
    while True:
        done = finished(args)
        plans = [plan(args, done, *pair) for pair in pairs]
        missing = [run for runs in plans for run in runs if run not in done]
        if not missing:
            return [{run: done[run] for run in runs} for runs in plans]
        captured = [run for run in missing if run.method in CAPTURABLE and args.device == "cuda"]
        for runs in batched(captured, STREAMS):
            record(args, runs, train_in_graphs(args, runs))
        others = [run for run in missing if run not in captured]
        record(args, others, map_(partial(train, args), others))


def tables(results: list[dict[Run, Scores]]) -> str:
    """Markdown, with the mean and the standard deviation over the seeds."""
    lines, last = [], None
    for seeds in results:
        run, first = next(iter(seeds.items()))
        names = [name for name in DIGITS if name in first]
        if run.task != last:
            titles, last = [run.task, "setting", *names], run.task
            lines += ["", f"| {' | '.join(titles)} |", "| --- " * len(titles) + "|"]
        cells = [run.method, f"{run.setting:g}" if run.setting else ""]
        for name in names:
            values, digits = [scores[name] for scores in seeds.values()], DIGITS[name]
            spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
            cells.append(f"{fmean(values):.{digits}f}{spread}")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, positive, methods = parser.add_argument, training.positive, [PERFECT, *METHODS]
    for name in "cifar", "mnist", "fashion":
        add(
            f"--{name}", type=Path, help="a folder of IDX files, or with a subfolder for each class"
        )
    add("--out", type=Path, default="runs/study", help="gets a picture of each run")
    add("--scores", type=Path, help="has a line for each run (default: OUT/scores.jsonl)")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--methods", nargs="+", choices=methods, default=methods)
    add("--steps", type=positive, help="default: the task's")
    add("--seeds", type=positive, default=3)
    add("--workers", type=positive, default=1, help="runs at a time, on one thread each")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    for task in args.tasks:
        folder = folder_of(args, task)
        if not isinstance(TASKS[task], Points) and not (folder and folder.is_dir()):
            parser.error(f"the task {task} needs a folder as --{TASKS[task].source}, got {folder}")

    args.out.mkdir(parents=True, exist_ok=True)
    args.scores = args.scores or args.out / "scores.jsonl"
    args.scores.touch()
    pairs = [(task, method) for task in args.tasks for method in args.methods]
    if args.workers == 1:
        print(tables(compare(args, pairs)))
        return
    with ProcessPoolExecutor(
        args.workers, get_context("spawn"), torch.set_num_threads, [1]
    ) as pool:
        print(tables(compare(args, pairs, pool.map)))


if __name__ == "__main__":
    main()
