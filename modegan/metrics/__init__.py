"""Metrics that show collapse. They take tensors or arrays of features, the real ones first."""

import importlib
from typing import TYPE_CHECKING, Any

from modegan.metrics.bins import NDB, ndb
from modegan.metrics.confidence import inception_score
from modegan.metrics.frechet import fid
from modegan.metrics.kernel import Estimate, kid
from modegan.metrics.neighbours import PRDC, prdc
from modegan.metrics.samples import TooFewSamples, per_class
from modegan.metrics.spread import diversity

if TYPE_CHECKING:
    from modegan.metrics.evaluator import Evaluator
    from modegan.metrics.sources import find_images, read_image

__all__ = [
    "NDB",
    "PRDC",
    "Estimate",
    "Evaluator",
    "TooFewSamples",
    "diversity",
    "fid",
    "find_images",
    "inception_score",
    "kid",
    "ndb",
    "per_class",
    "prdc",
    "read_image",
]
_NEED_EXTRA = {"Evaluator": "evaluator", "find_images": "sources", "read_image": "sources"}


def __getattr__(name: str) -> Any:
    """What handles images is imported on demand: it is slow to load, and needs the extra."""
    if name not in _NEED_EXTRA:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_NEED_EXTRA[name]}"), name)
    except ModuleNotFoundError as error:
        advice = "install modegan with its extra: pip install '.[eval]' in a checkout"
        raise ModuleNotFoundError(f"{name} needs {error.name}; {advice}") from None
