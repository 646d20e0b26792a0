"""Small modules that between them hold every layer and loss. Each maps (x, labels) to a tensor."""

import torch
from torch import nn

import modegan


def example(n=5):
    return torch.randn(n, 3, 2, 4), torch.tensor([2, 2, 0, 1, 0]).repeat(n)[:n]


def dcgan_init(module):
    name = type(module).__name__
    if "Conv" in name or "Linear" in name:
        module.weight.data.normal_(0, 0.02)
    elif "BatchNorm" in name:
        nn.init.normal_(module.weight, 1, 0.02)
        nn.init.zeros_(module.bias)


class Layers(nn.Module):
    """A stored state dict has this module's keys, so it must stay as it is."""

    def __init__(self, bias=True):
        super().__init__()
        self.head = nn.Sequential(
            modegan.InstanceNoise(0.1),
            modegan.EqualizedLinear(4, 4, bias=bias),
            modegan.EqualizedConv2d(3, 8, 1, bias=bias),
            modegan.ResizeConv2d(8, 8, bias=bias, mode="bilinear", padding_mode="replicate"),
            modegan.PixelNorm(negative_slope=0.2),
            modegan.EqualizedResizeConv2d(8, 4, bias=bias),
            modegan.SelfAttention2d(4),
            modegan.MinibatchStdDev(2),
        )
        nn.init.ones_(self.head[-2].gamma)
        self.norm, self.stddev = modegan.ConditionalBatchNorm2d(5, 3), modegan.MinibatchStdDev()

    def forward(self, x, labels):
        return self.stddev(self.norm(self.head(x), labels), labels)


class Wide(nn.Module):
    """From a batch of 4 on, this layer takes Winograd's route."""

    def __init__(self):
        super().__init__()
        self.conv = modegan.EqualizedConv2d(33, 32, 3, padding=1, bias=False)

    def forward(self, x, labels):
        return self.conv(x.repeat(1, 11, 4, 2))


class Seeking(nn.Module):
    def __init__(self):
        super().__init__()
        self.losses = nn.ModuleList(modegan.ModeSeekingLoss(reduction=r) for r in ("mean", "none"))

    def forward(self, x, labels):
        fakes = modegan.take_draws(torch.sin, [x, x + labels[:, None, None, None] + 1])
        return sum(loss(fakes, [x, x.cos()]) for loss in self.losses)


class Mmm(nn.Module):
    def __init__(self):
        super().__init__()
        # In eval mode a call can be repeated. The memory has tests of its own.
        self.mean, self.each = (modegan.MMMLoss(reduction=r).eval() for r in ("mean", "none"))
        self.printed = modegan.MMMLoss("printed")

    def forward(self, x, labels):
        by_label = self.mean(x, labels, real=3 * x.sin().flip(1)) + self.printed(x, labels)
        return by_label + self.each([x, x.cos()])


class Gan(nn.Module):
    """Gives the sum of every loss and penalty, on a generator and a critic of every layer."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = Layers(), Layers()
        self.mmm, self.seeking = modegan.MMMLoss(), modegan.ModeSeekingLoss()

    def forward(self, real, labels):
        return diversity(self, self.generator, real, labels) + penalties(self.critic, real, labels)


def diversity(gan, generator, real, labels):
    latents = [torch.randn_like(real) for _ in range(2)]
    fakes = modegan.take_draws(lambda z: generator(z, labels)[:, :3, :2, :4], latents)
    return gan.mmm(fakes[0], labels, real=9 * real) + gan.seeking(fakes, latents)


def penalties(critic, real, labels):
    def score(x):
        return critic(x, labels).sin().mean((1, 2, 3))

    loss = modegan.gradient_penalty(score, real, torch.randn_like(real))
    if not torch.is_grad_enabled():  # R1 needs the graph of the scores.
        return loss
    scores = score(real := real.detach().requires_grad_())
    return loss + scores.mean() + modegan.r1_penalty(scores, real)
