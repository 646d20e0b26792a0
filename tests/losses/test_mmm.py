"""MMMLoss on one batch: its formula, its input forms, and inputs that break such losses."""

import math
from functools import partial

import oracles
import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES
from hypothesis import given
from hypothesis import strategies as st
from samples import photos, value_and_gradient
from torch.testing import assert_close

from modegan import MMMLoss
from modegan.functional import mmm_loss

pytestmark = pytest.mark.usefixtures("device")

LABELS = torch.arange(16) % 4
repeating = st.lists(st.sampled_from([7, -2, 2**40]), min_size=4, max_size=12)
shapes = st.sampled_from([(1,), (3,), (40,), (2, 3), (2, 4, 8), (1, 8, 8)])
seeds = st.integers(0, 999)


def parts(*args, **kwargs):
    (loss := MMMLoss().eval())(*args, **kwargs)
    return loss.parts


def labelled(fake, real, labels=LABELS, **options):
    return mmm_loss(fake, labels, real=real, real_labels=labels, **options)


@given(repeating, shapes, seeds)
def test_spread_and_alignment_match_the_oracle(labels, shape, seed):
    torch.manual_seed(seed)
    labels = torch.tensor(labels)
    x, y = torch.randn(2, len(labels), *shape, dtype=torch.float64)
    y = y + 3 * torch.randn_like(y[:, :1])[(..., *[slice(1)] * (len(shape) - 1))]
    others = [0, *range(2, y.dim())]
    x, y = x / 30, y / (y.amax(others, True) - y.amin(others, True))
    got = parts(x, labels, real=y, real_labels=labels)
    want = oracles.mmm_parts(oracles.conditions(x, labels), oracles.conditions(y, labels))
    assert_close(got["spread"], want["spread"])
    assert_close(got["alignment"], want["alignment"] * (len(x) <= x[0].numel()))


@given(repeating, shapes, st.booleans(), seeds)
def test_without_real_matches_the_oracle(labels, shape, as_draws, seed):
    torch.manual_seed(seed)
    labels = torch.tensor(labels)
    x = torch.randn(3, len(labels), *shape, dtype=torch.float64)

    def arguments(x):
        return (list(x), None) if as_draws else (x[0], labels)

    assert_close(
        value_and_gradient(lambda x: mmm_loss(*arguments(x)), x),
        value_and_gradient(
            lambda x: oracles.mmm_without_real(oracles.conditions(*arguments(x))), x
        ),
    )


@pytest.mark.parametrize("shape", [(6, 1, 4, 4), (9, 2)])
def test_on_one_batch_the_gradient_is_that_of_the_value(shape):
    real, labels = torch.randn(shape, dtype=torch.float64).cumsum(-1), torch.arange(shape[0]) % 2
    fake = (3 + 0.2 * torch.randn_like(real)).requires_grad_()
    assert all(parts(fake, labels, real=real, real_labels=labels)[x] for x in ("spread", "modes"))
    assert torch.autograd.gradcheck(partial(labelled, real=real, labels=labels), fake)


@given(repeating, shapes, st.floats(1e-4, 1e4), st.floats(-10, 10), seeds)
@pytest.mark.filterwarnings("ignore:MMMLoss needs fakes and real in one range")
def test_units_order_and_names_do_not_matter(labels, shape, scale, shift, seed):
    torch.manual_seed(seed)
    labels, order = torch.tensor(labels), torch.randperm(len(labels))
    x, y = torch.randn(2, len(labels), *shape, dtype=torch.float64)
    moved = [(side[order] + shift) * scale for side in (x, 3 * y)]
    assert_close(labelled(*moved, ~labels[order]), labelled(x, 3 * y, labels))
    printed = MMMLoss("printed")
    assert_close(printed(x[order], ~labels[order]), printed(x, labels))
    assert_close(
        mmm_loss(moved[0], labels[order], eps=0.01 * scale), mmm_loss(x, labels) - math.log(scale)
    )


@pytest.mark.parametrize("with_real", [False, True])
def test_real_images_score_under_every_kind_of_collapse(with_real):
    score = partial(labelled, real=photos(16)) if with_real else partial(mmm_loss, labels=LABELS)
    one_per_class = photos(4)[LABELS]
    brightness_only = one_per_class + torch.randn(16, 1, 1, 1)  # More spread than the data has.
    for collapsed in one_per_class, brightness_only, torch.ones(16, 3, 16, 16), 0.2 * photos(16):
        assert score(collapsed) > score(photos(16)) + 1


def test_it_stops_at_the_diversity_of_the_data():
    real = photos(16)
    for fake in real, 1.01 * real, real.roll(4, 0):
        value, gradient = value_and_gradient(partial(labelled, real=real), fake)
        assert value == 0
        assert not gradient.any()
    assert parts(3 * photos(16), real=real)["spread"] == 0


def test_variety_in_the_wrong_directions_is_seen():
    real = photos(16)
    scrambled = real.flatten(1)[:, torch.randperm(768)].view_as(real)  # The same singular values.
    for fake in scrambled, photos(4)[LABELS] + 2 * real.std() * torch.randn_like(real):
        found = parts(fake, LABELS, real=real, real_labels=LABELS)
        assert found["spread"] < 0.01 and found["alignment"] > 0.5


def test_a_channel_that_repeats_another_is_seen():
    assert parts(photos(32)[:, [0, 1, 1]], real=photos(32))["alignment"] > 0.3


def test_white_noise_does_not_pass_for_two_real_images():
    def alignment(draws):
        return parts(list(draws[:, None]), real=photos(2))["alignment"]

    noisy = [alignment(0.5 * torch.randn(2, 3, 16, 16)) for _ in range(10)]
    assert min(noisy) > 0
    assert sum(alignment(photos(2)) for _ in range(10)) < sum(noisy) / 10


@pytest.mark.parametrize("n", [16, 64])
def test_one_image_plus_smooth_noise_is_seen(n):
    assert mmm_loss(photos(n), real=photos(n)) < 0.01
    assert parts(photos(1) + photos(n), real=photos(n))["modes"] > 0.1


def test_the_pull_on_a_generator_is_the_same_at_256_px():
    real = photos(8)

    def at(side, x):
        return mmm_loss(F.interpolate(x, side), real=F.interpolate(real, side))

    fake = photos(8) / 3
    small, large = (value_and_gradient(partial(at, side), fake)[1] for side in (32, 256))
    assert (large - small).norm() < 0.05 * small.norm()


@pytest.mark.parametrize("shape", [(2, 1000), (3, 45, 70), (1, 9, 20, 20)])
def test_fine_noise_does_not_pass_for_variety(shape):
    mode = {2: "linear", 3: "bilinear", 4: "trilinear"}[len(shape)]
    real, other = F.interpolate(
        torch.randn(32, shape[0], *[5] * len(shape[1:])), shape[1:], mode=mode
    ).chunk(2)
    assert parts(other, real=real)["spread"] < 0.05
    noisy = other[:1] + real.std() * torch.randn_like(real)
    assert mmm_loss(noisy, real=real) > 0.5
    assert value_and_gradient(partial(mmm_loss, real=real), noisy)[1].all()  # To the last edge.


def test_one_wide_column_hides_no_collapse():
    deviations = torch.tensor([30_000, *[1] * 9])
    real, fake = torch.randn(2, 256, 10) * deviations
    assert mmm_loss(fake, real=real) < 0.01
    assert mmm_loss(fake * (deviations > 1), real=real) > 3


def test_pixels_that_hardly_change_get_no_more_gradient():
    real, fake = torch.rand(32, 100), 0.5 * torch.rand(32, 100)
    real[:, :5] *= 1e-6
    real[:, 5:40] = 0
    gradient = value_and_gradient(partial(mmm_loss, real=real), fake)[1].abs().mean(0)
    assert gradient[:40].max() < 5 * gradient[40:].mean()


@pytest.mark.parametrize("fakes, reals", [(48, 9), (8, 49), (16, 16)])
def test_a_real_batch_of_another_size(fakes, reals):
    def spread(scale):
        loss = MMMLoss()
        for _ in range(30):
            loss(
                list(scale * photos(2 * fakes).chunk(2)[i] for i in (0, 1)), real=photos(reals + 1)
            )
        return loss.parts["spread"].item()

    assert spread(1.0) < 0.01
    assert spread(0.25) == pytest.approx(math.log(4) - 0.1, abs=0.1)


def test_input_forms_agree():
    draws, reals = photos(12).chunk(3), (2 * photos(12)).chunk(3)
    labels = torch.arange(4).repeat(3)
    for reduction in "mean", "sum", "none":
        for form in "spectral", "printed":
            mmm = partial(mmm_loss, form=form, reduction=reduction)
            want, joined = mmm(draws, real=reals), dict(real=torch.cat(reals), real_labels=labels)
            assert_close(mmm(torch.cat(draws), labels, **joined), mmm(draws, labels[:4], **joined))
            assert_close(mmm(draws, **joined), want)
            assert_close(mmm(draws[0]), mmm(list(draws[0][:, None])))


def test_scales_are_averaged():
    large, real = photos(8).chunk(2), 4 * photos(4)
    small, small_real = [F.avg_pool2d(x, 2) for x in large], F.avg_pool2d(real, 2)
    both = list(zip(small, large, strict=True))
    want = (mmm_loss(small, real=small_real) + mmm_loss(large, real=real)) / 2
    assert want > 0
    assert_close(mmm_loss(both, real=[small_real, real]), want)
    assert_close(mmm_loss([both[0]]), (mmm_loss(small[0]) + mmm_loss(large[0])) / 2)


def test_paired_data_by_hand():
    real, draws = torch.zeros(100, 1), [torch.full((100, 1), x) for x in (2.0, 2.5)]
    value, gradient = value_and_gradient(lambda x: mmm_loss([x, draws[1]], real=real), draws[0])
    error, spread = 2.25, 0.5
    gap = math.log(1.01 * error / (spread + 0.01 * error))
    assert value.item() == pytest.approx(gap - 0.7 / 10 - 0.05)
    # The first draw is pulled to the real output, and pushed from the second draw.
    assert_close(gradient, torch.full((100, 1), (1 + 1) / 100 / (1.01 * error)))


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


def test_many_points_in_the_plane():
    x, labels = torch.randn(200_000, 2), torch.arange(200_000) % 1000
    (loss := MMMLoss())(x / 4, labels, real=x, real_labels=labels)
    assert loss.parts["spread"].item() == pytest.approx(math.log(4) - 0.05, abs=0.01)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gap", [0, 1e-8, 1e-5, 1e-3, 1e-2])
def test_bounded_near_collapse(dtype, gap):
    base, real = photos(4), list(photos(8).to(dtype).chunk(2))
    near, base = (base + gap * torch.randn_like(base)).to(dtype), base.to(dtype)
    for options, steepest in ({}, 0.1), ({"real": real}, 0.3), ({"real": real[0]}, 0.3):
        value, gradient = value_and_gradient(lambda x, o=options: MMMLoss()([x, base], **o), near)
        assert value.dtype == torch.promote_types(dtype, torch.float32)
        assert 0 < value <= -math.log(0.01) + 0.01
        assert gradient.abs().max() <= steepest
        assert gradient.any() or gap < 1e-3


def test_huge_fakes_in_few_directions():
    fake = 1e4 * torch.randn(32, 2) @ torch.randn(2, 768)
    for options in {}, {"real": photos(32).flatten(1)}:
        value, gradient = value_and_gradient(partial(MMMLoss(), **options), fake)
        assert value.isfinite() and gradient.isfinite().all()


def test_reduced_precision_settings_change_nothing():
    call = partial(value_and_gradient, partial(mmm_loss, real=photos(32)))
    fake = photos(1) + 0.003 * photos(32) + 0.3 * torch.randn(32, 1, 1, 1)
    exact = call(fake.double())[1]
    usual = (call(fake)[1] - exact).norm()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(fake.device.type):
            got = call(fake)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (got[1] - exact).norm() < 2 * usual < 0.05 * exact.norm()


def test_real_data_of_another_dtype_and_layout():
    fake, real = photos(16) / 2, photos(16)
    for other in real.double(), real.half().contiguous(memory_format=torch.channels_last):
        assert_close(labelled(fake, other), labelled(fake, real), rtol=1e-3, atol=0)


@pytest.mark.parametrize("reals", [8, 3])
def test_constant_real_data(reals):
    real, loss = torch.ones(reals, 3, 16, 16), MMMLoss()
    for _ in range(70):
        value, gradient = value_and_gradient(partial(loss, real=real), torch.ones(8, 3, 16, 16))
    assert value == 0
    assert not gradient.any()
    value, gradient = value_and_gradient(partial(loss, real=real), photos(8))
    assert value.isfinite() and gradient.isfinite().all()


@pytest.mark.parametrize("real", [None, "draws", "paired"])
def test_reduction_none_shows_which_conditions_collapsed(real):
    a, b = photos(4), photos(4)
    b[[0, 1, 3]] = a[[0, 1, 3]]
    real = {None: None, "draws": photos(8).chunk(2), "paired": photos(4)}[real]
    each = MMMLoss(reduction="none")([a, b], real=real)
    assert (each[[0, 1, 3]] > each[2] + 3).all()
    assert_close(each.mean(), MMMLoss()([a, b], real=real))
    assert_close(each.sum(), MMMLoss(reduction="sum")([a, b], real=real))


def test_a_lone_sample_neither_counts_nor_is_pushed():
    x, labels = photos(5).double(), torch.tensor([1, 1, 2, 2, 3])
    value, gradient = value_and_gradient(lambda x: MMMLoss()(x, labels), x)
    assert_close(value, MMMLoss()(x[:4], labels[:4]))
    assert_close(MMMLoss(reduction="none")(x, labels)[2], value)
    assert not gradient[4].any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_batches(reduction):
    x = torch.zeros(0, 3, 4, 4, requires_grad=True)
    loss = MMMLoss(reduction=reduction)([x, x])
    assert loss.tolist() == ([] if reduction == "none" else 0)
    assert torch.autograd.grad(loss.sum(), x)[0].shape == x.shape


def warn_of(loss, *args, **kwargs):
    """A GPU's findings come with the next call."""
    value = loss(*args, **kwargs).item()
    loss(photos(2))
    return value


@pytest.mark.parametrize("n", [1, 4])
def test_a_set_up_with_no_repeated_label_is_told_so(n):
    labels = torch.arange(n)
    with pytest.warns(UserWarning, match="no condition has two samples"):
        assert warn_of(MMMLoss(), photos(n), labels, real=photos(n), real_labels=labels) == 0


@pytest.mark.filterwarnings("error")
def test_a_new_tanh_generator_is_not_told_of_two_ranges():
    fake, real = (torch.empty(8, 3, 8, 8).uniform_(*ends) for ends in ((0.05, 0.2), (-1, 1)))
    assert warn_of(MMMLoss(), fake, real=real) > 0


@pytest.mark.parametrize(
    "fake, real, words",
    [
        ((-1, 1), (0, 1), r"in \[-1, 1\] and real in \[0, 1\]"),
        ((-0.2, 0.2), (0, 255), r"in \[-1, 1\] and real in \[0, 255\]"),
        ((0.4, 0.6), (-1, 1), r"in \[0, 1\] and real in \[-1, 1\]"),
    ],
)
def test_two_ranges_are_named(fake, real, words):
    fake, real = (torch.empty(8, 3, 8, 8).uniform_(*ends) for ends in (fake, real))
    with pytest.warns(UserWarning, match=words):
        warn_of(MMMLoss(), fake, real=real)
