"""Small GANs with each kind of collapse, trained without and with MMMLoss."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from modegan import MMMLoss
from modegan.functional import mmm_loss


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def perceptron(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs)
    )


def train(generator, critic, batch, term, steps, rates=(2e-3, 2e-3), parts=1):
    """batch() gives conditions, fakes and real samples. Gradients add up over `parts` batches."""
    own, its = (
        torch.optim.Adam(model.parameters(), rate, (0.5, 0.999), fused=True)
        for model, rate in zip((generator, critic), rates, strict=True)
    )
    for _ in range(steps):
        own.zero_grad(), its.zero_grad()
        for _ in range(parts):
            condition, fake, real = batch()
            score, real_score = (critic(torch.cat([condition, x], 1)) for x in (fake, real))
            critic_loss = F.softplus(score).mean() + F.softplus(-real_score).mean()
            critic_loss.backward(inputs=list(critic.parameters()), retain_graph=True)
            loss = F.softplus(-score).mean() + term(condition, fake, real)
            loss.backward(inputs=list(generator.parameters()))
        own.step(), its.step()


def spreads(mmm, size, parts):
    """Over the data's, by direction. Outputs start exactly equal, where MMM has no gradient."""
    torch.manual_seed(0)
    means, basis = torch.randn(4, 48), torch.randn(8, 48) / 8**0.5
    generator, critic = nn.Linear(4 + 8, 48), perceptron(4 + 48, 1)
    generator.weight.data[:, 4:] = 0

    def batch(n=size):
        labels = torch.randint(4, (n // 2,)).repeat(2)
        condition = F.one_hot(labels, 4).float()
        fake = generator(torch.cat([condition, torch.randn(n, 8)], 1))
        return condition, fake, means[labels] + 0.5 * torch.randn(n, 8) @ basis

    def term(condition, fake, real):
        labels = condition.argmax(1)
        return 2 * mmm(fake, labels, real=real, real_labels=labels) if mmm else 0

    train(generator, critic, batch, term, 300, parts=parts)
    fake, real = (torch.linalg.svdvals(torch.sub(*x.chunk(2)))[:8] for x in batch(2000)[1:])
    return fake / real


@pytest.mark.parametrize(
    "make, size, parts, least",
    [(MMMLoss, 32, 1, 0.7), (MMMLoss, 8, 4, 0.7), (lambda: mmm_loss, 32, 1, 0.5)],
)
def test_a_generator_learns_to_use_its_noise(make, size, parts, least):
    """With no memory, the loss stops at a wider margin."""
    assert spreads(None, size, parts).min() < 0.4
    cured = spreads(make(), size, parts)
    assert cured.min() > least and cured.log().mean().exp() < 1.3


def test_dropped_modes_come_back():
    angles = torch.arange(8) * math.pi / 4
    centres = 2.5 * torch.stack([angles.cos(), angles.sin()], 1)
    masses = 1 / torch.tensor([1.0, 4, 7, 2, 5, 8, 3, 6])

    def good_shares(weight):
        torch.manual_seed(0)
        generator, critic, mmm = perceptron(8, 2), perceptron(2, 1), MMMLoss()

        def batch(n=128):
            real = centres[torch.multinomial(masses, n, True)] + 0.05 * torch.randn(n, 2)
            return torch.empty(n, 0), generator(torch.randn(n, 8)), real

        def term(_, fake, real):
            return weight and weight * mmm(fake, real=real)

        train(generator, critic, batch, term, 1500, rates=(4e-3, 4e-4))
        good = torch.cdist(batch(4000)[1], centres) < 0.3
        return good.float().mean(0) / (masses / masses.sum())

    assert good_shares(0).min() < 0.05
    assert good_shares(2).min() > 0.3


def test_paired_outputs_follow_their_input_with_the_datas_spread():
    """As in pix2pix, a regression loss leaves no spread. One input makes a batch."""

    def error_and_spread(weight):
        torch.manual_seed(0)
        generator, mmm, basis = nn.Linear(4 + 2, 16), MMMLoss(), torch.randn(4 + 2, 16)
        optimizer = torch.optim.Adam(generator.parameters(), 0.01)

        def outputs(model, x, deviation):
            return model(torch.cat([x, deviation * torch.randn(len(x), 2)], 1))

        for _ in range(1500):
            x = torch.randn(1, 4)
            real = outputs(lambda x: x @ basis, x, 0.3)
            draws = [outputs(generator, x, 1) for _ in range(2)]
            optimizer.zero_grad()
            (F.l1_loss(draws[0], real) + (weight and weight * mmm(draws, real=real))).backward()
            optimizer.step()
        content, noise = generator.weight.T.split([4, 2])
        return (content - basis[:4]).norm() / basis[:4].norm(), noise.norm() / 0.3 / basis[
            4:
        ].norm()

    assert error_and_spread(0)[1] < 0.3
    error, spread = error_and_spread(2)
    assert error < 0.1 and 0.7 < spread < 1.3
