"""What AttnGAN needs to run on today's libraries. Copy this file beside its main.py.

The patch puts each namespace in the place of the library, in the one file that uses it.
"""

import pickle
from functools import partial
from types import SimpleNamespace
from typing import Any

import pandas
import yaml
from PIL import ImageFont
from skimage.transform import pyramid_expand
from torch.hub import load_state_dict_from_url
from torchvision import models


def _font(name: str, size: int) -> Any:
    """The captions in its pictures ask for a font from Pillow's source tree."""
    try:
        return ImageFont.truetype(name, size)
    except OSError:
        return ImageFont.load_default(size)


def _read_csv(path: str, delim_whitespace: bool, **options: Any) -> Any:
    return pandas.read_csv(path, sep=r"\s+", **options)


def _expand(image: Any, multichannel: bool = True, **options: Any) -> Any:
    return pyramid_expand(image, channel_axis=-1, **options)


def _load_pickle(file: Any, encoding: str = "latin1") -> Any:
    """Python 2 wrote the data's pickles."""
    return pickle.load(file, encoding=encoding)


def model_zoo(cfg: Any) -> SimpleNamespace:
    """Leaves out the Inception download if a DAMSM checkpoint will overwrite all its weights."""

    def load_url(url: str) -> Any:
        return _inception().state_dict() if cfg.TRAIN.NET_E else load_state_dict_from_url(url)

    return SimpleNamespace(load_url=load_url)


def merge(settings: dict[str, Any], into: dict[str, Any]) -> None:
    """Takes the place of a function that is written in Python 2."""
    for name, value in settings.items():
        if name not in into:
            raise KeyError(f"the configuration has no setting {name}")
        if isinstance(value, dict) and isinstance(into[name], dict):
            merge(value, into[name])
        elif type(value) is type(into[name]):
            into[name] = value
        else:
            raise ValueError(f"{name} must be of type {type(into[name]).__name__}, got {value!r}")


_inception = partial(models.inception_v3, init_weights=False)  # Their initialiser is slow.
FONTS = SimpleNamespace(truetype=_font)
MODELS = SimpleNamespace(inception_v3=_inception)
PANDAS = SimpleNamespace(read_csv=_read_csv)
PICKLE = SimpleNamespace(load=_load_pickle, dump=pickle.dump)
SKIMAGE = SimpleNamespace(transform=SimpleNamespace(pyramid_expand=_expand))
YAML = SimpleNamespace(load=yaml.safe_load)
