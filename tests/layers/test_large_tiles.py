"""Winograd's F(4, 3), which a same-size 3x3 convolution takes on the CPU given enough tiles."""

import pytest
import torch
import torch.nn.functional as F
from cases import TOLERANCE, assert_near, instruction_set

from modegan.functional import resize_conv2d
from modegan.ops.library import INSTRUCTION_SETS

# Batch, inputs, outputs, height, width. The sides leave every remainder of a tile.
SIZES = [(1, 5, 12, 37, 42), (3, 19, 33, 23, 16), (9, 131, 130, 12, 11)]


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_values_and_gradients(isa, dtype, layout):
    for n, inputs, outputs, *size in SIZES:
        shapes = (n, inputs, *size), (outputs, inputs, 3, 3), (n, outputs, *size)
        x, weight, grad = (torch.randn(shape).to(dtype, memory_format=layout) for shape in shapes)
        narrow = [t.requires_grad_() for t in (x, weight, torch.randn(outputs, dtype=dtype))]
        wide = [t.double() for t in narrow]
        with instruction_set(isa):
            y = resize_conv2d(*narrow, scale_factor=1)
            got = y, *torch.autograd.grad(y, narrow, grad)
        y = F.conv2d(*wide, padding=1)
        for ours, want in zip(got, (y, *torch.autograd.grad(y, wide, grad.double())), strict=True):
            assert_near(ours, want, TOLERANCE[dtype])


def test_nan_reaches_its_own_tiles_alone():
    x = torch.randn(2, 12, 32, 32)
    x[1, 3, 13, 13] = torch.nan
    spoilt = resize_conv2d(x, torch.randn(12, 12, 3, 3), scale_factor=1).isnan()
    assert spoilt[1, :, 12:15, 12:15].all()
    assert spoilt.sum() == spoilt[1, :, 12:16, 12:16].sum() == 12 * 16
