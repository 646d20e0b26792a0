"""The mode-seeking loss, at the inputs that break it elsewhere."""

import oracles
import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES
from samples import photos, value_and_gradient

from modegan import ModeSeekingLoss

pytestmark = pytest.mark.usefixtures("device")


def test_scales_are_averaged():
    large, z, seeking = photos(8).chunk(2), torch.randn(2, 4, 5).unbind(), ModeSeekingLoss()
    small = [F.avg_pool2d(x, 2) for x in large]
    both = list(zip(small, large, strict=True))
    torch.testing.assert_close(seeking(both, z), (seeking(small, z) + seeking(large, z)) / 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gap", [0, 1e-8, 1e-5, 1e-3, 1e-2])
def test_bounded_near_collapse(path, dtype, gap):
    base, z = photos(4), list(torch.randn(2, 4, 8))
    near, base = (base + gap * torch.randn_like(base)).to(dtype), base.to(dtype)
    value, gradient = value_and_gradient(lambda x: ModeSeekingLoss()([x, base], z), near)
    assert value.dtype == torch.promote_types(dtype, torch.float32)
    assert 0 < value <= 200.01
    assert gradient.abs().max() <= 5
    assert gradient.any() or gap < 1e-3


def test_more_draws_than_the_kernels_take():
    x, z = torch.randn(2, 65, 1, 80, dtype=torch.float64)
    torch.testing.assert_close(ModeSeekingLoss()(list(x), list(z)), oracles.mode_seeking_loss(x, z))


def test_reduction_none_shows_which_conditions_collapsed(path):
    a, b, z = photos(4), photos(4), list(torch.randn(2, 4, 8))
    b[[0, 1, 3]] = a[[0, 1, 3]]
    each = ModeSeekingLoss(reduction="none")([a, b], z)
    assert (each[[0, 1, 3]] > 20 * each[2]).all()
    torch.testing.assert_close(each.sum(), ModeSeekingLoss(reduction="sum")([a, b], z))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_batches(reduction):
    x, z = torch.zeros(0, 3, 4, 4, requires_grad=True), torch.zeros(0, 8)
    loss = ModeSeekingLoss(reduction=reduction)([x, x], [z, z])
    assert loss.tolist() == ([] if reduction == "none" else 0)
    assert torch.autograd.grad(loss.sum(), x)[0].shape == x.shape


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


def test_one_tensor_of_latents_for_every_draw_is_reported():
    with pytest.warns(UserWarning, match="same tensor of latents"):
        assert ModeSeekingLoss()(list(torch.randn(2, 4, 6)), [torch.randn(4, 3)] * 2) == 0
