"""Scores streams of images."""

import json
import threading
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from tqdm import tqdm

from modegan.metrics import extractors, report, samples, sides
from modegan.metrics.comparison import METRICS, Comparison, Settings
from modegan.metrics.extractors import GIVEN, Path
from modegan.metrics.images import Album, as_bytes
from modegan.metrics.samples import Array, metric
from modegan.metrics.sides import Origin, Side

# Evaluators may share a network, whose mode an update switches. A lock of their own would not copy.
_UPDATING = threading.RLock()


class Evaluator(Metric):
    """Collects features of real and generated images, and computes every metric from them.

    `features` is "inception", "dinov2", "pixels", a timm name, "given" for rows that you have
    extracted, or a callable from float (N, 3, H, W) in [0, 1] to (N, features). `value_range` is
    that of floating-point images. `pictures` is the most thumbnails that each side keeps for the
    report. Other keywords go to `torchmetrics.Metric`.

    >>> evaluator = Evaluator("pixels", value_range=(-1, 1))
    >>> evaluator.update(torch.randn(50, 3, 8, 8).tanh(), real=True)
    >>> evaluator.update(torch.zeros(50, 3, 8, 8), real=False)
    >>> evaluator.compute()["scores"]["diversity"]
    0.0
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
        # torchmetrics' own gathering hangs when a rank has no samples, so `_side` does that job.
        super().__init__(sync_on_compute=False, compute_with_cache=False, **kwargs)
        names = (metrics,) if isinstance(metrics, str) else tuple(metrics)
        self.settings = Settings(names, k, bins, seed, floor, per_class)
        samples.check_count("pictures", pictures, 0)
        self.value_range, self.progress = _checked_range(value_range), progress
        self._gathers = sync_on_compute
        # Not a submodule: it stays out of a parent's train(), state dict, optimiser and DDP.
        self._extractor = extractors.create(features, weights)
        self._albums = {"real": Album(pictures), "fake": Album(pictures)}
        self._loaded: Side | None = None
        self._image_size: tuple[int, ...] | None = None
        for side in self._albums:
            self.add_state(f"{side}_features", [], "cat")
            self.add_state(f"{side}_labels", [], "cat")  # As bytes: a line of JSON for each.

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
        value_range = _checked_range(value_range or self.value_range)
        with _UPDATING:
            self._add(side, *self._rows(side, images, value_range), labels)

    def _add(
        self, side: str, rows: Tensor, batch: Tensor | list[Tensor] | None, labels: Any
    ) -> None:
        names = [None] * len(rows) if labels is None else _names(labels, len(rows))
        if not len(rows):
            return
        known = [*self._state("real")[0][:1], *self._state("fake")[0][:1]]
        for other in known if self._loaded is None else [self._loaded.features]:
            if other.shape[1] != rows.shape[1]:
                widths = f"{rows.shape[1]} features, but earlier ones gave {other.shape[1]}"
                raise ValueError(f"these {side} images give {widths}")
        if batch is not None:
            self._albums[side].add(samples.keys(rows), batch)
            self._image_size = tuple(batch[0].shape)
        text = "".join(f"{json.dumps(name)}\n" for name in names)
        features, lines = self._state(side)
        features.append(rows)
        lines.append(torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))

    def forward(self, *args: Any, **kwargs: Any) -> None:
        """The same as `update`. One batch has no meaningful score."""
        self.update(*args, **kwargs)

    def compute(self, *, local: bool = False) -> dict[str, Any]:
        """Returns "scores", "floor", "counts", "skipped", "classes" and "protocol".

        Under torch.distributed every rank must call it, unless `local` asks for this rank's
        samples alone. The same holds for `report` and `save_real`.
        """
        return self._compare(local).summary

    def report(self, path: Path, *, local: bool = False) -> dict[str, Any]:
        """Writes the collapse report, one self-contained HTML page. Returns as `compute` does."""
        comparison = self._compare(local)
        if self._writes(local):
            with sides.replacing(path) as file:
                file.write(report.render(comparison).encode(errors="replace"))
        return comparison.summary

    def save_real(self, path: Path, *, pictures: bool = False, local: bool = False) -> None:
        """Stores the real features and labels. With `pictures`, thumbnails of the images too."""
        side = self._side("real", local)
        if self._writes(local):
            sides.save(path, side if pictures else replace(side, pictures={}), self._origin(side))
        if self._shared(local):
            dist.barrier(self.process_group)  # Any rank may go on to load the file.

    def load_real(self, path: Path) -> None:
        """Takes the real side from a file. It outlasts `reset`, and ranks do not add it up."""
        if self._state("real")[0]:
            raise ValueError(f"loading {path} would drop the real images so far: reset() first")
        side, stored = sides.load(path)
        made = f"{path} was made with {stored.extractor} ({stored.resize})"
        if (stored.extractor, stored.resize) != (self._extractor.name, self._extractor.resize):
            raise ValueError(f"{made}, not with {self._extractor.name} ({self._extractor.resize})")
        theirs, ours = np.array(stored.probe), np.array(self._origin(side).probe)
        # The margin is for other hardware, and TF32.
        if len(ours) != len(theirs) or np.linalg.norm(ours - theirs) > 0.01 * np.linalg.norm(ours):
            raise ValueError(f"{made}, but with other weights or code: its features differ")
        self._loaded = side

    def reset_fake(self) -> None:
        """Forgets the generated images and keeps the real ones."""
        self.fake_features: list[Tensor] = []
        self.fake_labels: list[Tensor] = []
        self._albums["fake"] = Album(self._albums["fake"].capacity)

    def reset(self) -> None:
        """Forgets all that `update` was given."""
        super().reset()
        self._albums = {side: Album(album.capacity) for side, album in self._albums.items()}

    def _state(self, side: str) -> tuple[list[Tensor], list[Tensor]]:
        features, lines = (getattr(self, f"{side}_{part}") for part in ("features", "labels"))
        return ([features], [lines]) if isinstance(features, Tensor) else (features, lines)

    def _rows(
        self, side: str, images: Array | Sequence[Array], value_range: tuple[float, float]
    ) -> tuple[Tensor, Tensor | list[Tensor] | None]:
        """Returns the features, and the images as bytes."""
        batch: Tensor | list[Tensor] | None = None
        name = f"{side} images"
        if self._extractor.name == GIVEN:
            rows = samples.as_tensor(f"{side} features", images)  # type: ignore[arg-type]
            rows = rows.to("cpu", torch.float32, copy=True)
        else:
            if isinstance(images, (list, tuple)):
                singles = (samples.as_tensor(name, image)[None] for image in images)
                batch = [as_bytes(name, image, value_range)[0] for image in singles]
            else:
                batch = as_bytes(name, images, value_range)  # type: ignore[arg-type]
            if not len(batch):
                return torch.empty(0, 1), None
            rows = self._extractor(batch, batch[0].device if self._on_cpu else self.device)
        return samples.as_samples(f"the features of this {side} batch", rows, 0), batch

    @property
    def _on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def _shared(self, local: bool) -> bool:
        return self._gathers and not local and dist.is_available() and dist.is_initialized()

    def _writes(self, local: bool) -> bool:
        return not self._shared(local) or dist.get_rank(self.process_group) == 0

    def _side(self, side: str, local: bool) -> Side:
        if side == "real" and self._loaded is not None:
            return self._loaded
        features, lines = self._state(side)
        if len(features) > 1:
            features[:] = [torch.cat([rows.cpu() for rows in features])]  # Kept once, not twice.
        text = b"".join(line.cpu().numpy().tobytes() for line in lines)
        own = [rows.cpu() for rows in features], text, self._albums[side].pictures, self._image_size
        shards: list[Any] = [own]
        if self._shared(local) and not self._is_synced:
            shards = [None] * dist.get_world_size(self.process_group)
            dist.all_gather_object(shards, own, self.process_group)
        parts = [rows for shard in shards for rows in shard[0]]
        if not parts:
            raise ValueError(
                f"there are no {side} images: call update(images, real={side == 'real'})"
            )
        return Side(
            parts[0] if len(parts) == 1 else torch.cat(parts),
            [json.loads(line) for shard in shards for line in shard[1].splitlines()],
            {key: jpeg for shard in shards for key, jpeg in shard[2].items()},
            next((shard[3] for shard in shards if shard[3]), None),
        )

    def _origin(self, side: Side) -> Origin:
        probe: list[float] = []
        if side.image_size is not None:
            noise = np.random.RandomState(0).randint(0, 256, (1, *side.image_size), np.uint8)
            probe = self._extractor(torch.from_numpy(noise), self.device)[0].tolist()
        return Origin(self._extractor.name, self._extractor.resize, probe)

    @metric
    def _compare(self, local: bool) -> Comparison:
        extractor = self._extractor
        comparison = Comparison(
            self._side("real", local),
            self._side("fake", local),
            self.settings,
            extractor.head,
            self.device if self.device.type == "cuda" else torch.device("cpu"),
            lambda steps: tqdm(steps, "scoring", leave=False, disable=not self.progress),
        )
        comparison.summary["protocol"] = {
            "extractor": extractor.name,
            "weights": extractor.weights,
            "resize": extractor.resize,
            "seed": self.settings.seed,
            "k": self.settings.k,
        }
        return comparison


def _checked_range(value_range: tuple[float, float]) -> tuple[float, float]:
    if len(value_range) != 2 or not -np.inf < value_range[0] < value_range[1] < np.inf:
        raise ValueError(f"value_range must be (low, high), got {value_range!r}")
    return value_range


def _names(labels: Any, count: int) -> list[Any]:
    """Labels as text, so that the folder "3" is the class 3. macOS decomposes accents in names."""
    checked = samples.as_labels("labels", labels, count)
    return [unicodedata.normalize("NFC", x) if isinstance(x, str) else str(int(x)) for x in checked]
