"""A GAN on the kernels and the same GAN on the references take the same training steps."""

import pytest
import torch
import torch.nn.functional as F
from cases import reference_only
from torch import nn

import modegan

pytestmark = pytest.mark.usefixtures("device")

LABELS = torch.arange(8) % 3


class Critic(nn.Module):
    def __init__(self, labels):
        super().__init__()
        self.labels = labels
        self.features = nn.Sequential(
            modegan.EqualizedResizeConv2d(2, 6),  # So that the penalty passes through every op.
            modegan.PixelNorm(negative_slope=0.2),
            modegan.EqualizedConv2d(6, 8, 4, 4),
        )
        self.stddev = modegan.MinibatchStdDev()
        self.score = modegan.EqualizedLinear(9 * 16, 1)

    def forward(self, x):
        return self.score(self.stddev(self.features(x), self.labels).tanh().flatten(1))


def train(steps):
    torch.manual_seed(0)
    generator = nn.Sequential(
        modegan.EqualizedLinear(6, 32),
        nn.Unflatten(1, (8, 2, 2)),
        modegan.ResizeConv2d(8, 8),
        modegan.PixelNorm(negative_slope=0.2),
        modegan.ResizeConv2d(8, 2, 5, mode="bilinear"),
    ).double()
    critic = Critic(LABELS).double()
    optimizers = [torch.optim.Adam(m.parameters(), 3e-3, (0.5, 0.99)) for m in (generator, critic)]
    history = []
    for _ in range(steps):
        real = 2 * F.interpolate(torch.randn(8, 2, 4, 4, dtype=torch.float64), size=8)
        latents = list(torch.randn(2, 8, 6, dtype=torch.float64))
        fakes = modegan.take_draws(generator, latents)
        mmm = modegan.MMMLoss()(fakes[0], LABELS, real=real)
        g_loss = -critic(fakes[0]).mean() + 5 * mmm + modegan.ModeSeekingLoss()(fakes, latents)
        d_loss = critic(fakes[0].detach()).mean() - critic(real).mean()
        d_loss = d_loss + 10 * modegan.gradient_penalty(critic, real, fakes[0])
        for optimizer, loss in zip(optimizers, (g_loss, d_loss), strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        history.append(torch.stack([g_loss, d_loss, mmm]).detach())
    return torch.stack(history), [*generator.parameters(), *critic.parameters()]


def test_native_and_reference_train_alike():
    history, weights = train(60)
    with reference_only():
        torch.testing.assert_close((history, weights), train(60), rtol=1e-6, atol=1e-6)
    assert history[-5:, 2].mean() < 0.6 * history[:5, 2].mean()
