"""Self-attention over pixels."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from modegan.ops.attention import attention
from modegan.ops.internals import has_hooks
from modegan.ops.resize_conv import resize_conv2d
from modegan.ops.tensors import check_float


class SelfAttention2d(nn.Module):
    """SAGAN's x + gamma * out(softmax(query . key) value), on x of shape (N, channels, H, W).

    Queries and keys have channels / 8 features, and values channels / 2, at least one each.
    `gamma` starts at zero, so a new layer is the identity. Memory is linear in H W, except in
    a step that takes a second derivative.

    >>> SelfAttention2d(16)(torch.randn(2, 16, 7, 7)).shape
    torch.Size([2, 16, 7, 7])
    """

    def __init__(
        self,
        channels: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if channels < 1:
            raise ValueError(f"channels must be positive, got {channels}")
        self.channels = channels
        keys, values = max(channels // 8, 1), max(channels // 2, 1)
        self.query = nn.Conv2d(channels, keys, 1, device=device, dtype=dtype)
        # Softmax would cancel a bias on the keys.
        self.key = nn.Conv2d(channels, keys, 1, bias=False, device=device, dtype=dtype)
        self.value = nn.Conv2d(channels, values, 1, device=device, dtype=dtype)
        self.out = nn.Conv2d(values, channels, 1, device=device, dtype=dtype)
        self.gamma = nn.Parameter(torch.zeros((), device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gamma)

    def forward(self, x: Tensor) -> Tensor:
        check_float("x", x, 0)
        if x.dim() != 4 or x.shape[1] != self.channels:
            raise ValueError(f"x must have shape (N, {self.channels}, H, W), got {tuple(x.shape)}")
        *inputs, out = layers = self.query, self.key, self.value, self.out
        if not all(map(_is_pointwise, layers)):
            parts = [layer(x) for layer in inputs]
            return x + self.gamma * out(attention(torch.cat(parts, 1), parts[0].shape[1]))
        # One product serves the three inputs, and gamma scales weights in place of pixels.
        weights, biases = zip(*map(_parameters, inputs), strict=True)
        stacked = resize_conv2d(x, torch.cat(weights), torch.cat(biases), scale_factor=1)
        weight, bias = (self.gamma * parameter for parameter in _parameters(out))
        return x + resize_conv2d(attention(stacked, len(biases[0])), weight, bias, scale_factor=1)


def _is_pointwise(layer: nn.Conv2d) -> bool:
    """Whether a call of the layer does nothing but mix channels by its weight and its bias."""
    if type_before_parametrizations(layer) is not nn.Conv2d or has_hooks(layer):
        return False
    shape = layer.kernel_size, layer.stride, layer.padding, layer.groups
    return shape == ((1, 1), (1, 1), (0, 0), 1)


def _parameters(layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
    weight, bias = layer.weight, layer.bias
    return weight, weight.new_zeros(len(weight)) if bias is None else bias
