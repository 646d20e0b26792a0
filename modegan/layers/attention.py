"""Self-attention over pixels."""

import torch
from torch import Tensor, nn

from modegan.ops.tensors import check_float


class SelfAttention2d(nn.Module):
    """SAGAN's x + gamma * out(softmax(query . key) value), on x of shape (N, channels, H, W).

    Queries and keys have channels / 8 features, and values channels / 2, at least one each.
    `gamma` starts at zero, so a new layer is the identity. Memory grows as N (H W)^2.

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
        query, key, value = (layer(x).flatten(2) for layer in (self.query, self.key, self.value))
        # Written out: PyTorch's fused attention has no second derivative, which penalties need.
        attention = torch.bmm(query.mT, key).softmax(-1)
        mixed = torch.bmm(value, attention.mT).view(*value.shape[:2], *x.shape[2:])
        return x + self.gamma * self.out(mixed)
