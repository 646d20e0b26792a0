"""Feature extractors: each turns uint8 colour images into one row of float32 numbers apiece."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modegan.metrics.samples import as_tensor, members, metric, spans

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
GIVEN = "given"  # The name for features that the user has extracted.
PIXELS_SIDE = 32
_MOST_RESIZED = 2**25  # About how many values are held as floats at their full size.
Path = str | os.PathLike[str]


@dataclass
class Extractor:
    """`prepare` takes images of one size to the network's input. `head` maps features to logits."""

    name: str
    resize: str
    prepare: Callable[[Tensor], Tensor]
    network: Callable[[Tensor], Any]
    head: Tensor | None = None
    weights: str | None = None  # The name of the user's file, if they came from one.
    ours: bool = True  # A network of the user's is neither moved nor fed smaller batches.

    @metric
    def __call__(self, images: Tensor | list[Tensor], device: torch.device) -> Tensor:
        """Takes a batch, or a list of (3, H, W) images of any sizes. Returns rows on the CPU."""
        modules = list(self.network.modules()) if isinstance(self.network, nn.Module) else []
        if modules and self.ours:
            with torch.inference_mode(False):
                modules[0].to(device)
        elif modules:
            device = next((p.device for p in modules[0].parameters()), device)
        training = [module for module in modules if module.training]
        try:
            for module in training:
                module.training = False
            return self._extract(images, device)
        finally:
            for module in training:
                module.training = True

    def _extract(self, images: Tensor | list[Tensor], device: torch.device) -> Tensor:
        if isinstance(images, Tensor) and not self.ours:
            return self._run(self.prepare(images.to(device)))
        # A CPU is fastest while a network's activations stay in cache.
        step, parts = 4 if device.type == "cpu" and self.name != "pixels" else 64, []
        for batch in (images[span] for span in spans(len(images), step)):
            sizes = [
                alike[span]
                for shape, alike in members(image.shape for image in batch).items()
                for span in spans(len(alike), _MOST_RESIZED // shape.numel() + 1)
            ]
            inputs = [self.prepare(torch.stack([batch[i] for i in s]).to(device)) for s in sizes]
            rows = torch.cat([self._run(x) for x in ([torch.cat(inputs)] if self.ours else inputs)])
            parts.append(rows[torch.tensor([i for s in sizes for i in s], device="cpu").argsort()])
        return torch.cat(parts)

    def _run(self, x: Tensor) -> Tensor:
        rows = as_tensor(f"the output of {self.name}", self.network(x))
        if rows.dim() < 2 or len(rows) != len(x):
            wanted = f"({len(x)}, features) for {len(x)} images"
            raise ValueError(f"{self.name} must return {wanted}, got {tuple(rows.shape)}")
        return rows.flatten(1).to("cpu", torch.float32, copy=True)


def create(features: str | Callable[[Tensor], Any], weights: Path | None) -> Extractor:
    if not isinstance(features, str) and not callable(features):
        raise TypeError(f"features must be a name or a callable, got {features!r}")
    if weights is not None and (callable(features) or features in ("pixels", GIVEN)):
        raise ValueError(f"features={features!r} takes no weights, got {weights}")
    if callable(features):
        name = getattr(features, "__name__", type(features).__name__)
        return Extractor(f"callable {name}", "none", _unit_range, features, ours=False)
    if features == GIVEN:
        return Extractor(GIVEN, "none", _unit_range, nn.Identity())
    if features == "pixels":
        prepare = partial(_bicubic, size=(PIXELS_SIDE, PIXELS_SIDE), mean=(0,) * 3, std=(1,) * 3)
        return Extractor(
            "pixels", f"antialiased bicubic to {PIXELS_SIDE} px", prepare, nn.Identity()
        )
    if weights is not None and not os.path.isfile(weights):
        raise FileNotFoundError(f"there is no weights file {weights}")
    try:
        # Building a network draws initial weights, which must not move the user's random stream.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            made = _inception(weights) if features == "inception" else _timm(features, weights)
        return made if weights is None else replace(made, weights=os.path.basename(weights))
    except ImportError:
        raise
    except Exception as error:
        source = "its usual address" if weights is None else weights
        advice = "Give a file of its weights, or choose other features: 'pixels' needs no download"
        raise OSError(f"cannot load {features!r} from {source}: {error}\n{advice}.") from error


def _inception(weights: Path | None) -> Extractor:
    from torch_fidelity import feature_extractor_inceptionv3 as fidelity

    if weights is not None:  # torch-fidelity runs any pickle, so see first that it holds tensors.
        torch.load(weights, "cpu", weights_only=True)
    model = fidelity.FeatureExtractorInceptionV3("inception", ["2048"], weights, verbose=True)
    for block in model.modules():
        if isinstance(block, fidelity.BasicConv2d):
            block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
    *layers, head = model.children()
    network = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    resize = "TensorFlow 1 bilinear to 299 px"
    return Extractor("inception", resize, _inception_input, network, head.weight.detach())


def _inception_input(images: Tensor) -> Tensor:
    from torch_fidelity.interpolate_compat_tensorflow import (
        interpolate_bilinear_2d_like_tensorflow1x as resize,
    )

    x = resize(images.float(), size=(299, 299), align_corners=False)
    return ((x - 128) / 128).contiguous(memory_format=torch.channels_last)


def _timm(name: str, weights: Path | None) -> Extractor:
    import timm

    name = DINOV2 if name == "dinov2" else name.removeprefix("timm/")
    options: dict[str, Any] = {"img_size": 224} if "dinov2" in name else {}
    if weights is not None:
        options["pretrained_cfg_overlay"] = {"file": os.fspath(weights)}
    model: Any = timm.create_model(name, pretrained=True, **options)
    config, classifier = model.pretrained_cfg, model.get_classifier()
    head = classifier.weight.detach() if isinstance(classifier, nn.Linear) else None
    model.reset_classifier(0)
    model.eval().requires_grad_(False).to(memory_format=torch.channels_last)
    size = (224, 224) if "dinov2" in name else tuple(config["input_size"][1:])
    prepare = partial(_bicubic, size=size, mean=config["mean"], std=config["std"])
    full_name = ".".join(filter(None, [config["architecture"], config.get("tag")]))
    return Extractor(full_name, f"antialiased bicubic to {size[0]} px", prepare, model, head)


def _unit_range(images: Tensor) -> Tensor:
    return images.to(torch.float32, memory_format=torch.contiguous_format) / 255


def _bicubic(images: Tensor, size: Any, mean: Any, std: Any) -> Tensor:
    x = images.float()
    if x.shape[2:] != size:
        x = F.interpolate(x.contiguous(), size, mode="bicubic", antialias=True).clamp_(0, 255)
    x = (x / 255 - x.new_tensor(mean)[:, None, None]) / x.new_tensor(std)[:, None, None]
    return x.contiguous(memory_format=torch.channels_last)
