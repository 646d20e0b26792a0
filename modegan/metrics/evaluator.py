"""Scores streams of images."""

import json
import os
import threading
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from tqdm import tqdm

from modegan.metrics import extractors, migration, report, statistics_file
from modegan.metrics.checks import Array, as_labels, as_samples, as_tensor, check_count
from modegan.metrics.comparison import METRICS, ONE_SET, Comparison, Settings
from modegan.metrics.feature_set import FeatureSet, Pair, concatenate
from modegan.metrics.files import Path
from modegan.metrics.image_log import ImageLog
from modegan.metrics.images import as_batch, check_range
from modegan.metrics.numerics import metric
from modegan.metrics.ordering import keys
from modegan.metrics.scores.fid import gaussian

# Evaluators may share a network, which an update puts in eval mode. The lock is global because
# one for each Evaluator could not be copied or pickled.
_UPDATING = threading.RLock()


class Evaluator(Metric):
    """Collects features of real and generated images, scores them, and names the faults.

    `features` is "inception", "dinov2", "pixels", a timm name, "given" for rows that you have
    extracted, or a callable from float (N, 3, H, W) in [0, 1] to (N, features). `value_range` is
    that of floating-point images. `pictures` is the most thumbnails that each side keeps for the
    report. Other keywords go to `torchmetrics.Metric`.

    >>> evaluator = Evaluator("pixels", value_range=(-1, 1))
    >>> evaluator.update(torch.randn(50, 3, 8, 8).tanh(), real=True)
    >>> evaluator.update(torch.zeros(50, 3, 8, 8), real=False)
    >>> evaluator.compute()["findings"][0]["fault"]
    'ignores_noise'
    """

    is_differentiable = False
    full_state_update = False

    def __init__(
        self,
        features: str | Callable[[Tensor], Any] = "inception",
        *,
        weights: Path | None = None,
        value_range: tuple[float, float] = (0, 1),
        metrics: Sequence[str] = METRICS,
        k: int = 5,
        bins: int | None = None,
        seed: int = 0,
        floor: bool = True,
        per_class: bool = True,
        pictures: int = 5000,
        progress: bool = False,
        sync_on_compute: bool = True,
        **kwargs: Any,
    ) -> None:
        # torchmetrics' own gathering hangs when a rank has no samples, so `_collect` does that job.
        super().__init__(sync_on_compute=False, compute_with_cache=False, **kwargs)
        names = (metrics,) if isinstance(metrics, str) else tuple(metrics)
        self.settings = Settings(names, k, bins, seed, floor, per_class)
        check_count("pictures", pictures, 0)
        self.value_range, self.progress = check_range(value_range), progress
        self._gathers, self._weights = sync_on_compute, weights
        # Not a submodule: it stays out of a parent's train(), state dict, optimiser and DDP.
        self._extractor = extractors.create(features, weights)
        self._logs = {"real": ImageLog(pictures), "fake": ImageLog(pictures)}
        self._loaded: FeatureSet | None = None
        self._moments: statistics_file.Moments | None = None
        for side in self._logs:
            self.add_state(f"{side}_features", [], "cat")
            self.add_state(f"{side}_labels", [], "cat")  # As bytes: a line of JSON for each.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migration.upgrade(state))

    @metric
    def update(
        self,
        images: Array | Sequence[Array],
        real: bool,
        labels: Any = None,
        *,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Adds a batch, or a list of images of any sizes. Labels are integers or strings."""
        if not isinstance(real, (bool, np.bool_)):
            raise TypeError(f"real must be True or False, got {type(real).__name__}")
        if real and self._loaded is not None:
            raise ValueError("the real statistics were loaded from a file, and take no more images")
        side = "real" if real else "fake"
        value_range = check_range(value_range or self.value_range)
        with _UPDATING:
            rows, batch = self._extract(side, images, value_range)
            names = [None] * len(rows) if labels is None else _names(labels, len(rows))
            if not len(rows):
                return
            self._check_width(f"these {side} images give", rows.shape[1])
            if batch is not None:
                self._logs[side].add(keys(rows), batch)
                self._logs[side].watch_range(images, value_range)
            text = "".join(f"{json.dumps(name)}\n" for name in names)
            features, lines = self._state(side)
            features.append(rows)
            lines.append(torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))

    def forward(self, *args: Any, **kwargs: Any) -> None:
        """The same as `update`. One batch has no meaningful score."""
        self.update(*args, **kwargs)

    def extract(self, images: Array | Sequence[Array]) -> Tensor:
        """Returns the features of images such as `update` takes, and keeps nothing."""
        with _UPDATING:
            return self._extract("given", images, self.value_range)[0]

    def score_generator(
        self, sample: Callable[[int], Any], count: int, *, batch_size: int = 64
    ) -> dict[str, Any]:
        """Puts `count` new fakes in place of the earlier ones, and returns as `compute` does.

        `sample(n)` returns n images, or a tuple (images, labels). Ranks share the count.
        """
        check_count("count", count)
        check_count("batch_size", batch_size)
        self._collect("real", False)  # Raises before any sampling if real images are missing.
        if self._shared(False):
            group = self.process_group
            count = len(range(dist.get_rank(group), count, dist.get_world_size(group)))
        self.reset_fake()
        with (
            tqdm(desc="generating", total=count, unit="image", leave=False) as bar,
            torch.no_grad(),
        ):
            while count:
                made = sample(min(batch_size, count))
                images, labels = made if isinstance(made, tuple) else (made, None)
                check_count("the number of images from sample()", len(images))
                self.update(images[:count], False, None if labels is None else labels[:count])
                bar.update(min(len(images), count))
                count = max(count - len(images), 0)
        return self.compute()

    def compute(self, *, local: bool = False) -> dict[str, Any]:
        """Returns "findings", "notes", "scores", "floor", "classes" and more: see docs/scoring.md.

        Under torch.distributed every rank must call it, unless `local` asks for this rank's
        samples alone. The same holds for `report` and `save_real`.
        """
        return self._compare(local).summary

    def report(self, path: Path, *, local: bool = False) -> dict[str, Any]:
        """Writes the collapse report, one self-contained HTML page. Returns as `compute` does."""
        comparison = self._compare(local)
        if self._writes(local):
            report.write(comparison, path)
        return comparison.summary

    def save_real(self, path: Path, *, pictures: bool = False, local: bool = False) -> None:
        """Stores the real features and labels. With `pictures`, thumbnails of the images too."""
        real = self._collect("real", local)
        if not len(real):
            raise ValueError(f"there are no real images to save in {path}")
        if self._writes(local):
            origin = self._extractor.origin(real.image_size, self.device)
            real = real if pictures else replace(real, pictures={})
            statistics_file.save(path, origin, real, self._moments)
        if self._shared(local):
            dist.barrier(self.process_group)  # Any rank may go on to load the file.

    def load_real(self, path: Path) -> None:
        """Takes the real side from a file. It outlasts `reset`, and ranks do not add it up.

        A file of `mu` and `sigma` gives FID alone. Real images may be added for the other scores.
        """
        header, real, moments = statistics_file.load(path)
        extractor = self._extractor
        if real is not None:
            if self._state("real")[0]:
                raise ValueError(f"loading {path} would drop the real images so far: reset() first")
            timms = extractors.DINOV2.get(extractor.name) == header["extractor"]
            if timms and not self._state("fake")[0]:  # As "dinov2" was up to modegan 0.2.0.
                change = "which is used in its place. Save the file again to get Meta's features"
                warnings.warn(f"{path} was made with timm's DINOv2, {change}.", stacklevel=2)
                extractor = extractors.create(header["extractor"], self._weights)
            extractor.check_origin(path, header, real.image_size, self.device)
        elif moments:
            self._check_width(f"{path} has", len(moments[0]))
        self._loaded, self._moments, self._extractor = real, moments, extractor

    def reset_fake(self) -> None:
        """Forgets the generated images and keeps the real ones."""
        self.fake_features: list[Tensor] = []
        self.fake_labels: list[Tensor] = []
        self._logs["fake"] = ImageLog(self._logs["fake"].capacity)

    def reset(self) -> None:
        """Forgets all that `update` was given."""
        super().reset()
        self._logs = {side: ImageLog(log.capacity) for side, log in self._logs.items()}

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any) -> Any:
        """A parent's .to() sets the device. The features stay on the CPU, in float32."""
        return super()._apply(fn, list(self.metric_state))

    def _state(self, side: str) -> tuple[list[Tensor], list[Tensor]]:
        features, lines = (getattr(self, f"{side}_{part}") for part in ("features", "labels"))
        return ([features], [lines]) if isinstance(features, Tensor) else (features, lines)

    def _extract(
        self, side: str, images: Any, value_range: tuple[float, float]
    ) -> tuple[Tensor, Tensor | list[Tensor] | None]:
        """Returns the features, and the images as bytes."""
        if self._extractor.name == extractors.GIVEN:
            batch = None
            rows = as_tensor(f"{side} features", images).to("cpu", torch.float32, copy=True)
        elif len(batch := as_batch(f"{side} images", images, value_range)):
            device = batch[0].device if self.device.type == "cpu" else self.device
            rows = self._extractor(batch, device)
        else:
            rows = torch.empty(0, 1)
        return as_samples(f"the features of this {side} batch", rows, 0), batch

    def _check_width(self, subject: str, width: int) -> None:
        known = [*self._state("real")[0][:1], *self._state("fake")[0][:1], *(self._moments or ())]
        for other in known if self._loaded is None else [self._loaded.features]:
            if other.shape[-1] != width:
                earlier = "the loaded mu has" if self._moments else "earlier ones gave"
                raise ValueError(f"{subject} {width} features, but {earlier} {other.shape[-1]}")

    def _shared(self, local: bool) -> bool:
        return self._gathers and not local and dist.is_available() and dist.is_initialized()

    def _writes(self, local: bool) -> bool:
        return not self._shared(local) or dist.get_rank(self.process_group) == 0

    def _collect(self, side: str, local: bool) -> FeatureSet:
        """One side from all ranks. The real one may be empty if the scores can do without it."""
        if side == "real" and self._loaded is not None:
            return self._loaded
        (features, lines), log = self._state(side), self._logs[side]
        if len(features) > 1:  # Joined in place, to save memory.
            features[:] = [torch.cat([rows.cpu() for rows in features])]
        text = b"".join(line.cpu().numpy().tobytes() for line in lines)
        labels = [json.loads(line) for line in text.splitlines()]
        sets = [FeatureSet(rows.cpu(), labels, log.jpegs, log.largest or None) for rows in features]
        if self._shared(local) and not self._is_synced:
            ranks: list[Any] = [None] * dist.get_world_size(self.process_group)
            dist.all_gather_object(ranks, sets, self.process_group)
            sets = [shard for rank in ranks for shard in rank]
        if sets:
            return concatenate(sets)
        if side == "fake" or (set(self.settings.metrics) - set(ONE_SET) and not self._moments):
            advice = f"call update(images, real={side == 'real'})"
            raise ValueError(f"there are no {side} images: {advice}")
        return FeatureSet(torch.empty(0, 1), [])

    @metric
    def _compare(self, local: bool) -> Comparison:
        device = self.device if self.device.type == "cuda" else torch.device("cpu")
        sides = (self._collect(side, local) for side in ("real", "fake"))
        pair = Pair(*(replace(side, features=side.features.to(device)) for side in sides))
        stored = self._moments and gaussian(*(x.to(device) for x in self._moments))
        comparison = Comparison(pair, self.settings, self._extractor.head, stored)
        comparison.run(lambda steps: tqdm(steps, "scoring", leave=False, disable=not self.progress))
        protocol = self._extractor.protocol
        notes = comparison.summary["notes"]
        for side in (side for side, log in self._logs.items() if log.in_unit_range):
            notes.append(
                f"All {side} pixels lie in [0, 1], though another range was stated. If that is"
                " wrong, so are the scores: state a range for each side."
            )
        if stored:
            notes.append(
                "FID is from a stored mu and sigma, and has no floor. It holds only if they were"
                " made with {extractor} ({resize}).".format(**protocol)
            )
        weights = self._weights and os.path.basename(self._weights)
        protocol |= {"weights": weights, "seed": self.settings.seed, "k": self.settings.k}
        comparison.summary["protocol"] = protocol
        return comparison


def _names(labels: Any, count: int) -> list[Any]:
    """Labels as text, so that the folder "3" is the class 3. macOS decomposes accents in names."""
    checked = as_labels("labels", labels, count)
    return [unicodedata.normalize("NFC", x) if isinstance(x, str) else str(int(x)) for x in checked]
