"""What the losses are for, and the inputs that break them elsewhere."""

import math
import random

import numpy as np
import oracles
import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES
from torch import nn

from modegan import (
    MMMLoss,
    ModeSeekingLoss,
    SelfAttention2d,
    gradient_penalty,
    r1_penalty,
    take_draws,
)
from modegan.ops.dispatch import reference_only

pytestmark = pytest.mark.usefixtures("device")

LABELS = torch.arange(16) % 4


def photos(n):
    """Like photos, these vary a lot in a few directions and a little in many."""
    layers = [
        F.interpolate(torch.randn(n, 3, s, s), size=16) * 0.3 / s**0.5 for s in (1, 2, 4, 8, 16)
    ]
    return sum(layers)


def value_and_gradient(loss, x):
    x = x.detach().requires_grad_()
    value = loss(x)
    return value, torch.autograd.grad(value, x)[0]


@pytest.mark.parametrize("with_real", [False, True])
def test_mmm_prefers_real_images_to_every_kind_of_collapse(path, with_real):
    real = photos(16)

    def score(x):
        return MMMLoss()(x, LABELS, real=real if with_real else None)

    one_per_class = photos(4)[LABELS]
    brightness_only = one_per_class + torch.randn(16, 1, 1, 1)  # More spread than the data has.
    healthy = score(photos(16))
    for collapsed in (one_per_class, brightness_only, torch.ones_like(real), 0.2 * photos(16)):
        assert score(collapsed) > healthy + 1


def test_mmm_stops_at_the_diversity_of_the_data(path):
    real = photos(16)
    for fake in (real, real.flip(0), 1.01 * real, 3 * real.roll(1, 0)):
        value, gradient = value_and_gradient(lambda x: MMMLoss()(x, LABELS, real=real), fake)
        assert value == 0
        assert not gradient.any()
    assert MMMLoss(alignment=0)(3 * photos(16), LABELS, real=real) == 0
    assert MMMLoss()(real / 2, LABELS, real=real).item() == pytest.approx(math.log(2), abs=0.01)


def test_mmm_sees_variety_in_the_wrong_directions(path):
    real = photos(16)
    scrambled = real.flatten(1)[:, torch.randperm(768)].view_as(real)  # The same singular values.
    noisy = photos(4)[LABELS] + 2 * real.std() * torch.randn_like(real)
    for fake in scrambled, noisy:
        assert MMMLoss(alignment=0)(fake, LABELS, real=real) < 0.01
        assert MMMLoss()(fake, LABELS, real=real) > math.log(2) / 4  # Under half the data's share.


def test_other_real_images_are_aligned(path):
    """Only holding each real sample out of the span makes this so."""
    pairs = [(photos(16), photos(16)) for _ in range(20)]
    full, first = (
        sum(MMMLoss(alignment=a)(x, LABELS, real=y) for x, y in pairs) / 20 for a in (1, 0)
    )
    assert 0 < full - first < 0.05


def test_descending_mmm_ends_at_the_data(path):
    real, fake = photos(16), (0.01 * photos(16)).requires_grad_()
    optimizer = torch.optim.SGD([fake], 30)
    for _ in range(200):
        optimizer.zero_grad()
        (loss := MMMLoss()(fake, LABELS, real=real)).backward()
        optimizer.step()
    assert loss == 0
    spreads = [torch.stack(x.split(4)).std(0).mean().item() for x in (fake, real)]
    assert spreads[0] == pytest.approx(spreads[1], rel=0.25)


@pytest.mark.parametrize("fakes, reals", [(48, 9), (8, 49), (16, 16)])
def test_mmm_allows_for_a_real_batch_of_another_size(path, fakes, reals):
    def mean_loss(scale):
        losses = [
            MMMLoss(alignment=0)(  # The other term needs no estimate.
                list(scale * photos(2 * fakes).view(2, fakes, -1)), real=photos(reals).flatten(1)
            )
            for _ in range(10)
        ]
        return sum(losses) / len(losses)

    assert mean_loss(1.0) < 0.12
    assert mean_loss(0.25).item() == pytest.approx(math.log(4), abs=0.2)


def test_mmm_input_forms_agree(path):
    draws, reals = photos(12).chunk(3), (2 * photos(12)).chunk(3)
    labels = torch.arange(4).repeat(3)
    for reduction in ("mean", "sum", "none"):
        for form in ("spectral", "printed"):
            mmm = MMMLoss(form, reduction)
            want = mmm(draws, real=reals)
            torch.testing.assert_close(mmm(torch.cat(draws), labels, real=torch.cat(reals)), want)
            torch.testing.assert_close(mmm(draws, real=torch.cat(reals), real_labels=labels), want)
            torch.testing.assert_close(mmm(draws[0]), mmm(list(draws[0][:, None])))


def test_scales_are_averaged():
    large, real, z = photos(8).chunk(2), 2 * photos(4), torch.randn(2, 4, 5).unbind()
    small, small_real = [F.avg_pool2d(x, 2) for x in large], F.avg_pool2d(real, 2)
    both, mmm, seeking = list(zip(small, large, strict=True)), MMMLoss(), ModeSeekingLoss()
    want = (mmm(small, real=small_real) + mmm(large, real=real)) / 2
    torch.testing.assert_close(mmm(both, real=[small_real, real]), want)
    torch.testing.assert_close(mmm([both[0]]), (mmm(small[0]) + mmm(large[0])) / 2)
    torch.testing.assert_close(seeking(both, z), (seeking(small, z) + seeking(large, z)) / 2)


def test_printed_form_by_hand():
    x, labels = torch.tensor([[0.0, 2.0], [1.0, 1.0], [4.0, 6.0]]), torch.tensor([5, 9, 5])
    # M is 3 and 1, so |I - 2M| is 6, 4, 2, 0 and 1, 1.
    assert MMMLoss("printed", "none")(x, labels).tolist() == [-3.0, -1.0]
    assert MMMLoss("printed")(x, labels) == -2.0


def test_no_gradient_reaches_real():
    fake, real = (0.1 * photos(16)).requires_grad_(), photos(16).requires_grad_()
    MMMLoss()(fake, LABELS, real=real).backward()
    assert fake.grad.any()
    assert real.grad is None


def test_mmm_of_many_points_in_the_plane():
    x, labels = torch.randn(200_000, 2, dtype=torch.float64), torch.arange(200_000) % 1000
    assert MMMLoss()(x / 4, labels, real=x).item() == pytest.approx(math.log(4), abs=0.01)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gap", [0, 1e-8, 1e-5, 1e-3, 1e-2])
def test_losses_are_bounded_near_collapse(path, dtype, gap):
    base, z = photos(4), list(torch.randn(2, 4, 8))
    real = list(photos(8).to(dtype).chunk(2))
    near = (base + gap * torch.randn_like(base)).to(dtype)
    base = base.to(dtype)
    for loss, most, steepest in [
        (lambda x: MMMLoss()([x, base]), -math.log(0.01), 0.1),
        (lambda x: MMMLoss()([x, base], real=real), -math.log(0.01), 0.3),
        (lambda x: ModeSeekingLoss()([x, base], z), 200, 5),
    ]:
        value, gradient = value_and_gradient(loss, near)
        assert value.dtype == torch.promote_types(dtype, torch.float32)
        assert 0 < value <= most + 0.01
        assert gradient.abs().max() <= steepest
        if gap >= 1e-3:
            assert gradient.any()


def test_more_draws_than_the_kernels_take():
    x, z = torch.randn(2, 65, 1, 80, dtype=torch.float64)
    torch.testing.assert_close(MMMLoss()(list(x)), oracles.mmm_loss(list(x)))
    torch.testing.assert_close(ModeSeekingLoss()(list(x), list(z)), oracles.mode_seeking_loss(x, z))


def test_mmm_with_real_data_of_another_dtype_and_layout(path):
    fake, real = photos(16) / 2, photos(16)
    want = MMMLoss()(fake, LABELS, real=real)
    for other in (real.double(), real.half().contiguous(memory_format=torch.channels_last)):
        torch.testing.assert_close(MMMLoss()(fake, LABELS, real=other), want, rtol=1e-3, atol=0)


@pytest.mark.parametrize("fakes, reals", [(24, 7), (7, 24), (9, 2)])
def test_kernels_and_reference_rescale_real_alike(path, fakes, reals):
    fake, real = photos(fakes).double(), 1.1 * photos(reals).double()
    got = value_and_gradient(lambda x: MMMLoss()(x, real=real), fake)
    with reference_only():
        torch.testing.assert_close(got, value_and_gradient(lambda x: MMMLoss()(x, real=real), fake))


def test_mmm_with_constant_real_data(path):
    for fake in (photos(8), torch.zeros(8, 3, 16, 16)):
        for reals in (8, 3):
            real = torch.ones(reals, 3, 16, 16)
            value, gradient = value_and_gradient(lambda x, real=real: MMMLoss()(x, real=real), fake)
            assert value == 0
            assert not gradient.any()


@pytest.mark.parametrize("with_real", [False, True])
def test_reduction_none_shows_which_conditions_collapsed(path, with_real):
    a, b, z = photos(4), photos(4), list(torch.randn(2, 4, 8))
    b[[0, 1, 3]] = a[[0, 1, 3]]
    options = dict(real=photos(8).chunk(2)) if with_real else {}
    each = MMMLoss(reduction="none")([a, b], **options)
    assert (each[[0, 1, 3]] > each[2] + 3).all()
    torch.testing.assert_close(each.mean(), MMMLoss()([a, b], **options))
    each = ModeSeekingLoss(reduction="none")([a, b], z)
    assert (each[[0, 1, 3]] > 20 * each[2]).all()
    torch.testing.assert_close(each.sum(), ModeSeekingLoss(reduction="sum")([a, b], z))


def test_a_lone_sample_neither_counts_nor_is_pushed(path):
    x, labels = photos(5), torch.tensor([1, 1, 2, 2, 3])
    value, gradient = value_and_gradient(lambda x: MMMLoss()(x, labels), x)
    torch.testing.assert_close(value, MMMLoss()(x[:4], labels[:4]))
    torch.testing.assert_close(MMMLoss(reduction="none")(x, labels)[2], value)
    assert not gradient[4].any()


def test_no_repeated_label_raises_when_compiled_too(device):
    if device == "cuda":
        pytest.skip("a failed assertion ends the CUDA context")
    compiled = torch.compile(MMMLoss(), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="no label repeats"):
        compiled(photos(4), torch.arange(4))


def test_equal_latents_carry_no_signal(path):
    a, b, (y, z) = photos(3), photos(3), torch.randn(2, 3, 8)
    z[1] = y[1]
    value, gradient = value_and_gradient(lambda x: ModeSeekingLoss()([x, b], [y, z]), a)
    torch.testing.assert_close(value, oracles.mode_seeking_loss([a[::2], b[::2]], [y[::2], z[::2]]))
    assert not gradient[1].any()
    assert gradient.isfinite().all()
    value, gradient = value_and_gradient(lambda x: ModeSeekingLoss()([x, b], [y, y]), a)
    assert value == 0
    assert not gradient.any()


def test_mode_seeking_below_the_knee(path):
    x, z = torch.randn(2, 3, 7, dtype=torch.float64), torch.randn(2, 3, 4, dtype=torch.float64)
    x *= 0.003
    t = (x[0] - x[1]).abs().mean() / (z[0] - z[1]).abs().mean() + 1e-5
    torch.testing.assert_close(ModeSeekingLoss()(list(x), list(z)), 200 - 1e4 * t)
    inputs = x.requires_grad_(), z.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: ModeSeekingLoss()(list(x), list(z.detach())), x)
    assert torch.autograd.gradcheck(lambda x, z: ModeSeekingLoss()(list(x), list(z)), inputs)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_batches(reduction):
    x, z = torch.zeros(0, 3, 4, 4, requires_grad=True), torch.zeros(0, 8)
    for loss in (
        MMMLoss(reduction=reduction)([x, x]),
        ModeSeekingLoss(reduction=reduction)([x, x], [z, z]),
    ):
        assert loss.tolist() == ([] if reduction == "none" else 0)
        assert torch.autograd.grad(loss.sum(), x)[0].shape == x.shape


def test_draws_differ_in_z_alone():
    def generate(z):
        return F.dropout(z + torch.randn(64), 0.5) + random.random() + np.random.rand()

    z, other = torch.randn(2, 64)
    first, second, third = take_draws(generate, [z, other, z])
    assert torch.equal(first, third)
    assert not torch.equal(first, second)
    assert not torch.equal(first, take_draws(generate, [z, z])[0])  # The generators moved on.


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
