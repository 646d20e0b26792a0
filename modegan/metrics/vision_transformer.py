"""DINOv2's forward pass, with less work than timm's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ClassToken(nn.Module):
    """Gives the class token of timm's DINOv2. The last block computes no other token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, images: Tensor) -> Tensor:
        model = self.model
        x = model.patch_embed(images)
        x = torch.cat([model.cls_token.expand(len(x), 1, -1), x], 1) + model.pos_embed
        for block in model.blocks:
            attention, mlp = block.attn, block.mlp
            parts = attention.qkv(block.norm1(x)).unflatten(2, (3, attention.num_heads, -1))
            query, key, value = parts.permute(2, 0, 3, 1, 4)
            if block is model.blocks[-1]:
                x, query = x[:, :1], query[:, :, :1]
            mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
            # In place, because fresh memory costs a CPU more than these steps' arithmetic.
            x.addcmul_(attention.proj(mixed), block.ls1.gamma)
            x.addcmul_(mlp.fc2(torch.ops.aten.gelu_(mlp.fc1(block.norm2(x)))), block.ls2.gamma)
        return model.norm(x[:, 0])
