"""The layers and losses as functions."""

from modegan.losses.mmm import mmm_loss
from modegan.losses.mode_seeking import mode_seeking_loss
from modegan.ops.minibatch_stddev import minibatch_stddev
from modegan.ops.pixel_norm import pixel_norm
from modegan.ops.resize_conv import resize_conv2d

__all__ = ["minibatch_stddev", "mmm_loss", "mode_seeking_loss", "pixel_norm", "resize_conv2d"]
