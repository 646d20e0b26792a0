"""The cures that the study compares. Each sends the same 32 fakes to the critic in a step."""

import torch
from common import dcgan
from common.gan import GAN, Terms, logistic, non_saturating
from study.tasks import NOISE
from torch import Tensor, nn

from modegan import MinibatchStdDev, MMMLoss, ModeSeekingLoss, r1_penalty


class Plain(GAN):
    """`setting` is the method's one knob, and `settings` are the values that tuning tries."""

    noise, per_class = NOISE, 4
    rates, betas = (1e-3, 1e-3), (0.5, 0.99)
    settings: tuple[float, ...]

    def __init__(self, generator: nn.Module, critic: dcgan.Critic, setting: float) -> None:
        super().__init__(generator, critic)
        self.setting = setting

    def critic_loss(self, real: Tensor, fake: Tensor, labels: Tensor) -> Terms:
        scores = self.critic(torch.cat([real, fake]), labels.repeat(2))
        return {"critic": logistic(*scores.chunk(2))}


class NoLoss(Plain):
    """With no weight to tune, it tunes the learning rate."""

    settings = 3e-4, 1e-3, 3e-3

    def schedule(self, step: int) -> None:
        super().schedule(step)
        self.rates = self.setting, self.setting


class ClassStdDev(NoLoss):
    def __init__(self, generator: nn.Module, critic: dcgan.Critic, setting: float) -> None:
        super().__init__(generator, _StdDevCritic(critic), setting)

    critic_loss = GAN.critic_loss  # Real and fake images must not share a group.


class _StdDevCritic(nn.Module):
    """As in ProGAN, the new channel enters the last convolution."""

    def __init__(self, critic: dcgan.Critic) -> None:
        super().__init__()
        last = critic.layers[-2]
        self.first, self.stddev, self.rest = critic.layers[:-2], MinibatchStdDev(), critic
        wider = nn.Conv2d(last.in_channels + 1, last.out_channels, 4, 2, 1)
        dcgan.initialize(wider)
        critic.layers = nn.Sequential(wider, critic.layers[-1])

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.first(images.contiguous(memory_format=torch.channels_last))
        return self.rest(self.stddev(x, labels), labels)


class R3GAN(Plain):
    """The relativistic loss, with R1 and R2 on every step, and no momentum. It tunes gamma."""

    betas, settings = (0.0, 0.99), (0.03, 0.3, 3.0, 10.0, 30.0, 100.0, 300.0)

    def critic_loss(self, real: Tensor, fake: Tensor, labels: Tensor) -> Terms:
        images = torch.cat([real, fake]).requires_grad_()
        scores = self.critic(images, labels.repeat(2))
        penalties = self.setting * r1_penalty(scores, images)  # Their mean, times gamma.
        return {"critic": non_saturating(torch.sub(*scores.chunk(2))), "penalties": penalties}

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        return {"generator": non_saturating(self.critic(fake, labels) - self.critic(real, labels))}


class Added(Plain):
    """A weighted term beside the generator's loss."""

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        terms = super().generator_loss(real, fake, labels, noise)
        return terms | {"added": self.setting * self.term(real, fake, labels, noise)}

    def term(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        raise NotImplementedError


class MSGAN(Added):
    settings = 0.03, 0.1, 0.3, 1.0, 3.0

    def term(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        return ModeSeekingLoss()(self.draws(fake), self.draws(noise))


class Printed(Added):
    settings = 0.1, 0.5, 2.0

    def term(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        return MMMLoss("printed")(fake, labels)


class MMM(Added):
    """It is not tuned to a task: these are the recommended weight, a quarter, and four times it."""

    settings, loss = (2.0, 0.5, 8.0), MMMLoss()

    def term(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        return self.loss(fake, labels, real=real)


class Unaligned(MMM):
    settings, loss = (2.0,), MMMLoss(alignment=0)


RIVALS = {
    "no loss": NoLoss,
    "printed": Printed,
    "class stddev": ClassStdDev,
    "R3GAN": R3GAN,
    "MSGAN": MSGAN,
}
METHODS = {**RIVALS, "MMMLoss": MMM, "MMMLoss, alignment=0": Unaligned}
