"""`modegan check`: this installation's kernels against their references, on each device here."""

import time
from collections.abc import Callable
from typing import Any

import torch

from modegan.ops import library, selftest
from modegan.ops.autograd import Kernel
from modegan.ops.dispatch import OPS


def _milliseconds(function: Callable[..., Any], args: list[Any]) -> float:
    """Forward plus backward: the best of five runs."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        y, inputs = selftest.value(function, args)
        torch.autograd.grad(y, inputs, y)
        torch.get_device_module(y.device).synchronize(y.device)
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def _row(kernel: Kernel, args: list[Any], device: torch.device) -> tuple[str, bool]:
    row, agrees = "", True
    for dtype, tolerance in selftest.TOLERANCES.items():
        error = selftest.error(kernel, args, device, dtype)
        agrees &= error <= tolerance
        row += f"{error:9.0e}{' ' if error <= tolerance else '!'}"
    for function in (kernel, kernel.reference):
        row += f"{_milliseconds(function, selftest.moved(args, device, torch.float32)):8.2f} ms"
    return row, agrees


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def check() -> bool:
    """Prints a table for each device, and returns whether all have kernels that agree."""
    gpus = range(torch.cuda.device_count() if torch.version.cuda else 0)
    names = "".join(f"{str(dtype).removeprefix('torch.'):>10}" for dtype in selftest.TOLERANCES)
    mismatches, unchecked = 0, []
    for device in [torch.device("cpu"), *(torch.device("cuda", i) for i in gpus)]:
        print(library.describe(device))
        if missing := library.missing_kernels(device):
            print(f"It runs the reference: {missing}\n")
            unchecked.append(str(device))
            continue
        print(f"{'':40}{names}{'kernel':>11}{'reference':>11}")
        for op in OPS.values():
            for name, args in selftest.calls(op.examples, 32):
                try:
                    row, agrees = _row(op.kernel, args, device)
                except RuntimeError as error:
                    row, agrees = f"! {error}", False
                mismatches += not agrees
                print(f"{name:40}{row}", flush=True)
        print()
    print("Errors are the worst of the value and two derivatives.")
    print("Times are forward plus backward in float32.")
    if mismatches:
        print(f"{mismatches} rows have mismatches, marked with !")
    elif unchecked:
        print(f"Nothing was checked on {', '.join(unchecked)}.")
    else:
        print("All ops agree with their references.")
    return not (mismatches or unchecked)
