"""Metrics that show collapse. They take tensors or arrays of features, the real ones first."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from modegan.metrics.checks import TooFewSamples
from modegan.metrics.classes import per_class
from modegan.metrics.files import atomic_write
from modegan.metrics.scores.diversity import diversity
from modegan.metrics.scores.fid import fid
from modegan.metrics.scores.inception_score import inception_score
from modegan.metrics.scores.input_diversity import input_diversity
from modegan.metrics.scores.kid import Estimate, kid
from modegan.metrics.scores.ndb import NDB, ndb
from modegan.metrics.scores.prdc import PRDC, prdc
from modegan.metrics.scores.vendi import vendi

if TYPE_CHECKING:
    from modegan.metrics.evaluator import Evaluator
    from modegan.metrics.inputs.folders import find_images
    from modegan.metrics.inputs.image_files import read_image

__all__ = [
    "NDB",
    "PRDC",
    "Estimate",
    "Evaluator",
    "TooFewSamples",
    "atomic_write",
    "diversity",
    "fid",
    "find_images",
    "inception_score",
    "input_diversity",
    "kid",
    "ndb",
    "per_class",
    "prdc",
    "read_image",
    "vendi",
]
_NEED_EXTRA = {
    "Evaluator": "evaluator",
    "find_images": "inputs.folders",
    "read_image": "inputs.image_files",
}

# Pickles of 0.2.0 look for the public names in these modules.
for _old in "bins", "confidence", "frechet", "kernel", "neighbours", "samples", "sources", "spread":
    sys.modules[f"{__name__}.{_old}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    """What handles images is imported on demand: it is slow to load, and needs the extra."""
    if name not in _NEED_EXTRA:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_NEED_EXTRA[name]}"), name)
    except ModuleNotFoundError as error:
        advice = "install modegan with its extra: pip install '.[eval]' in a checkout"
        raise ModuleNotFoundError(f"{name} needs {error.name}; {advice}") from None
