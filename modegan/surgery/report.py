"""What surgery did, layer by layer."""

from dataclasses import dataclass


class Skip(Exception):
    """Carries the reason why a layer is left alone."""


@dataclass(frozen=True)
class Entry:
    """`status` is "fused", "replaced" or "skipped". `detail` says into what, or why not."""

    layers: tuple[str, ...]
    status: str
    detail: str

    def __str__(self) -> str:
        return f"{self.status} {' + '.join(self.layers)}: {self.detail}"


@dataclass(frozen=True)
class Report:
    """Print it, or read `changed` and `skipped`."""

    entries: tuple[Entry, ...]

    @property
    def changed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.status != "skipped"]

    @property
    def skipped(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.status == "skipped"]

    @property
    def needs_training(self) -> bool:
        return any(entry.status == "replaced" for entry in self.entries)

    def __repr__(self) -> str:
        outcome = (
            "computes something else now, and needs training"
            if self.needs_training
            else "computes what it did before"
        )
        summary = f"{len(self.changed)} changed, {len(self.skipped)} skipped. The model {outcome}."
        return "\n".join([*map(str, self.entries), summary])
