"""Checkpoints: one file with a run's settings and state, replaced only by a whole one."""

from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from modegan.metrics import atomic_write

VERSION = 1
# What a model had for each option before that option existed.
EARLIER = {"MMMGAN": {"noise": 100, "condition": 0}}


def write(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    """A kill at any moment leaves the old file or the new one."""
    with atomic_write(path) as file:
        fill(file)


def save(path: Path, settings: dict[str, Any], state: dict[str, Any]) -> None:
    if not all(x.isfinite().all() for x in state["model"].values()):
        raise SystemExit(f"the weights are not finite at step {state['step']}; {path} is as it was")
    content = {"version": VERSION, "settings": settings, **state}
    write(path, lambda file: torch.save(content, file))


def load(path: Path) -> dict[str, Any]:
    """Returns the state, with the settings under "settings"."""
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise SystemExit(f"cannot read the checkpoint {path}: {error}") from None
    if not isinstance(content, dict) or not {"version", "settings"} <= content.keys():
        raise SystemExit(f"{path} is not a checkpoint of these examples")
    if content["version"] > VERSION:
        raise SystemExit(f"{path} has format version {content['version']}: upgrade modegan")
    content["settings"] = EARLIER.get(content["settings"].get("model"), {}) | content["settings"]
    return content


def check_settings(path: Path, saved: dict[str, Any], given: dict[str, Any]) -> None:
    for name, value in saved.items():
        if given.get(name) != value:
            change = f"{name} = {value!r}, not {given.get(name)!r}"
            raise SystemExit(f"{path} is from a run with {change}: choose another --out")
