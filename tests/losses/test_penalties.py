"""The gradient penalties."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from modegan import SelfAttention2d, gradient_penalty, r1_penalty

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 4), (2, 2, 3, 2)], ids=str)
def test_penalties_take_one_norm_for_each_sample(shape):
    weight, gains = torch.randn(shape, requires_grad=True), torch.arange(1.0, 7.0)
    real, fake = torch.randn(2, 6, *shape, requires_grad=True)

    def critic(x):
        return (x * weight).reshape(6, -1).sum(1) * gains

    norms = weight.norm() * gains
    for got, want in [
        (gradient_penalty(critic, real, fake), ((norms - 1) ** 2).mean()),
        (r1_penalty(critic(real), real), (norms**2).mean()),
    ]:
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(
            *(torch.autograd.grad(x, weight, retain_graph=True) for x in (got, want))
        )


def test_gradient_penalty_samples_between_real_and_fake():
    seen = []
    fake = torch.zeros(100, 3, requires_grad=True)
    gradient_penalty(lambda x: seen.append(x) or x.square(), torch.ones(100, 3), fake).backward()
    assert torch.equal(seen[0], seen[0][:, :1].expand(-1, 3))
    assert 0 <= seen[0].min() < 0.1 and 0.9 < seen[0].max() <= 1
    assert fake.grad is None


def test_gradient_penalty_of_a_flat_critic():
    critic = nn.Linear(4, 1)
    nn.init.zeros_(critic.weight)
    penalty = gradient_penalty(critic, torch.randn(3, 4), torch.randn(3, 4))
    penalty.backward()
    assert penalty == 1
    assert critic.weight.grad.isfinite().all()


@pytest.mark.parametrize("channels", [1, 16])  # With one, keys and values are equally wide.
def test_penalty_through_attention(channels):
    critic = SelfAttention2d(channels)
    nn.init.ones_(critic.gamma)
    gradient_penalty(critic, *torch.randn(2, 3, channels, 4, 4)).backward()
    assert critic.query.weight.grad.any()


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_critics_heads_are_summed(kind):
    def critic(x):
        return kind([x[:, 0], 2 * x[:, :1, None]])

    real = torch.randn(4, 2, requires_grad=True)
    assert gradient_penalty(critic, real, -real) == 4
    assert r1_penalty(critic(real), real) == 9


def test_heads_that_are_not_scores_are_refused():
    x = torch.randn(4, 2, requires_grad=True)
    for heads, words in ([x, None], "NoneType"), ([[x]], "list"), ([x, x.detach()], "detached"):
        with pytest.raises((TypeError, ValueError), match=words):
            r1_penalty(heads, x)


def test_an_infinite_score_leaves_the_penalty_finite():
    x = torch.randn(4, 2, requires_grad=True)
    assert r1_penalty(3 * x[:, 0] + torch.inf, x) == 9


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.LeakyReLU(0.2))
        self.heads = nn.ModuleList(nn.Linear(8, n) for n in (1, 2))

    def forward(self, x):
        return [head(self.body(x)) for head in self.heads]


def lazy_steps(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    torch.manual_seed(0)
    alone, real = TwoHeads(), torch.randn(2, 5, 3, requires_grad=True)
    penalties = lambda f, x: r1_penalty(f(x), x), lambda f, x: gradient_penalty(f, x, x)
    for unused in False, True:
        parallel = DistributedDataParallel(copy.deepcopy(alone), find_unused_parameters=unused)
        for penalty in penalties * 2:
            for critic, batch in (parallel, real[rank]), (alone, real.flatten(0, 1)):
                critic.zero_grad()
                penalty(critic, batch).backward()
            torch.testing.assert_close(
                *([p.grad for p in m.parameters()] for m in (parallel, alone))
            )
    dist.destroy_process_group()


def test_a_step_with_only_a_penalty_is_averaged_under_ddp(tmp_path):
    torch.multiprocessing.spawn(lazy_steps, (tmp_path,), 2)
