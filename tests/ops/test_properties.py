"""Generated shapes, layouts, dtypes and labels against float64 oracles, and the invariances."""

import oracles
import pytest
import torch
from cases import (
    DTYPES,
    LAYOUTS,
    TOLERANCE,
    assert_matches_oracle,
    assert_near,
    instruction_set,
    laid_out,
    norm,
    resize,
    seeking,
    stddev,
)
from hypothesis import assume, given
from hypothesis import strategies as st

from modegan import functional
from modegan.ops.library import INSTRUCTION_SETS

pytestmark = pytest.mark.usefixtures("device")

dtypes, layouts = st.sampled_from(DTYPES), st.sampled_from(LAYOUTS)
sample_shapes = st.lists(st.integers(1, 7), max_size=3).map(tuple)
seeds = st.integers(0, 2**16)
integers = st.integers(-(2**63), 2**63 - 1)


@st.composite
def labellings(draw, least=1):
    names = draw(st.lists(integers, min_size=1, max_size=5, unique=True))
    return torch.tensor(draw(st.lists(st.sampled_from(names), min_size=least, max_size=12)))


repeating = labellings(least=6)  # Five names cannot fill six places without a repeat.


def check(case, dtype, path, data):
    """Every tensor, the gradient too, gets its own layout."""
    torch.manual_seed(data.draw(seeds))
    inputs = [laid_out(x.detach(), data.draw(layouts)).requires_grad_() for x in case.inputs(dtype)]
    # A result can cancel to nothing, so errors are also allowed relative to the inputs' size of 1.
    assert_matches_oracle(case, inputs, path, data.draw(layouts), scale=1.0)


@given(
    x=st.tuples(st.integers(1, 4), st.integers(1, 40), st.integers(1, 13), st.integers(1, 19)),
    outputs=st.integers(1, 40),
    kernel=st.tuples(*[st.sampled_from([1, 3, 5, 7])] * 2),
    scale=st.integers(1, 4),
    mode=st.sampled_from([("nearest", None), ("bilinear", False), ("bilinear", True)]),
    padding=st.sampled_from(["zeros", "reflect", "replicate"]),
    bias=st.booleans(),
    dtype=dtypes,
    data=st.data(),
)
def test_resize_conv(path, x, outputs, kernel, scale, mode, padding, bias, dtype, data):
    assume(
        padding != "reflect" or all(k // 2 < s * scale for k, s in zip(kernel, x[2:], strict=True))
    )
    options = dict(scale_factor=scale, mode=mode[0], align_corners=mode[1], padding_mode=padding)
    check(resize("", x, (outputs, x[1], *kernel), bias, **options), dtype, path, data)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@given(
    image=st.tuples(st.integers(1, 40), st.integers(4, 21), st.integers(4, 19)),
    outputs=st.integers(12, 40),
    form=st.sampled_from([(3, 1), (3, 2), (5, 2)]),
    threads=st.integers(1, 5),
    trained=st.sampled_from([(0, 1, 2), (0,), (1,), (2,)]),
    dtype=dtypes,
    data=st.data(),
)
def test_winograds_route(isa, device, image, outputs, form, threads, trained, dtype, data):
    """The CPU takes it from 256 pixels on. Threads cut the batch, inside images too."""
    x = (256 // (image[1] * image[2]) + 1, *image)
    case = resize("", x, (outputs, x[1], form[0], form[0]), scale_factor=form[1])
    fixed, call = [t.detach() for t in case.inputs(dtype)], case.call
    case.shapes = [case.shapes[i] for i in trained]

    def with_the_rest_frozen(f, *tensors):
        chosen = dict(zip(trained, tensors, strict=True))
        return call(f, *(chosen.get(i, t.to(tensors[0].dtype)) for i, t in enumerate(fixed)))

    case.call, before = with_the_rest_frozen, torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with instruction_set(isa):
            check(case, dtype, isa if device == "cpu" else "kernels", data)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "weight, options",
    [
        ((6, 2, 3, 3), dict(groups=2)),
        ((3, 4, 4, 2), dict()),
        ((3, 4, 2, 3), dict(padding_mode="reflect")),
        ((3, 4, 3, 3), dict(padding_mode="circular", mode="bilinear")),
        ((3, 4, 3, 3), dict(scale_factor=1.5)),
        ((3, 4, 3, 3), dict(scale_factor=(1, 2))),
        *[((3, 4, 3, 3), dict(scale_factor=scale)) for scale in (2.0, 5, 6, 7, 8, 9)],
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
def test_resize_conv_with_rare_arguments(weight, options):
    case = resize("", (2, 4, 5, 30), weight, **options)
    assert_matches_oracle(case, case.inputs())


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 2), (1, 2)], ids=str)
def test_resize_conv_with_frozen_inputs(trained, path):
    case = resize("", (2, 3, 3, 2), (2, 3, 3, 3))
    inputs = [x.requires_grad_(i in trained) for i, x in enumerate(case.inputs())]
    assert torch.autograd.gradcheck(case, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(case, inputs, fast_mode=True)
    narrow = [x.detach().float().requires_grad_(x.requires_grad) for x in inputs]
    grads = [
        torch.autograd.grad(case(*xs).square().sum(), [xs[i] for i in trained])
        for xs in (narrow, inputs)
    ]
    for got, want in zip(*grads, strict=True):
        assert_near(got, want, TOLERANCE[torch.float32])


@given(
    st.integers(1, 5),
    st.integers(1, 70),
    sample_shapes,
    st.sampled_from([None, 0.0, 0.2, -1.0]),
    dtypes,
    st.data(),
)
def test_pixel_norm(path, n, channels, pixels, slope, dtype, data):
    # With few channels, a smaller eps makes the true gradient a difference of huge terms.
    eps = 1e-8 if channels > 16 else 1e-2
    check(norm("", (n, channels, *pixels), negative_slope=slope, eps=eps), dtype, path, data)


@given(
    labellings(),
    st.booleans(),
    st.none() | st.integers(1, 6),
    st.integers(1, 40),
    sample_shapes,
    dtypes,
    st.data(),
)
def test_minibatch_stddev(path, labels, labelled, size, channels, pixels, dtype, data):
    options = dict(labels=labels) if labelled else dict(group_size=size)
    check(stddev("", (len(labels), channels, *pixels), **options), dtype, path, data)


@given(labellings(), st.integers(1, 4))
def test_groups_lie_within_classes(path, labels, size):
    x = torch.randn(len(labels), 2, 3, dtype=torch.float64)
    got = functional.minibatch_stddev(x, labels, size)
    for label in labels.unique():
        members = labels == label
        assert_near(got[members], oracles.minibatch_stddev(x[members], group_size=size), 1e-11)


@given(
    st.integers(2, 4),
    st.integers(1, 5),
    sample_shapes,
    st.sampled_from(["mean", "none"]),
    dtypes,
    st.data(),
)
def test_mode_seeking(path, m, n, shape, reduction, dtype, data):
    check(seeking("", (n, 6, *shape), m, reduction=reduction), dtype, path, data)


@given(repeating, sample_shapes, seeds)
def test_order_and_names_of_samples_do_not_matter(path, labels, shape, seed):
    torch.manual_seed(seed)
    x, order = torch.randn(len(labels), 2, *shape, dtype=torch.float64), torch.randperm(len(labels))
    renamed = ~labels[order]  # One to one, and reverses their order.
    assert_near(
        functional.minibatch_stddev(x[order], renamed),
        functional.minibatch_stddev(x, labels)[order],
        1e-12,
    )


@given(st.integers(2, 4), st.integers(1, 5), seeds)
def test_order_of_draws_does_not_matter(path, m, n, seed):
    torch.manual_seed(seed)
    x, z = torch.randn(2, m, n, 30, dtype=torch.float64)
    draws, rows = torch.randperm(m), torch.randperm(n)

    def loss(x, z):
        return functional.mode_seeking_loss(list(x), list(z), reduction="none")

    assert_near(loss(x[draws][:, rows], z[draws][:, rows]), loss(x, z)[rows], 1e-10, scale=1.0)


@given(repeating, st.floats(1e-4, 1e4), st.floats(-10, 10), seeds)
def test_scale_invariances(path, labels, scale, shift, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(2, len(labels), 3, 4, 4, dtype=torch.float64)
    moved_x, moved_y = (x + shift) * scale, (y + shift) * scale
    tiny = 1e-30
    pairs = [
        (functional.pixel_norm(x * scale, tiny, 0.2), functional.pixel_norm(x, tiny, 0.2)),
        (
            functional.minibatch_stddev(moved_x, labels, eps=tiny)[:, -1] / scale,
            functional.minibatch_stddev(x, labels, eps=tiny)[:, -1],
        ),
        (
            functional.mode_seeking_loss([moved_x, moved_y], [y * scale, -y * scale]),
            functional.mode_seeking_loss([x, y], [y, -y]),
        ),
    ]
    for got, want in pairs:
        assert_near(got, want, 1e-9, scale=1.0)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_every_half_value_converts_as_in_pytorch(dtype, path):
    """A 1x1 kernel at scale 1 is one exact product, so all that remains is the rounding."""
    if path not in INSTRUCTION_SETS:
        pytest.skip("only the CPU kernels have conversions of their own")
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 1, 256, 256)
    for factor in (1.0, 1.5, 0.3, 77.0):
        weight = torch.full((1, 1, 1, 1), factor, dtype=dtype)
        got = functional.resize_conv2d(x, weight, scale_factor=1)
        want = (x.float() * weight.float()).to(dtype)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
