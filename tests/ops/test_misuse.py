"""Generated direct calls of the registered ops: an error or a sound result, and never a crash.

`.ci/sanitize` runs many more of them under AddressSanitizer and UBSan.
"""

import contextlib
import math

import emulator
import pytest
import torch
from cases import DTYPES, LAYOUTS, Calls, laid_out
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

OPS = torch.ops.modegan
HUGE = [2**50, 2**63 - 1]  # No machine grants these, so they fail at once.
OTHER_DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.cfloat, torch.float8_e5m2]

sizes, flags = st.sampled_from([2, 3, 1, 5, 17, 0]), st.booleans()
odd_sizes = st.sampled_from([1, 0, 2, 3, 17, *HUGE])
integers = st.integers(-2, 9) | st.integers(-(2**63), 2**63 - 1)


@pytest.fixture
def kernels(path, device):
    if path == "reference":
        pytest.skip("the reference calls no registered op")


def tensor(draw, shape, dtype):
    return laid_out(torch.randn(shape).to(dtype), draw(st.sampled_from(LAYOUTS))).requires_grad_()


def labels(draw, count):
    names = st.sampled_from(draw(st.lists(integers, min_size=1, max_size=3)))
    values = draw(st.none() | st.lists(names, min_size=count, max_size=count))
    return None if values is None else torch.tensor(values, dtype=torch.int64)


def batch(draw):
    return draw(st.lists(sizes, min_size=2, max_size=4))


def pixel_norm(draw, dtype):
    return tensor(draw, batch(draw), dtype), 1e-8, 0.2, draw(flags)


def minibatch_stddev(draw, dtype):
    x = tensor(draw, batch(draw), dtype)
    return x, labels(draw, len(x)), draw(sizes), 1e-8, draw(flags)


def mode_seeking(draw, dtype):
    shape, count = batch(draw), draw(st.integers(2, 4))
    fakes = [tensor(draw, shape, dtype) for _ in range(count)]
    return fakes, list(torch.randn(count, shape[0], 3)), 1e-5, draw(flags), draw(flags)


def resize_conv2d(draw, dtype):
    x = tensor(draw, [draw(sizes) for _ in range(4)], dtype)
    kernel = [draw(st.sampled_from([3, 1, 5])) for _ in range(2)]
    weight = tensor(draw, [draw(sizes), x.shape[1], *kernel], dtype)
    bias = tensor(draw, len(weight), dtype) if draw(flags) else None
    scale, padding = draw(st.integers(1, 3)), draw(st.integers(0, 2))
    return x, weight, bias, scale, draw(flags), draw(flags), padding, draw(flags)


def attention(draw, dtype):
    keys, shape = draw(st.integers(1, 3)), [draw(sizes) for _ in range(4)]
    shape[1] += 2 * keys
    return tensor(draw, shape, dtype), keys, draw(flags)


def class_batch_norm(draw, dtype):
    x = tensor(draw, [draw(sizes) for _ in range(4)], dtype)
    tables = [
        tensor(draw, [3, x.shape[1]], torch.promote_types(dtype, torch.float32)) for _ in "wb"
    ]
    return x, *tables, torch.arange(len(x)) % 3, 1e-5, draw(flags)


# Arguments that are right, but for sizes of zero, for each op that is not a derivative.
FAMILIES = [pixel_norm, minibatch_stddev, mode_seeking, resize_conv2d]
CPU_FAMILIES = [attention, class_batch_norm]


def spoiled_tensor(draw, x):
    how = draw(st.sampled_from(["size", "shape", "strides", "dtype", "values", "storage", "meta"]))
    if how == "dtype":
        return torch.ones(x.shape).to(draw(st.sampled_from(DTYPES + OTHER_DTYPES)))
    if how == "meta":
        return x.to("meta")
    if how == "values":
        values = [math.nan, math.inf, 0, 6e4] if x.is_floating_point() else [-(2**63), 2**63 - 1]
        return torch.full_like(x, draw(st.sampled_from(values)))
    if how == "storage":
        storage = (x := x.clone()).untyped_storage()
        storage.resize_(draw(st.sampled_from([0, max(storage.size() - 1, 0)])))
        return x
    if how == "strides":  # Overlapping, broadcast or with gaps.
        strides = [draw(st.integers(0, 7)) for _ in x.shape]
        memory = (3 * torch.rand(7 * sum(x.shape) + 4)).to(x.dtype)
        return memory.as_strided(x.shape, strides, draw(st.integers(0, 3)))
    shape = list(x.shape)
    if how == "size" and shape:
        shape[draw(st.integers(0, len(shape) - 1))] = draw(odd_sizes)
    else:
        shape = draw(st.lists(odd_sizes, max_size=5))
    try:
        return x.new_ones(()).expand(shape)
    except RuntimeError:  # More elements than PyTorch can count.
        return x.new_ones(()).expand([0, *shape[1:]])


def spoiled(draw, arg):
    if isinstance(arg, list):
        if not arg or draw(flags):
            return (arg or [torch.ones(2, 3)])[:1] * draw(st.sampled_from([0, 1, 2, 65]))
        place = draw(st.integers(0, len(arg) - 1))
        return [spoiled_tensor(draw, x) if i == place else x for i, x in enumerate(arg)]
    if arg is None:
        return spoiled_tensor(draw, torch.arange(3))
    if torch.is_tensor(arg):
        return spoiled_tensor(draw, arg) if draw(st.integers(0, 9)) < 9 else None
    return draw({bool: flags, int: integers, float: st.floats()}[type(arg)])


def with_derivatives(op, args):
    """The calls that the op and its first two derivatives make."""
    inputs = [x for x in tree_leaves(args[:3]) if torch.is_tensor(x) and x.requires_grad]
    with Calls() as calls, contextlib.suppress(ValueError):
        outputs = tree_leaves(op(*args))[:1]
        for _ in range(2 if hasattr(OPS, f"{op.__name__}_double_backward") else 1):
            grads = [torch.ones_like(y) for y in outputs]
            # With a graph, the ops that only the CPU has would differentiate their reference.
            graph = op.__name__ not in [family.__name__ for family in CPU_FAMILIES]
            outputs = torch.autograd.grad(
                outputs, inputs, grads, create_graph=graph, allow_unused=True
            )
    return tree_map_only(torch.Tensor, torch.Tensor.detach, calls.seen)


def is_accepted(op, args):
    """What an op accepts has the declared shapes, and the values that dense copies give."""
    try:
        got = tree_leaves(op(*args))
    except (ValueError, NotImplementedError):  # The latter if no tensor is left.
        return False
    except RuntimeError as error:
        assert "modegan asked for a tensor of shape" in str(error)
        return False
    tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
    if any(x.is_meta for x in tensors):
        assert all(y.is_meta for y in got)
    # Arguments that a kernel does not read may be anything.
    elif all(max(x.shape, default=0) < HUGE[0] and is_whole(x) for x in tensors):
        declared = tree_leaves(op(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)))
        assert [(y.shape, y.dtype) for y in got] == [(y.shape, y.dtype) for y in declared]
        dense = tree_leaves(op(*tree_map_only(torch.Tensor, torch.clone, args)))
        torch.testing.assert_close(got, dense, equal_nan=True)
    return True


def is_whole(x):
    last = x.storage_offset() + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
    return x.numel() == 0 or (last + 1) * x.itemsize <= x.untyped_storage().size()


@pytest.mark.parametrize("family", FAMILIES + CPU_FAMILIES, ids=lambda family: family.__name__)
def test_generated_calls(family, kernels, path):
    if family in CPU_FAMILIES and path in ("emulator", "kernels"):
        pytest.skip("only the CPU has this op")
    outcomes = set()

    @given(st.data(), st.sampled_from(DTYPES))
    def check(data, dtype):
        draw = data.draw
        for op, right in with_derivatives(getattr(OPS, family.__name__), family(draw, dtype)):
            for _ in range(3):
                places = draw(st.sets(st.integers(0, len(right) - 1), min_size=1, max_size=2))
                args = [spoiled(draw, x) if i in places else x for i, x in enumerate(right)]
                outcomes.add((op.name(), is_accepted(op, args)))

    check()
    names = {name for name in registered() if name.startswith(f"modegan::{family.__name__}")}
    assert outcomes == {(name, accepted) for name in names for accepted in (False, True)}


def registered():
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("modegan::")]


def test_every_op_has_a_family():
    stems = {name.removesuffix("_backward").removesuffix("_double") for name in registered()}
    assert stems == {f"modegan::{family.__name__}" for family in FAMILIES + CPU_FAMILIES}


@pytest.mark.parametrize("place, name", [(0, "x"), (1, "weight"), (2, "bias")])
def test_freed_and_meta_arguments_are_refused(place, name, kernels):
    tensors = [torch.ones(1, 1, 2, 2), torch.ones(1, 1, 3, 3), torch.ones(1)]
    tensors[place].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name} lies outside its storage of 0 bytes"):
        OPS.resize_conv2d(*tensors, 2, False, False, 0, False)
    tensors[place] = torch.empty_like(tensors[place], device="meta")
    with pytest.raises(ValueError, match="is on meta"):
        OPS.resize_conv2d(*tensors, 2, False, False, 0, False)


@pytest.mark.parametrize("shape", [(0, 2**63 - 1), (0, 2, 2**40, 2**40)], ids=str)
def test_empty_shapes_that_overflow_are_refused(shape, kernels):
    with pytest.raises(ValueError, match="is too large"):
        OPS.minibatch_stddev(torch.ones(()).expand(shape), None, 0, 1e-8, False)


def test_lightning_recognises_a_failed_allocation(kernels):
    from pytorch_lightning.utilities.memory import is_oom_error

    with pytest.raises(RuntimeError, match=r"shape \(1048576, 1048576, 1024\)") as caught:
        OPS.pixel_norm(torch.ones(()).expand(2**20, 2**20, 2**10), 1e-8, 1.0, False)
    assert is_oom_error(caught.value)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the stable ABI has no error text yet")
def test_an_error_inside_pytorch_keeps_its_words():
    """The emulator hands the convolution to PyTorch, which cannot allocate this one's output."""
    x, weight = torch.ones(1, 1, 2**11, 2**11), torch.ones(2**20, 1, 1, 1)
    with emulator.active(), pytest.raises(RuntimeError, match=r"can't allocate memory.*you tried"):
        OPS.resize_conv2d(x, weight, None, 8, False, False, 0, False)
