"""Lets PyTorch's spectral norm take the place of a layer's run-time scale."""

from typing import Any

import torch
from torch import nn


def _is_spectral(module: nn.Module) -> bool:
    """PyTorch has no public test. The buffers' names are fixed by its state-dict keys."""
    if isinstance(module, nn.ModuleList):
        return any(hasattr(step, "_u") for step in module)
    return "weight_u" in module._buffers  # A failing hasattr would take longer than a small layer.


class _Parametrizations(nn.ModuleDict):
    """Notes whether a spectral norm that was removed left its normalised weight behind."""

    left_normalised = False

    def __delitem__(self, key: str) -> None:
        steps: Any = self[key]
        if key == "weight" and _is_spectral(steps) and hasattr(steps, "original"):
            self.left_normalised = torch.allclose(steps.eval()(), steps.original, rtol=0.02)
        super().__delitem__(key)


def _mark_unscaled(layer: "Scaled", _: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata["unscaled"] = layer.scale == 1


class Scaled(nn.Module):
    """A layer with a `scale` on its weight. Spectral norm suspends it, and leaves it at 1."""

    scale: float

    def has_spectral_norm(self) -> bool:
        return _is_spectral(getattr(self._modules.get("parametrizations"), "weight", self))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _Parametrizations(value) if name == "parametrizations" else value)

    def __delattr__(self, name: str) -> None:
        if name == "weight_u" or getattr(getattr(self, name), "left_normalised", False):
            self._unscale()
        super().__delattr__(name)

    def _unscale(self) -> None:
        self.scale = 1.0
        self.register_state_dict_post_hook(_mark_unscaled)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        if metadata.get("unscaled"):
            self._unscale()
        super()._load_from_state_dict(state, prefix, metadata, *args)
