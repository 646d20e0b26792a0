"""The PyTorch that users write for each op. Layers read the parameters of ours."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modegan


def parameters(layer: nn.Module) -> tuple[Tensor, Tensor]:
    scale = getattr(layer, "scale", None)
    return layer.weight if scale is None else layer.weight * scale, layer.bias


def resize_conv(layer: nn.Module, x: Tensor) -> Tensor:
    x, pad = F.interpolate(x, scale_factor=2, mode=layer.mode), layer.kernel_size[0] // 2
    if layer.padding_mode == "zeros":
        return F.conv2d(x, *parameters(layer), padding=pad)
    return F.conv2d(F.pad(x, (pad,) * 4, layer.padding_mode), *parameters(layer))


def folded(layer: nn.Module, x: Tensor) -> Tensor:
    """Nearest 2x and a convolution are one transposed convolution, with a kernel one tap wider."""
    weight, bias = parameters(layer)
    w = F.pad(weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    w = w[:, :, 1:] + w[:, :, :-1]
    return F.conv_transpose2d(x, w[..., 1:] + w[..., :-1], bias, 2, layer.kernel_size[0] // 2)


def conv(layer: nn.Module, x: Tensor) -> Tensor:
    return F.conv2d(x, *parameters(layer), padding=layer.padding)


def linear(layer: nn.Module, x: Tensor) -> Tensor:
    return F.linear(x, *parameters(layer))


def network(layers: nn.Sequential, x: Tensor, fold: bool = False) -> Tensor:
    stock = {
        modegan.EqualizedLinear: linear,
        modegan.EqualizedConv2d: conv,
        modegan.EqualizedResizeConv2d: folded if fold else resize_conv,
        modegan.PixelNorm: lambda _, x: pixel_norm(x),
        modegan.MinibatchStdDev: lambda _, x: stddev(x),
    }
    for layer in layers:
        x = stock[type(layer)](layer, x) if type(layer) in stock else layer(x)
    return x


def attention(layer: nn.Module, x: Tensor) -> Tensor:
    query, key, value = (part(x).flatten(2) for part in (layer.query, layer.key, layer.value))
    mixed = torch.bmm(value, torch.bmm(query.mT, key).softmax(-1).mT)
    return x + layer.gamma * layer.out(mixed.unflatten(2, x.shape[2:]))


def conditional_norm(layer: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    weight, bias = F.embedding(labels, layer.weight), F.embedding(labels, layer.bias)
    return layer.norm(x) * weight[..., None, None] + bias[..., None, None]


def pixel_norm(x: Tensor) -> Tensor:
    a = F.leaky_relu(x, 0.2)
    return a * torch.rsqrt(a.square().mean(1, keepdim=True) + 1e-8)


def stddev(x: Tensor) -> Tensor:
    spread = ((x - x.mean(0)).square().mean(0) + 1e-8).sqrt().mean()
    return torch.cat([x, spread.expand(len(x), 1, *x.shape[2:])], 1)


def class_stddev(x: Tensor, labels: Tensor) -> Tensor:
    members = F.one_hot(labels, 10).to(x.dtype)
    average = members.T / members.sum(0).clamp_min(1)[:, None]
    features = x.flatten(1)
    variance = average @ (features - members @ (average @ features)).square()
    spread = (variance + 1e-8).sqrt().mean(1)[labels]
    return torch.cat([x, spread.view(-1, 1, 1, 1).expand(-1, 1, *x.shape[2:])], 1)


def slope(critic: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.autograd.grad(critic(x.requires_grad_()).sum(), x, create_graph=True)[0]


def gradient_penalty(slope: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    points = torch.lerp(fake, real, torch.rand(len(real), 1, 1, 1))
    return (slope(points).flatten(1).norm(dim=1) - 1).square().mean()


def mode_seeking(a: Tensor, b: Tensor, z1: Tensor, z2: Tensor) -> Tensor:
    return 1 / ((a - b).abs().mean() / (z1 - z2).abs().mean() + 1e-5)
