"""Makes a model run its pairs of layers as single kernels."""

import torch
from torch import Tensor, nn

from modegan.functional import pixel_norm
from modegan.layers.equalized import EqualizedConv2d
from modegan.layers.normalization import PixelNorm
from modegan.surgery import callers, internals
from modegan.surgery.mode import Hooks, current
from modegan.surgery.modules import check_model, kind
from modegan.surgery.report import Report


def fuse(model: nn.Module, *, plain_convs: bool = True) -> Report:
    """From now on, runs each upsampling and the convolution that reads it as one kernel.

    A LeakyReLU is likewise folded into a `PixelNorm` that reads it. With `plain_convs`, other 3x3
    convolutions use the kernel too where it is faster. Every layer and method returns what it did
    before. Pairs are found at each call, so the report fills as the model runs.

    >>> model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(8, 4, 3, padding=1))
    >>> report = fuse(model)
    >>> images = model(torch.randn(2, 8, 4, 4))
    >>> report
    fused 0 + 1: nearest x2
    1 changed, 0 skipped. The model computes what it did before.
    """
    check_model(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must not be TorchScript, got {type(model).__name__}")
    report = Report("No pair yet. They are found as the model runs, without torch.compile.")
    if not internals.available():
        report = Report(f"The model runs unfused on torch {torch.__version__}.")
    pixel_norms = any(kind(module) in (PixelNorm, FusedPixelNorm) for module in model.modules())
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        callers.REPORTS[module] = name, report
        _adopt(module)
        # A checkpoint or a script may call a block directly, so each can open the mode.
        block = module is model or _has_fusable_child(module)
        if block or _pads(module):
            hooks = vars(module).get("modegan_hooks") or Hooks(module, block)
            hooks.plain_convs, hooks.pixel_norms = plain_convs, pixel_norms
            vars(module)["modegan_hooks"] = hooks
    return report


def _has_fusable_child(module: nn.Module) -> bool:
    return any(isinstance(m, (nn.Conv2d, PixelNorm)) for m in module.modules() if m is not module)


def _pads(module: nn.Module) -> bool:
    if type(module) is nn.Conv2d:
        return module.padding_mode != "zeros"
    return type(module) in callers.PADDINGS


class FusedPixelNorm(PixelNorm):
    """Shows its call to the mode, which by itself sees only PyTorch's functions."""

    takes_record_of = "activation"

    def forward(self, x: Tensor) -> Tensor:
        if mode := current():
            return mode.__torch_function__(pixel_norm, (), (x, self.eps, self.negative_slope))
        return super().forward(x)


class FusedEqualizedConv2d(EqualizedConv2d):
    """Hands an upsampled input to `F.conv2d` as it is, where the mode recognises it."""

    takes_record_of = "upsampling"

    def forward(self, input: Tensor) -> Tensor:
        if (mode := current()) and mode.is_upsampled(input):
            return self.forward_as_conv2d(input)
        return super().forward(input)


def _adopt(module: nn.Module) -> None:
    cls = {PixelNorm: FusedPixelNorm, EqualizedConv2d: FusedEqualizedConv2d}.get(kind(module))
    if cls is not None:
        # A parametrization keeps its properties in a subclass that it has made.
        own = dict(vars(type(module))) if kind(module) is not type(module) else None
        module.__class__ = type(f"Parametrized{cls.__name__}", (cls,), own) if own else cls
