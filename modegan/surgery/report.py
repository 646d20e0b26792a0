"""What surgery did, layer by layer."""

from dataclasses import dataclass
from typing import Any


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


class Report:
    """Print it, or read `changed` and `skipped`. The one from `fuse` fills as the model runs."""

    def __init__(self, when_empty: str) -> None:
        self._entries: dict[tuple[str, ...], Entry] = {}
        self._when_empty = when_empty

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "entries" in state:  # Version 0.2.0 pickled it.
            state = {"_entries": {e.layers: e for e in state["entries"]}, "_when_empty": ""}
        vars(self).update(state)

    def add(self, entry: Entry) -> None:
        """Keeps the latest entry for each sequence of layers."""
        self._entries[entry.layers] = entry

    @property
    def entries(self) -> tuple[Entry, ...]:
        """An upsampling has an entry of its own only until the rest of its pair is known."""
        entries = self._entries.copy()
        starts = {layers[:end] for layers in entries for end in range(len(layers))}
        return tuple(entry for layers, entry in entries.items() if layers not in starts)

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
        if not self.entries:
            return self._when_empty
        outcome = (
            "computes something else now, and needs training"
            if self.needs_training
            else "computes what it did before"
        )
        summary = f"{len(self.changed)} changed, {len(self.skipped)} skipped. The model {outcome}."
        return "\n".join([*map(str, self.entries), summary])
