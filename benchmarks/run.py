"""Times each op, forward plus backward, against the PyTorch that it replaces."""

import argparse
import math
import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from contests import Contest, Function, contests
from torch import Tensor

import modegan
from modegan.timing import race

Step = Callable[[], list[Tensor]]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def step(function: Function, inputs: list[Tensor], trained: int, grad: Tensor) -> list[Tensor]:
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, inputs[:trained], grad)]


def prepare(contest: Contest, layout: torch.memory_format, dtype: torch.dtype) -> dict[str, Step]:
    """Returns a step for each contender, once they all agree with eager PyTorch."""

    def random(shape: tuple[int, ...]) -> Tensor:
        x = torch.randn(shape, dtype=dtype)
        return x.contiguous(memory_format=layout) if x.dim() == 4 else x

    inputs = [random(shape) for shape in contest.shapes]
    for x in inputs[: contest.trained]:
        x.mul_(0.5).requires_grad_()  # Fakes vary less than real data, so that losses are active.
    grad = random(contest.contenders["eager"](*inputs).shape)
    steps = {
        name: partial(step, f, inputs, contest.trained, grad)
        for name, f in contest.contenders.items()
    }
    expected = steps["eager"]()
    # On CUDA, float32 convolutions use TF32 by default.
    tolerance = 5e-2 if dtype == torch.bfloat16 else 5e-3 if grad.is_cuda else 1e-3
    for name, run in steps.items():
        for got, want in zip(run(), expected, strict=True):
            if not (got.float() - want).norm() <= tolerance * want.float().norm():
                raise SystemExit(f"{name} disagrees with eager on {contest.op} {contest.name}")
    return steps


def peak_bytes(run: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written in a second, between tensors too large for any cache."""
    a, b = torch.zeros(2, 2**26)
    return 2 * a.nbytes / race({"copy": lambda: a.copy_(b)}, device, 0.3)["copy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for ops and shapes")
    parser.add_argument("--without", nargs="+", default=[], choices=["folded", "compiled"])
    parser.add_argument("--seconds", type=float, default=0.5, help="least time for each row")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    device, on_gpu = torch.device(args.device), args.device == "cuda"
    if on_gpu:
        torch.set_default_device(device)
    torch.manual_seed(0)
    machine = (
        torch.cuda.get_device_name()
        if on_gpu
        else f"{platform.machine()}, {torch.get_num_threads()} threads"
    )
    bandwidth = copy_bandwidth(device)
    print(f"{machine}, copies at {bandwidth / 1e9:.0f} GB/s")
    print(f"torch {torch.__version__}, {args.dtype}, {modegan.build_info()}")

    speedups, dtype = defaultdict(list), getattr(torch, args.dtype)
    for contest in contests(batch_factor=4 if on_gpu else 1):
        if not re.search(args.only, f"{contest.op} {contest.name}"):
            continue
        contest.contenders = {k: f for k, f in contest.contenders.items() if k not in args.without}
        for layout_name, layout in LAYOUTS.items():
            torch.compiler.reset()  # Past a few shapes, a compiled function falls back to eager.
            steps = prepare(contest, layout, dtype)
            times = race(steps, device, args.seconds)
            ours = times.pop("modegan")
            row = f"{contest.op:13}{contest.name:32}{layout_name:14}{ours * 1e3:9.3f} ms"
            for name, seconds in times.items():
                speedups[contest.op, name].append(seconds / ours)
                row += f"  {name} {seconds / ours:5.2f}x"
            if contest.traffic:
                moved = contest.traffic * math.prod(contest.shapes[0]) * dtype.itemsize
                row += f"  {moved / ours / bandwidth:4.0%} of copy"
            if on_gpu:
                memory = peak_bytes(steps["modegan"]) / peak_bytes(steps["eager"])
                row += f"  {memory:4.0%} of eager's memory"
            print(row, flush=True)

    print("\n| Op | Against | Geometric mean | Worst | Best |\n| --- | --- | --- | --- | --- |")
    for (op, name), ratios in speedups.items():
        figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        print(f"| {op} | {name} | " + " | ".join(f"{x:.2f}x" for x in figures) + " |")


if __name__ == "__main__":
    main()
