"""Opens an Evaluator that version 0.2.0 pickled."""

import sys
from types import SimpleNamespace
from typing import Any

from modegan.metrics import extractors, images
from modegan.metrics.feature_set import FeatureSet
from modegan.metrics.image_log import ImageLog
from modegan.metrics.resizing import Resize

# Such a pickle names these after the Evaluator, whose module imports this one. A namespace takes
# the place of each that is gone, until `upgrade` has read it.
Side = FeatureSet
sys.modules["modegan.metrics.sides"] = sys.modules[__name__]
vars(images)["Album"] = SimpleNamespace
vars(extractors).update(
    dict.fromkeys(["_bicubic", "_inception_input", "_unit_range"], SimpleNamespace)
)


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Returns an Evaluator's attributes as this version has them."""
    if "_albums" not in state:
        return state
    state, logs = dict(state), {}
    size = state.pop("_image_size")  # One size stood for both sides.
    for side, album in state.pop("_albums").items():
        log = logs[side] = ImageLog(album.capacity)
        log.jpegs, log.thinning = album.pictures, album.thinning
        log.largest = size if size and len(state[f"{side}_features"]) else ()
    old = state["_extractor"]
    resize = extractors.INCEPTION.get(old.name)
    if bicubic := getattr(old.prepare, "keywords", None):
        resize = Resize("antialiased bicubic", bicubic["size"][0], bicubic["mean"], bicubic["std"])
    state["_extractor"] = extractors.Extractor(old.name, resize, old.network, old.head)
    return state | {"_logs": logs, "_weights": old.weights, "_moments": None}
