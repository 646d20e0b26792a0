"""What `MMMLoss` keeps from call to call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Recall:
    """One call's view of the memory. It collects changes, and stores none."""

    def __init__(self, stored: dict[str, Tensor], like: Tensor) -> None:
        self.stored, self.like = stored, like
        self.changes: dict[str, Tensor] = {}

    def __call__(self, name: str, *shape: int) -> Tensor:
        """Returns zeros if nothing of that shape was kept."""
        old = self.tensor(name, *shape)
        if torch.compiler.is_compiling():
            # A compiled backward pass would repeat cheap steps from the buffer, which has changed
            # by then. This copies it by an op that is not repeated.
            return old[None].cumsum(0)[0]
        return old

    def tensor(self, name: str, *shape: int) -> Tensor:
        old = self.stored.get(name)
        if old is None or old.shape != shape:
            return self.like.new_zeros(shape)
        return old.to(self.like)

    def keep(self, name: str, value: Tensor) -> Tensor:
        self.changes[name] = value.detach()
        return value

    def add(self, name: str, value: Tensor, decay: float) -> Tensor:
        """Keeps and returns the running sum decay * old + value."""
        return self.keep(name, value.detach().add(self(name, *value.shape), alpha=decay))


class Memory(nn.Module):
    """Buffers that take their shapes from the first batch, or from a state dict.

    A state dict that has none of them loads strictly, and empties the memory.
    """

    def store(self, recall: Recall, finite: Tensor) -> None:
        """Writes in place, as CUDA graphs need. A batch that is not `finite` changes nothing."""
        for name, value in recall.changes.items():
            old = recall.tensor(name, *value.shape)
            if old is not recall.stored.get(name):
                with torch.inference_mode(False):
                    self._buffers[name] = old = old.clone()
            torch.where(finite, value, old, out=old)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Memory":
        """Follows a change of device but not of dtype, since half types cannot hold the sums."""
        if any(x.is_meta for x in self.buffers()):  # They have no values to keep.
            self._buffers.clear()
        return super()._apply(lambda x: x.to(fn(x).device), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        self._buffers.clear()
        for key, value in state_dict.items():
            if key.startswith(prefix):
                self.register_buffer(key.removeprefix(prefix), value.clone())
