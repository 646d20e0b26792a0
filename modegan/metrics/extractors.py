"""Feature extractors: each turns uint8 colour images into one row of float32 numbers apiece."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modegan.metrics import resizing
from modegan.metrics.checks import as_tensor
from modegan.metrics.files import Path
from modegan.metrics.numerics import metric, spans
from modegan.metrics.vision_transformer import ClassToken

_PUBLISHED_INCEPTION = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
GIVEN = "given"  # The name for features that the user has extracted.
DINOV2 = {
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
    "dinov2-large": "vit_large_patch14_dinov2.lvd142m",
}
# One network, behind the resize of each FID package.
INCEPTION = {
    "inception": resizing.Resize("TensorFlow 1 bilinear", 299, 128 / 255, 128 / 255),
    "inception-clean-fid": resizing.Resize("antialiased bicubic", 299, 128 / 255, 128 / 255),
    "inception-pytorch-fid": resizing.Resize("bilinear", 299, 0.5, 0.5),
}


@dataclass
class Extractor:
    """`head` maps features to logits. With no `resize`, the network is the user's, or absent."""

    name: str
    resize: resizing.Resize | None
    network: Callable[[Tensor], Any]
    head: Tensor | None = None

    @property
    def protocol(self) -> dict[str, Any]:
        return {"extractor": self.name, "resize": str(self.resize or "none")}

    @metric
    def __call__(self, images: Tensor | list[Tensor], device: torch.device) -> Tensor:
        """Takes a batch, or a list of (3, H, W) images of any sizes. Returns rows on the CPU."""
        modules = list(self.network.modules()) if isinstance(self.network, nn.Module) else []
        with _inference(modules):
            if self.resize is None:  # A user's network keeps its device and its batch size.
                device = next((p.device for m in modules for p in m.parameters()), device)
                batches = [images] if isinstance(images, Tensor) else [x[None] for x in images]
                floats = (x.to(device).contiguous().float() / 255 for x in batches)
                return torch.cat([self._run(x) for x in floats])
            with torch.inference_mode(False):
                modules[0].to(device)
            # A CPU is fastest while a network's activations stay in cache.
            step = 4 if device.type == "cpu" and self.name != "pixels" else 64
            parts = (self.resize(images[span], device) for span in spans(len(images), step))
            return torch.cat([self._run(x) for x in parts])

    def origin(self, image_size: tuple[int, ...] | None, device: torch.device) -> dict[str, Any]:
        """The protocol, and the features of a fixed probe image, which tell weights apart."""
        if image_size is None:
            return self.protocol | {"probe": []}
        noise = np.random.RandomState(0).randint(0, 256, (1, *image_size), np.uint8)
        return self.protocol | {"probe": self(torch.from_numpy(noise), device)[0].tolist()}

    def check_origin(
        self, path: Path, stored: dict[str, Any], image_size: Any, device: torch.device
    ) -> None:
        made, own = ("with {extractor} ({resize})".format(**x) for x in (stored, self.protocol))
        if made != own:
            raise ValueError(f"{path} was made {made}, not {own}")
        theirs, ours = np.array(stored["probe"]), np.array(self.origin(image_size, device)["probe"])
        # The margin is for other hardware, and for files that were made with TF32.
        if len(ours) != len(theirs) or np.linalg.norm(ours - theirs) > 0.01 * np.linalg.norm(ours):
            raise ValueError(f"{path} was made {made}, but with other weights or code")

    def _run(self, x: Tensor) -> Tensor:
        rows = as_tensor(f"the output of {self.name}", self.network(x))
        if rows.dim() < 2 or len(rows) != len(x):
            wanted = f"({len(x)}, features) for {len(x)} images"
            raise ValueError(f"{self.name} must return {wanted}, got {tuple(rows.shape)}")
        return rows.flatten(1).to("cpu", torch.float32, copy=True)


@contextlib.contextmanager
def _inference(modules: list[nn.Module]) -> Iterator[None]:
    """Eval mode in full float32. cuDNN defaults to TF32, under which GPUs give different scores."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as undo:
        for module in modules:
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for op in backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul:
            if op.fp32_precision not in ("none", "ieee"):
                undo.callback(setattr, op, "fp32_precision", op.fp32_precision)
                op.fp32_precision = "ieee"
        yield


def create(features: str | Callable[[Tensor], Any], weights: Path | None) -> Extractor:
    if not isinstance(features, str) and not callable(features):
        raise TypeError(f"features must be a name or a callable, got {features!r}")
    if weights is not None and (callable(features) or features in ("pixels", GIVEN)):
        raise ValueError(f"features={features!r} takes no weights, got {weights}")
    if callable(features):
        name = getattr(features, "__name__", type(features).__name__)
        return Extractor(f"callable {name}", None, features)
    if features in ("pixels", GIVEN):
        resize = None if features == GIVEN else resizing.Resize("antialiased bicubic", 32, 0, 1)
        return Extractor(features, resize, nn.Identity())
    if weights is not None and not os.path.isfile(weights):
        raise FileNotFoundError(f"there is no weights file {weights}")
    try:
        # Building a network draws initial weights, which must not move the user's random stream.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            build = (
                _inception if features in INCEPTION else _dinov2 if features in DINOV2 else _timm
            )
            return build(features, weights)
    except ImportError:
        raise
    except Exception as error:
        source = "its usual address" if weights is None else weights
        advice = "Give a file of its weights, or choose other features: 'pixels' needs no download"
        raise OSError(f"cannot load {features!r} from {source}: {error}\n{advice}.") from error


def _inception(name: str, weights: Path | None) -> Extractor:
    from torch_fidelity import feature_extractor_inceptionv3 as fidelity

    if weights is not None:  # torch-fidelity runs any pickle, so see first that it holds tensors.
        with open(weights, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest != _PUBLISHED_INCEPTION:  # Its format is too old for that check in torch 2.16.
            torch.load(weights, "cpu", weights_only=True)
    model = fidelity.FeatureExtractorInceptionV3("inception", ["2048"], weights, verbose=True)
    for block in model.modules():
        if isinstance(block, fidelity.BasicConv2d):
            block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
    *layers, head = model.children()
    network = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return Extractor(name, INCEPTION[name], network, head.weight.detach())


def _dinov2(name: str, weights: Path | None) -> Extractor:
    """Meta's model at 224 px, behind the resize of the published FD-DINOv2 (Stein et al., 2023)."""
    model = _timm_model(DINOV2[name], weights)
    # Meta shrinks the 37 x 37 position embeddings to 16 x 16 with no antialiasing, and by a factor
    # of 16.1 / 37. timm's own resampling moves the features by 5%.
    token, grid = model.pos_embed[:, :1], model.pos_embed[:, 1:].mT.unflatten(2, (37, 37))
    grid = F.interpolate(grid, scale_factor=16.1 / 37, mode="bicubic")
    model.set_input_size(img_size=(224, 224))
    model.pos_embed.data = torch.cat([token, grid.flatten(2).mT], 1)
    config = model.pretrained_cfg
    resize = resizing.Resize("Pillow's 8-bit bicubic", 224, config["mean"], config["std"])
    return Extractor(name, resize, ClassToken(model))


def _timm(features: str, weights: Path | None) -> Extractor:
    name, at, side = features.removeprefix("timm/").partition("@")
    size = int(side) if at else 224 if "dinov2" in name else None  # DINOv2's default is 518 px.
    model = _timm_model(name, weights, **({"img_size": size} if size and "vit_" in name else {}))
    config, classifier = model.pretrained_cfg, model.get_classifier()
    head = classifier.weight.detach() if isinstance(classifier, nn.Linear) else None
    model.reset_classifier(0)
    size = size or config["input_size"][1]
    resize = resizing.Resize("antialiased bicubic", size, config["mean"], config["std"])
    full_name = ".".join(filter(None, [config["architecture"], config.get("tag")]))
    return Extractor(full_name + at + side, resize, model, head)


def _timm_model(name: str, weights: Path | None, **options: Any) -> Any:
    import timm

    if weights is not None:
        options["pretrained_cfg_overlay"] = {"file": os.fspath(weights)}
    model: Any = timm.create_model(name, pretrained=True, **options)
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)
