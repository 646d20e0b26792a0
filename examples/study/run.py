"""Compares MMMLoss with other cures for collapse. Run it again to resume, or to see the tables."""

import argparse
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import training
from common.loop import Loop
from study.benches import ImageBench, PointBench, Scores
from study.methods import METHODS
from study.tasks import TASKS, Points

TUNING_SEED, PERFECT = 100, "real data"
DIGITS = {"resnet": 1, "dinov2": 0, "coverage": 2, "modes": 1, "kl": 3, "good": 2}


class Run(NamedTuple):
    task: str
    method: str
    setting: float
    seed: int
    steps: int


@lru_cache(1)
def bench(name: str, folder: Path | None) -> PointBench | ImageBench:
    task = TASKS[name]
    return PointBench(task) if isinstance(task, Points) else ImageBench(task, folder)


def folder_of(args: argparse.Namespace, task: str) -> Path | None:
    return None if isinstance(TASKS[task], Points) else getattr(args, TASKS[task].source)


def train(args: argparse.Namespace, run: Run) -> Scores:
    task, start = bench(run.task, folder_of(args, run.task)), time.process_time()
    if run.method == PERFECT:
        return task.score(task.perfect())
    torch.manual_seed(run.seed)
    classes, colours = len(task.data.classes), task.data.images.shape[1]
    gan = METHODS[run.method](task.task, classes, colours, run.setting)
    for _ in Loop(gan, task.data, run.seed, args.device).run(run.steps):
        pass
    seconds, generator = round(time.process_time() - start), gan.average.module.eval()
    with torch.no_grad():
        labels = (torch.arange(task.count, device=args.device) % classes).split(250)
        noise = (torch.randn(len(x), gan.noise).to(args.device) for x in labels)
        samples = torch.cat([*map(generator, noise, labels)]).cpu()
    task.draw(args.out / f"{run.task}-{run.method}-{run.setting:g}-{run.seed}.png", samples)
    return task.score(samples) | {"seconds": seconds}


def finished(args: argparse.Namespace) -> dict[Run, Scores]:
    rows = [json.loads(line) for line in args.scores.read_text().splitlines()]
    return {Run(*(row.pop(name) for name in Run._fields)): row for row in rows}


def compare(args: argparse.Namespace, pair: tuple[str, str]) -> dict[Run, Scores]:
    """Tunes one method on one task with one seed, then runs its best setting with other seeds."""
    task, method = pair

    def result(setting: float, seed: int) -> tuple[Run, Scores]:
        run = Run(task, method, setting, seed, args.steps or TASKS[task].steps)
        if run not in finished(args):
            scores = {name: float(f"{x:.5g}") for name, x in train(args, run).items()}
            with args.scores.open("a") as file:
                file.write(json.dumps(run._asdict() | scores) + "\n")
            print(run, scores, file=sys.stderr)
        return run, finished(args)[run]

    def badness(place: int) -> float:
        scores = result(settings[place], TUNING_SEED)[1]
        return scores.get("kl", scores.get("resnet"))

    if method == PERFECT:
        return dict([result(0, 0)])
    settings = METHODS[method].settings
    place, best = None, settings.index(METHODS[method].first)
    while len(settings) > 1 and place != best:  # Until neither neighbour is better.
        place = best
        best = min(
            (i for i in (place, place - 1, place + 1) if 0 <= i < len(settings)), key=badness
        )
    return dict(result(settings[best], seed) for seed in range(args.seeds))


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
        print(tables([compare(args, pair) for pair in pairs]))
        return
    with ProcessPoolExecutor(
        args.workers, get_context("spawn"), torch.set_num_threads, [1]
    ) as pool:
        print(tables(list(pool.map(partial(compare, args), pairs))))


if __name__ == "__main__":
    main()
