"""The faults that the diagnosis can name, and what to do about each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Fault(NamedTuple):
    title: str
    next_step: str


FAULTS = {
    "ignores_noise": Fault(
        "Ignores its noise",
        "Check that each sample gets new noise, then train with MMMLoss: see docs/collapse.md.",
    ),
    "lacks_modes": Fault(
        "Lacks modes",
        "Sample every class, with no truncation. If it stays, train with MMMLoss(..., real=real).",
    ),
    "wrong_class": Fault(
        "The wrong class",
        "Check that labels mean the same on both sides, and that the discriminator sees them.",
    ),
    "poor_quality": Fault(
        "Poor quality",
        "Check that both sides have the same size, range and compression. Then train longer or"
        " enlarge the model: a diversity loss does not mend this, and it can hide other faults.",
    ),
    "too_much_spread": Fault(
        "Too much spread",
        "Lower the weight of any diversity loss, or truncate the noise when you sample.",
    ),
    "copies": Fault(
        "Copies of real images",
        "The data is memorised. Add data or augmentation (ADA, DiffAugment), or stop earlier.",
    ),
    "differs": Fault(
        "Differs from the data",
        "It is beyond chance, but too slight to name. Compare the pictures, or score more images.",
    ),
}


@dataclass
class Finding:
    """`label` is None for the whole set. The rows are the samples that show the fault."""

    fault: str
    label: str | None
    evidence: str
    real_rows: Iterable[int]
    fake_rows: Iterable[int]

    def as_dict(self) -> dict[str, Any]:
        about = {"fault": self.fault, "class": self.label, "evidence": self.evidence}
        return about | {"next_step": FAULTS[self.fault].next_step}
