"""Times each op, forward plus backward in float32, against the PyTorch that it replaces."""

import argparse
import platform
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from contests import Contest, Function, contests
from torch import Tensor

import modegan

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def step(function: Function, inputs: list[Tensor], trained: int, grad: Tensor) -> list[Tensor]:
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, inputs[:trained], grad)]


def prepare(contest: Contest, layout: torch.memory_format) -> dict[str, Callable[[], list[Tensor]]]:
    """Returns a step for each contender, once they all agree with eager PyTorch."""
    inputs = [torch.randn(shape) for shape in contest.shapes]
    inputs = [x.contiguous(memory_format=layout) if x.dim() == 4 else x for x in inputs]
    for x in inputs[: contest.trained]:
        x.mul_(0.5).requires_grad_()  # Fakes vary less than real data, so that losses are active.
    grad = torch.randn(contest.contenders["eager"](*inputs).shape)
    grad = grad.contiguous(memory_format=layout) if grad.dim() == 4 else grad
    steps = {
        name: partial(step, f, inputs, contest.trained, grad)
        for name, f in contest.contenders.items()
    }
    expected = steps["eager"]()
    for name, run in steps.items():
        for got, want in zip(run(), expected, strict=True):
            if (got - want).norm() > 1e-3 * want.norm():
                raise SystemExit(
                    f"{name} disagrees with eager PyTorch on {contest.op} {contest.name}"
                )
    return steps


def race(steps: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Returns median seconds for a step. Contenders take turns, so that drift hits them alike."""
    times = defaultdict(list)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        rounds += 1
        for name, run in steps.items():
            start, calls = time.perf_counter(), 0
            while time.perf_counter() < start + 0.02:
                run()
                calls += 1
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for ops and shapes")
    parser.add_argument("--without", nargs="+", default=[], choices=["folded", "compiled"])
    parser.add_argument("--seconds", type=float, default=1.0, help="least time for each row")
    args = parser.parse_args()
    torch.manual_seed(0)
    machine = f"{platform.machine()}, {modegan.build_info().cpu}, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}")

    speedups = defaultdict(list)
    for contest in contests():
        if not re.search(args.only, f"{contest.op} {contest.name}"):
            continue
        contest.contenders = {k: f for k, f in contest.contenders.items() if k not in args.without}
        for layout_name, layout in LAYOUTS.items():
            torch.compiler.reset()  # Past a few shapes, a compiled function falls back to eager.
            times = race(prepare(contest, layout), args.seconds)
            ours = times.pop("modegan")
            for name, seconds in times.items():
                speedups[contest.op, name].append(seconds / ours)
            ratios = "  ".join(f"{name} {seconds / ours:5.2f}x" for name, seconds in times.items())
            print(
                f"{contest.op:13}{contest.name:32}{layout_name:14}{ours * 1e3:9.3f} ms  {ratios}",
                flush=True,
            )

    print("\n| Op | Against | Geometric mean | Worst | Best |\n| --- | --- | --- | --- | --- |")
    for (op, name), ratios in speedups.items():
        figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        print(f"| {op} | {name} | " + " | ".join(f"{x:.2f}x" for x in figures) + " |")


if __name__ == "__main__":
    main()
