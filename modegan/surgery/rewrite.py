"""Opens fused models that version 0.2.0 pickled. They name this file and its `restore`.

That version removed upsamplings and activations from a method, and set the next layer to do them.
The method is no longer rewritten, so each such layer is reset to do only its own work.
"""

from typing import Any

from torch import nn

from modegan.layers.equalized import EqualizedConv2d, EqualizedResizeConv2d
from modegan.surgery.fuse import fuse
from modegan.surgery.layers import ConvResize2d

_PLAIN: dict[type, type] = {ConvResize2d: nn.Conv2d, EqualizedResizeConv2d: EqualizedConv2d}


class _Pending(nn.Module):
    """Holds the place of a module until pickle brings its state."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__, plans = vars(self).pop("stored")
        self.__setstate__(state)
        modules = dict(self.named_modules(remove_duplicate=False))
        for *_, takers in plans:
            for path, attribute, value, neutral in takers:
                if getattr(layer := modules.get(path), attribute, None) == value:
                    setattr(layer, attribute, neutral)
                    layer.__class__ = _PLAIN.get(type(layer), type(layer))
        fuse(self)


def restore(cls: type[nn.Module], plans: tuple[Any, ...]) -> nn.Module:
    module = object.__new__(_Pending)
    vars(module)["stored"] = cls, plans
    return module
