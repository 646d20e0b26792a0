"""Conditional batch norm's kernel, against PyTorch's batch norm in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modegan import ConditionalBatchNorm2d

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
SHAPES = [(5, 3, 1, 1), (1, 1, 3, 7), (4, 32, 4, 4), (3, 37, 5, 9), (2, 5, 37, 41), (40, 50, 6, 6)]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def results(function, norm, x, tables):
    """The value, the gradients, those of a penalty, and the running statistics."""
    inputs = x.detach().requires_grad_(), *tables
    y = function(inputs[0])
    grad = torch.arange(y.numel()).remainder(11).sub(3).view(y.shape).to(y) / 4
    first = torch.autograd.grad(y, inputs, grad, retain_graph=True)
    (slope,) = torch.autograd.grad(y, inputs[0], grad, create_graph=True)
    second = torch.autograd.grad(slope.square().sum(), inputs[:2]) if x.itemsize > 2 else ()
    return y, *first, *second, norm.running_mean, norm.running_var


def errors(x, stock=False):
    """Those of our layer, or of PyTorch's batch norm in x's own type."""
    layer, plain = ConditionalBatchNorm2d(x.shape[1], 3), nn.BatchNorm2d(x.shape[1], affine=False)
    layer.to(torch.promote_types(x.dtype, torch.float32))
    labels, tables = torch.arange(len(x)) % 3, [nn.init.normal_(p) for p in layer.parameters()]

    def oracle(x, norm=plain):
        weight, bias = (table[labels][..., None, None] for table in tables)
        return norm.to(x.dtype)(x) * weight + bias

    norm = copy.deepcopy(plain) if stock else layer.norm
    got = results(lambda x: oracle(x, norm) if stock else layer(x, labels), norm, x, tables)
    assert (got[0].dtype, got[0].stride()) == (x.dtype, x.stride()) or 1 in x.shape
    want = results(oracle, plain, x.double(), tables)
    want = want if x.itemsize > 2 else want[:4] + want[6:]
    return [((a - b).norm() / b.norm()).item() for a, b in zip(got, want, strict=True)]


def pytorchs_error(x):
    with torch.random.fork_rng():  # The next call of errors() draws the same weights.
        return max(errors(x, stock=True))


@LAYOUTS
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_values_derivatives_and_statistics(path, dtype, layout):
    for shape in SHAPES:
        x = (2 * torch.randn(shape) + 1).to(dtype, memory_format=layout)
        limit = TOLERANCES[dtype]
        if path == "reference" and dtype == torch.float32:  # It is PyTorch's own batch norm.
            limit = max(limit, 1.1 * pytorchs_error(x))
        assert all(error <= limit for error in errors(x)), shape


@LAYOUTS
def test_an_offset_or_an_odd_first_sample_costs_little_precision(path, layout):
    x = torch.randn(64, 19, 9, 9).contiguous(memory_format=layout)
    # float32 rounds the mean itself by 3e-5, so PyTorch's own error is the measure.
    assert 1.1 * pytorchs_error(x + 1000) >= max(errors(x + 1000))
    x[0] += 1000
    assert max(errors(x)) < 2e-5


@LAYOUTS
def test_nan_stays_in_its_channel(path, layout):
    x = torch.randn(3, 5, 3, 3).contiguous(memory_format=layout)
    x[2, 1, 0, 0] = torch.nan
    layer = ConditionalBatchNorm2d(5, 1)
    spoilt = torch.arange(5) == 1
    assert_close(layer(x, torch.zeros(3).long()).isnan(), spoilt[:, None, None].expand_as(x))
    assert_close(layer.norm.running_var.isnan(), spoilt)


@pytest.mark.parametrize("wrong", [3, -1, 2**62])
def test_a_wrong_label_is_refused_before_the_statistics_move(wrong):
    layer = ConditionalBatchNorm2d(5, 3)
    with pytest.raises(ValueError, match=f"labels must be 0 to 2, got {wrong}"):
        layer(torch.ones(2, 5, 2, 2), torch.tensor([0, wrong]))
    assert layer.norm.num_batches_tracked == 0 and not layer.norm.running_mean.any()


def test_a_hook_on_the_norm_sees_the_standardised_batch(device):
    layer, x, seen = ConditionalBatchNorm2d(5, 1), torch.randn(3, 5, 2, 2), []
    nn.init.constant_(layer.bias, 7)
    layer.norm.register_forward_hook(lambda _, args, y: seen.append(y + 7))
    assert_close([layer(x, torch.zeros(3).long())], seen)


def test_one_value_for_each_channel_is_refused(device):
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ConditionalBatchNorm2d(5, 1)(torch.ones(1, 5, 1, 1), torch.zeros(1).long())


@LAYOUTS
def test_the_operators(layout):
    ops, x = torch.ops.modegan, torch.randn(2, 3, 4, 5).to(memory_format=layout)
    floats, labels = (x, *torch.randn(2, 4, 3)), torch.tensor([3, 1])
    options = 1e-5, layout == torch.channels_last
    right = [*ops.class_batch_norm(*floats, labels, *options), *floats, labels]
    torch.library.opcheck(ops.class_batch_norm_backward, (*right, *options))
    trained = (t.clone().requires_grad_() for t in floats)
    torch.library.opcheck(ops.class_batch_norm, (*trained, labels, *options))
    for i in range(6):
        with pytest.raises((ValueError, RuntimeError), match="must have shape"):
            ops.class_batch_norm_backward(*right[:i], right[i][:1], *right[i + 1 :], *options)
