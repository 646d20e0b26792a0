"""The cures that the study compares. Each has one knob, which is its `setting`."""

import torch
import torch.nn.functional as F
from common.gan import GAN, Terms, non_saturating
from study.tasks import Task
from torch import Tensor, nn

from modegan import MinibatchStdDev, MMMLoss, ModeSeekingLoss, r1_penalty

WEIGHTS = 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0


class Method(GAN):
    """Tuning starts at the setting `first`, and climbs along `settings`."""

    per_class, pack = 4, 1
    settings: tuple[float, ...] = WEIGHTS
    first = 1.0
    capturable = True  # In a CUDA graph, which allows no eigensolver.

    def __init__(self, task: Task, classes: int, colours: int, setting: float) -> None:
        super().__init__(*task.networks(classes, colours, self.pack), task.decay)
        self.noise, self.batch_size = task.noise, task.batch_size * self.pack
        self.rates, self.betas, self.setting = task.rates, task.betas, setting


class NoLoss(Method):
    """With no weight to tune, it tunes a factor on the task's learning rates."""

    def __init__(self, task: Task, classes: int, colours: int, setting: float) -> None:
        super().__init__(task, classes, colours, setting)
        self.rates = setting * task.rates[0], setting * task.rates[1]


class ClassStdDev(NoLoss):
    """As in ProGAN, the new channel enters the critic's last hidden layer."""

    def __init__(self, task: Task, classes: int, colours: int, setting: float) -> None:
        super().__init__(task, classes, colours, setting)
        self.critic = _StdDevCritic(self.critic)


class _StdDevCritic(nn.Module):
    def __init__(self, critic: nn.Module) -> None:
        super().__init__()
        layers = critic.layers
        last = max(i for i, x in enumerate(layers) if isinstance(x, (nn.Linear, nn.Conv2d)))
        weight = layers[last].weight.detach()
        more = weight.std() * torch.randn_like(weight[:, :1])
        layers[last].weight = nn.Parameter(torch.cat([weight, more], 1))
        self.first, self.stddev, self.rest = layers[:last], MinibatchStdDev(), critic
        critic.layers = layers[last:]

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.rest(self.stddev(self.first(x), labels), labels)


class PacGAN(Method):
    """The critic sees m samples of a class at once (Lin et al., 2018). It tunes m.

    As in the paper, a batch has as many packs as other methods have samples.
    """

    settings, first = (2, 4), 2

    def __init__(self, task: Task, classes: int, colours: int, setting: float) -> None:
        self.pack = int(setting)
        super().__init__(task, classes, colours, setting)
        self.critic.register_forward_pre_hook(self._packed)

    def _packed(self, _: nn.Module, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x, labels = inputs
        return x.unflatten(0, (-1, self.pack)).flatten(1, 2), labels[:: self.pack]


class R3GAN(Method):
    """The relativistic loss, R1, R2 and no momentum (Huang et al., 2024). It tunes gamma."""

    def __init__(self, task: Task, classes: int, colours: int, setting: float) -> None:
        super().__init__(task, classes, colours, setting)
        self.betas = 0.0, 0.99

    def critic_loss(self, real: Tensor, fake: Tensor, labels: Tensor) -> Terms:
        samples = torch.cat([real, fake]).requires_grad_()
        scores = self.critic(samples, labels.repeat(2))
        penalties = self.setting * r1_penalty(scores, samples)  # Their mean, times gamma.
        return {"critic": non_saturating(torch.sub(*scores.chunk(2))), "penalties": penalties}

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        scores = self.critic(torch.cat([real, fake]), labels.repeat(2))
        return {"generator": non_saturating(-torch.sub(*scores.chunk(2)))}


class Added(Method):
    """A weighted term beside the generator's loss."""

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        terms = super().generator_loss(real, fake, labels, noise)
        return terms | {"added": self.setting * self.term(real, fake, labels, noise)}

    def term(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        raise NotImplementedError


class MSGAN(Added):
    def term(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        return ModeSeekingLoss()(self.draws(fake), self.draws(noise))


class Printed(Added):
    first = 0.3

    def term(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        return MMMLoss("printed")(fake, labels)


class InFeatures(Method):
    """A weighted term on the critic's last hidden features, of the real batch and of the fakes."""

    def generator_loss(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        seen = []
        with self.critic.scores.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            terms = super().generator_loss(real, fake, labels, noise)
            self.critic(real, labels)
        return terms | {"added": self.setting * self.term(*(x.double() for x in seen)).float()}

    @staticmethod
    def term(fake: Tensor, real: Tensor) -> Tensor:
        raise NotImplementedError


class GDPP(InFeatures):
    """Matches the eigenvalues and eigenvectors of the two Gram matrices (Elfeki et al., 2019).

    The eigenvalues' part has the factor of the authors' release.
    """

    capturable = False

    @staticmethod
    def term(fake: Tensor, real: Tensor) -> Tensor:
        (values, vectors), (wanted, real_vectors) = _eigenpairs(fake), _eigenpairs(real)
        least = wanted[0] if len(wanted) == len(real) else 0
        weights = (wanted - least) / (wanted[-1] - least)
        magnitude = 1e-4 * (values - wanted).square().sum() / len(real)
        return magnitude - weights @ (vectors * real_vectors).sum(0)


def _eigenpairs(features: Tensor) -> tuple[Tensor, Tensor]:
    """Of the unit features' Gram matrix, less the zeros, whose eigenvectors have no derivative."""
    x = F.normalize(features)
    if len(x) <= x.shape[1]:
        return torch.linalg.eigh(x @ x.T)
    values, vectors = torch.linalg.eigh(x.T @ x)
    return values, F.normalize(x @ vectors, dim=0)


class BuresGAN(InFeatures):
    """The Bures distance of centred unit features' covariances (De Meulemeester et al., 2021)."""

    first = 10.0

    @staticmethod
    def term(fake: Tensor, real: Tensor) -> Tensor:
        x, y = (F.normalize(side - side.mean(0)) for side in (fake, real))
        if x.is_cuda:
            return 2 - 2 * nuclear_norm(x @ y.T) / len(x)
        if len(y) > y.shape[1]:  # Fewer rows with the same covariance.
            y = torch.linalg.qr(y, "r").R
        return 2 - 2 * torch.linalg.svdvals(x @ y.T).sum() / len(x)


def nuclear_norm(a: Tensor) -> Tensor:
    """The sum of the singular values, by a Newton-Schulz iteration, which a CUDA graph can hold.

    It finds the polar factor, which is the gradient. Values under 1e-8 of the norm count for less.
    """
    polar = 0.9 * F.normalize(a.detach(), dim=(0, 1))
    for linear, cubic in [(2.5, -2.5)] * 20 + [(1.5, -0.5)] * 10:  # Fast growth, then convergence.
        polar = polar.addmm(polar, polar.T @ polar, beta=linear, alpha=cubic)
    return (polar * a).sum()


class MMM(Added):
    """It is not tuned: every task has the documented weight."""

    settings, first = (2.0,), 2.0

    def __init__(self, task: Task, classes: int, colours: int, setting: float) -> None:
        super().__init__(task, classes, colours, setting)
        self.mmm, self.conditional = MMMLoss(), classes > 1

    def term(self, real: Tensor, fake: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        return self.mmm(fake, labels if self.conditional else None, real=real)


class Plain(Method):
    """The task's own recipe, which is what the added terms are added to."""

    settings = (1.0,)


METHODS = {
    "MMMLoss": MMM,
    "no loss": Plain,
    "no loss, tuned": NoLoss,
    "MSGAN": MSGAN,
    "PacGAN": PacGAN,
    "class stddev": ClassStdDev,
    "BuresGAN": BuresGAN,
    "GDPP": GDPP,
    "R3GAN": R3GAN,
    "printed": Printed,
}
