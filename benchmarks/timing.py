"""Times several ways of doing one thing."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch


def take_turns(
    steps: Mapping[str, Callable[[], object]],
    device: torch.device,
    seconds: float,
    least_rounds: int = 5,
    rest: float = 0,
    warm: bool = False,
) -> dict[str, list[float]]:
    """Returns a step's seconds in each round. Contenders take turns, so drift hits them alike.

    A rest before each turn lets the threads of the last contender's library stop spinning. If the
    steps are long, and `warm` from an earlier call, the first round counts too.
    """

    def per_call(step: Callable[[], object], calls: int) -> float:
        time.sleep(rest)
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) / calls

    first = {name: per_call(step, 1) for name, step in steps.items()}
    calls = {name: int(0.02 / seconds) + 1 for name, seconds in first.items()}
    rounds = [first] if warm and max(calls.values()) == 1 else []
    deadline = time.perf_counter() + seconds
    while len(rounds) < least_rounds or time.perf_counter() < deadline:
        rounds.append({name: per_call(step, calls[name]) for name, step in steps.items()})
    return {name: [times[name] for times in rounds] for name in steps}


def race(*args: Any, **kwargs: Any) -> dict[str, float]:
    """The medians of `take_turns`."""
    return {name: statistics.median(times) for name, times in take_turns(*args, **kwargs).items()}
