"""Times each op against the PyTorch that it replaces, in both layouts."""

import argparse
import json
import math
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import machine
import summary
import torch
from contests import OURS, Contest, Function, contests
from timing import take_turns
from torch import Tensor

Step = Callable[[], list[Tensor]]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def train(
    function: Function, inputs: list[Tensor], trained: list[Tensor], grad: Tensor
) -> list[Tensor]:
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, trained, grad)]


@torch.no_grad()
def inference(function: Function, inputs: list[Tensor], *_: object) -> list[Tensor]:
    return [function(*inputs)]


def penalty(
    function: Function, inputs: list[Tensor], trained: list[Tensor], grad: Tensor
) -> list[Tensor]:
    """As for a layer inside a critic, where the gradient from above has a derivative too."""
    (slope,) = torch.autograd.grad(
        function(*inputs), inputs[0], grad.requires_grad_(), create_graph=True
    )
    return list(torch.autograd.grad(slope.square().sum(), [grad, *trained], materialize_grads=True))


STEPS = {"train": train, "inference": inference, "penalty": penalty}


def prepare(
    contest: Contest, layout: torch.memory_format, dtype: torch.dtype, step: str, compiled: bool
) -> dict[str, Step]:
    """Returns a step for each contender, once they all agree with eager PyTorch."""

    def random(shape: tuple[int, ...]) -> Tensor:
        x = torch.randn(shape, dtype=dtype)
        return x.contiguous(memory_format=layout) if x.dim() == 4 else x

    torch.manual_seed(0)
    layer, contenders = contest.make()
    layer.to(dtype=dtype, memory_format=layout)
    if compiled:
        contenders = {**contenders, "compiled": torch.compile(contenders["eager"], dynamic=False)}
    inputs = [random(shape) for shape in contest.shapes]
    trained = [x.mul_(0.5).requires_grad_() for x in inputs[: contest.trained]]
    with torch.no_grad():
        grad = random(contenders[OURS](*inputs).shape)
    arguments = inputs, [*trained, *layer.parameters()], grad
    steps = {name: partial(STEPS[step], f, *arguments) for name, f in contenders.items()}
    expected = [x.detach().float() for x in steps["eager"]()]
    # On CUDA, float32 convolutions use TF32 by default.
    tolerance = 5e-2 if dtype == torch.bfloat16 else 5e-3 if grad.is_cuda else 1e-3
    # Some gradients are zero but for rounding, such as a penalty's for attention's value bias.
    noise = 1e-3 * max(want.norm() for want in expected)
    for name in steps.keys() - {"eager"}:
        for got, want in zip(steps[name](), expected, strict=True):
            if not (got.float() - want).norm() <= tolerance * max(want.norm(), noise):
                raise SystemExit(f"{name} disagrees with eager on {contest.op} {contest.name}")
    return steps


def measure(contest: Contest, args: argparse.Namespace, limits: dict) -> dict:
    """All contenders take turns, in both layouts."""
    device, dtype = torch.device(args.device), getattr(torch, args.dtype)
    torch.compiler.reset()  # Past a few shapes, a compiled function falls back to eager.
    compiled = args.compiled and args.step != "penalty" and not contest.name.startswith("tiny")
    steps = {
        f"{name}, {layout}": step
        for layout, form in LAYOUTS.items()
        for name, step in prepare(contest, form, dtype, args.step, compiled).items()
    }
    times = take_turns(steps, device, args.seconds, args.rounds, warm=True)
    row = {"op": contest.op, "name": contest.name}
    row["seconds"] = {k: statistics.quantiles(t, method="inclusive") for k, t in times.items()}
    if args.step == "train":
        moved = contest.traffic * math.prod(contest.shapes[0]) * dtype.itemsize
        row["limit"] = contest.flops / limits["flops"] + moved / limits["bandwidth"]
        if contest.op in ("resize_conv", "attention"):
            names = [f"{name}, {layout}" for name in (OURS, "eager") for layout in LAYOUTS]
            row["bytes"] = {name: machine.peak_bytes(steps[name], device) for name in names}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default="", help="a regular expression for ops and shapes")
    add("--step", choices=STEPS, default="train", help="train is forward plus backward")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--compiled", action=argparse.BooleanOptionalAction, default=True, help="torch.compile too")
    add("--seed", type=int, default=0, help="of the fresh shapes")
    add("--rounds", type=int, default=5, help="the least for each row, and 2 or more")
    add("--seconds", type=float, default=0.5, help="the least for each row")
    add("--out", type=Path, default="runs/benchmark", help="a folder for the rows and the chart")
    add("--chart", action=argparse.BooleanOptionalAction, default=True)
    add("--resume", action="store_true", help="keep the rows in that folder, and add the others")
    args = parser.parse_args()
    if args.device == "cuda":
        torch.set_default_device(args.device)
        torch.backends.cudnn.benchmark = True
    args.out.mkdir(parents=True, exist_ok=True)
    file = args.out / "rows.json"
    if args.resume and file.exists():
        facts, rows = json.loads(file.read_text()).values()
    else:
        facts, rows = machine.describe(torch.device(args.device), getattr(torch, args.dtype)), []
        facts |= {key: getattr(args, key) for key in ("step", "dtype", "seed")}
    print(facts)
    done = {f"{row['op']} {row['name']}" for row in rows}
    for contest in contests(args.seed, batch=4 if args.device == "cuda" else 1):
        title = f"{contest.op} {contest.name}"
        if re.search(args.only, title) and title not in done:
            rows.append(measure(contest, args, facts))
            print(summary.lines(rows[-1]), flush=True)
            file.write_text(json.dumps({"machine": facts, "rows": rows}))
    print(summary.table(rows))
    if args.chart:
        summary.chart(rows, args.out / "chart.png")


if __name__ == "__main__":
    main()
