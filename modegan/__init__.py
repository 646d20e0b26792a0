"""Losses, layers and fused kernels that find and cure mode collapse in GANs."""

from modegan import functional, metrics
from modegan.layers.attention import SelfAttention2d
from modegan.layers.discriminator import InstanceNoise, MinibatchStdDev
from modegan.layers.equalized import EqualizedConv2d, EqualizedLinear, EqualizedResizeConv2d
from modegan.layers.normalization import ConditionalBatchNorm2d, PixelNorm
from modegan.layers.resize_conv import ResizeConv2d
from modegan.losses.draws import take_draws
from modegan.losses.mmm import MMMLoss
from modegan.losses.mode_seeking import ModeSeekingLoss
from modegan.losses.penalties import gradient_penalty, r1_penalty
from modegan.ops.dispatch import use_kernels
from modegan.ops.library import build_info
from modegan.sampler import ClassGroupedSampler
from modegan.surgery.fuse import fuse
from modegan.surgery.transposed import replace_transposed

__all__ = [
    "ClassGroupedSampler",
    "ConditionalBatchNorm2d",
    "EqualizedConv2d",
    "EqualizedLinear",
    "EqualizedResizeConv2d",
    "InstanceNoise",
    "MMMLoss",
    "MinibatchStdDev",
    "ModeSeekingLoss",
    "PixelNorm",
    "ResizeConv2d",
    "SelfAttention2d",
    "build_info",
    "functional",
    "fuse",
    "gradient_penalty",
    "metrics",
    "r1_penalty",
    "replace_transposed",
    "take_draws",
    "use_kernels",
]
