"""Warns of set-ups in which `MMMLoss` cannot do its job."""

import warnings
from collections import deque

import torch
from torch import Tensor

from modegan.losses.parts.batch import Batch
from modegan.losses.parts.minor_modes import freedom
from modegan.ops.tracing import are_plain

_RANGES = (0, 1), (-1, 1), (0, 255)
_LEAST_PIXELS = 64  # Smaller samples are no images, and follow no convention.
_on_their_way: deque[tuple[torch.Event, Tensor]] = deque(maxlen=8)


def check(fake: Batch, real: Batch | None, paired: bool, earlier: dict[str, Tensor]) -> None:
    """Looks at the first batch. A GPU's findings are read at a later call, so no host waits."""
    x = fake.scales[-1].detach()
    if torch.compiler.is_compiling() or x.is_meta or not are_plain([x]):
        return
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    while _on_their_way and _on_their_way[0][0].query():
        _warn(*_on_their_way.popleft()[1].tolist())
    if earlier:  # What earlier calls have left.
        return
    sides = [fake] if real is None or paired else [fake, real]
    facts = [torch.stack([freedom(side.groups) for side in sides]).min().to(x.dtype)]
    if real is not None and x[0].numel() >= _LEAST_PIXELS:
        facts += [*x.aminmax(), *real.scales[-1].aminmax()]
    if x.is_cuda:
        copy = torch.stack(facts).to("cpu", non_blocking=True)
        _on_their_way.append((torch.cuda.current_stream(x.device).record_event(), copy))
    else:
        _warn(*torch.stack(facts).tolist())


def _warn(free: float, *ends: float) -> None:
    if free == 0:
        warnings.warn(
            "no condition has two samples in fakes, or none has in real, so MMMLoss cannot measure "
            "this batch's spread. If most batches are like it, pass a list of draws, or make them "
            "with modegan.ClassGroupedSampler.",
            stacklevel=2,
        )
    if ends:
        ours, theirs = _convention(*ends[:2]), _convention(*ends[2:])
        # A new sigmoid gives about 0.5. Less may be a new tanh that happens to be positive.
        if ours and theirs and ours != theirs and not 0 <= ends[0] <= ends[1] < 0.45:
            warnings.warn(
                f"MMMLoss needs fakes and real in one range, but fakes seem to be in {ours} and "
                f"real in {theirs}. Normalise real as the generator's output is.",
                stacklevel=2,
            )


def _convention(low: float, high: float) -> list[int] | None:
    return next(([a, b] for a, b in _RANGES if a <= low and b / 16 < max(high, -low) <= b), None)
