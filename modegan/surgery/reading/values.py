"""The graph that reading a method yields: values, and the steps between them."""

import ast
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from modegan.surgery.operations import Leaky, Resize
from modegan.surgery.reading.source import quote

Slot = tuple[nn.Module, str]  # A parent, and the name of a child.
RETURNED = "is returned"


@dataclass(eq=False, kw_only=True)
class Value:
    """What an expression stands for. `users` holds steps, and words for any other use."""

    users: list["Step | str"] = field(default_factory=list)
    fresh: bool = False  # It is new memory, which nothing else has seen.
    cast: bool = False  # It may have changed its type on the way to its users.
    changed_at: int = -1  # The flow's clock at the last write in place.
    bases: list["Value"] = field(default_factory=list)  # What it may be, or be a view of.
    merged_by: str = ""  # Words for the branch or the loop that joined its bases.
    was_read: bool = False

    def aliases(self) -> list["Value"]:
        found = [self]
        for alias in found:
            found += [base for base in alias.bases if base not in found]
        return found

    def goes_into(self, node: ast.AST) -> None:
        self.users.append(f"goes into `{quote(node)}`")

    def read(self) -> None:
        """A merge uses its bases only if the result is read: most variables die in their branch."""
        if self.merged_by and not self.was_read:
            self.was_read = True
            for base in self.bases:
                base.users.append(self.merged_by)
                base.read()


@dataclass(eq=False)
class Known(Value):
    """An object that can be looked up now, and the expression that gives it inside the method."""

    value: Any
    text: str | None
    constant: bool = False
    slot: Slot | None = None


class Call(NamedTuple):
    """Which module makes a call, at which of `Uses.sites`, and of the layer in which slot."""

    caller: nn.Module
    site: object
    slot: Slot | None


@dataclass(eq=False)
class Step:
    """A call of one layer, or of a function in `operations`, on one tensor."""

    input: Value
    operation: Resize | Leaky | None
    layer: nn.Module | None
    call: Call
    guards: list[str] | None  # If the method itself can drop the call: what must hold for that.
    clock: int
    output: Value = field(default_factory=Value)

    @property
    def in_place(self) -> bool:
        return isinstance(self.operation, Leaky) and bool(self.operation.inplace)

    @property
    def only_user(self) -> "Step | None":
        users = self.output.users
        return users[0] if len(users) == 1 and isinstance(users[0], Step) else None
