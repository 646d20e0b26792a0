"""Every row of the table of cases, through the same checks."""

import pytest
import torch
from cases import (
    DTYPES,
    LARGE,
    LAYOUTS,
    SMALL,
    TOLERANCE,
    Calls,
    assert_matches_oracle,
    assert_near,
    derivatives,
    each,
    laid_out,
)
from torch.autograd import forward_ad

pytestmark = pytest.mark.usefixtures("device")
HOST = [torch.profiler.ProfilerActivity.CPU]


def assert_all_near(got, want, tolerance=1e-10):
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs, tolerance)


@each(SMALL + LARGE)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(case, dtype, layout, path):
    assert_matches_oracle(case, case.inputs(dtype, layout), path, layout)


@each(SMALL)
def test_the_kernels_are_what_runs(case, path):
    with Calls() as calls:
        derivatives(case, case.inputs(), 1)
    wanted = set() if path == "reference" else {case.kernel, f"{case.kernel}_backward"}
    assert {op._opname for op, _ in calls.seen} == wanted


@each(SMALL)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_numerical_derivatives(case, layout, path):
    inputs = case.inputs(layout=layout)
    # The emulator is too slow for whole Jacobians. The CUDA reference sums with atomics.
    options = dict(fast_mode=path == "emulator", nondet_tol=1e-12 * inputs[0].is_cuda)
    assert torch.autograd.gradcheck(
        case, inputs, check_batched_grad=True, check_forward_ad=True, **options
    )
    assert torch.autograd.gradgradcheck(case, inputs, **options)


@each(LARGE)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_second_derivatives_of_large_inputs(case, layout, path):
    inputs = case.inputs(layout=layout)
    with torch.no_grad():
        for x in inputs:
            x *= 0.2  # Keeps the sines in derivatives() well conditioned.
    assert_all_near(derivatives(case, inputs, 2), derivatives(case.oracle, inputs, 2), 1e-8)


@each(SMALL)
def test_third_derivatives(case):
    inputs = case.inputs()
    assert_all_near(derivatives(case, inputs, 3), derivatives(case.oracle, inputs, 3), 1e-8)


@each(SMALL)
@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_second_derivatives_in_half_precision(case, dtype, path):
    inputs = case.inputs(dtype)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    vectors = [torch.randn_like(x) for x in inputs]
    grad = torch.randn_like(case(*inputs))

    def hessian_product(function, at):
        y = function(*at)
        first = torch.autograd.grad(y, at, grad.to(y.dtype), create_graph=True)
        total = sum((g * v).sum() for g, v in zip(first, vectors, strict=True))
        return torch.autograd.grad(total, at[0])[0]

    assert_near(
        hessian_product(case, inputs), hessian_product(case.oracle, wide), 4 * TOLERANCE[dtype]
    )


@each(SMALL)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_opcheck(case, layout, path):
    if path == "reference":
        pytest.skip("the reference calls no registered op")
    with Calls() as calls:
        derivatives(case, case.inputs(torch.float32, layout), 2)

    def leaf(x):
        if isinstance(x, list):
            return [leaf(item) for item in x]
        return x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x

    # Tracing is slow and the same for every CPU path, so one of them does it.
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    checks += ["test_aot_dispatch_dynamic"] * (path in ("portable", "kernels"))
    for op, args in dict(calls.seen).items():
        results = torch.library.opcheck(op, [leaf(x) for x in args], test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


@each(LARGE)
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_same_bits_on_every_run(case, threads):
    before, inputs = torch.get_num_threads(), case.inputs(torch.float32)
    torch.set_num_threads(threads)
    try:
        assert_matches_oracle(case, inputs)
        runs = [derivatives(case, inputs, 1) for _ in range(4)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))


@each(LARGE)
def test_channels_last_is_kept_without_a_copy(case, path):
    if path == "reference":
        pytest.skip("PyTorch chooses the layouts")
    inputs = case.inputs(torch.float32, "channels_last")
    grad = laid_out(torch.randn(case(*inputs).shape), "channels_last")
    with torch.profiler.profile(activities=HOST, record_shapes=True) as profile:
        y = case(*inputs)
        grads = torch.autograd.grad(y, inputs, grad)
    for x in (y, *grads):
        assert x.dim() != 4 or x.is_contiguous(memory_format=torch.channels_last)
    copied = [e.input_shapes[0] for e in profile.events() if e.name == "aten::copy_"]
    if case.kernel != "resize_conv2d" or path not in ("emulator", "kernels"):  # Convolutions may.
        assert not [shape for shape in copied if len(shape) == 4]


@each(SMALL)
def test_nan_comes_out(case, path):
    inputs = case.inputs(torch.float32)
    inputs[0].data.view(-1)[0] = torch.nan
    y, grad, *_ = derivatives(case, inputs, 1)
    assert y.isnan().any()
    assert grad.isnan().any()


@each(SMALL)
def test_autocast(case, device, path):
    inputs = case.inputs(torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = case(*inputs)
    lowered = case.kernel == "resize_conv2d"  # As for a convolution. The rest stay as they are.
    assert y.dtype == (torch.bfloat16 if lowered else torch.float32)
    assert_near(y, case.oracle(*[x.double() for x in inputs]), 4 * TOLERANCE[y.dtype])
    assert all(g.dtype == torch.float32 for g in torch.autograd.grad(y.sum(), inputs))


@each(SMALL)
def test_compile(case):
    torch.compiler.reset()
    compiled = torch.compile(case, fullgraph=True)
    inputs = case.inputs(layout="channels_last")
    want = derivatives(case.oracle, inputs, 1)
    assert_all_near(derivatives(compiled, inputs, 1), want)
    with torch.profiler.profile(activities=HOST) as profile:
        derivatives(compiled, inputs, 1)
    assert f"modegan::{case.kernel}_backward" in {event.name for event in profile.events()}


@each(SMALL)
def test_second_derivatives_under_the_eager_backend(case):
    torch.compiler.reset()
    compiled, inputs = torch.compile(case, fullgraph=True, backend="eager"), case.inputs()
    assert_all_near(derivatives(compiled, inputs, 2), derivatives(case.oracle, inputs, 2), 1e-8)


@each(SMALL)
def test_second_derivatives_with_offloaded_tensors(case):
    inputs = case.inputs()
    with torch.autograd.graph.save_on_cpu():
        got = derivatives(case, inputs, 2)
    assert_all_near(got, derivatives(case.oracle, inputs, 2), 1e-8)


@each(SMALL)
def test_function_transforms(case):
    inputs = tuple(x.detach() for x in case.inputs())
    tangents = tuple(torch.randn_like(x) for x in inputs)
    assert_all_near(
        torch.func.jvp(case, inputs, tangents),
        torch.autograd.functional.jvp(case.oracle, inputs, tangents),
    )
    assert_near(
        torch.func.jacrev(case)(*inputs),
        torch.autograd.functional.jacobian(case.oracle, inputs)[0],
        1e-10,
    )
    stacked = [torch.stack(pair) for pair in zip(inputs, tangents, strict=True)]
    assert_all_near(torch.vmap(case)(*stacked), [case.oracle(*inputs), case.oracle(*tangents)])


@each(SMALL)
def test_forward_mode_through_a_recorded_backward(case):
    inputs = case.inputs()
    y = case(*inputs)
    grad, tangent = torch.randn_like(y), torch.randn_like(y)
    with forward_ad.dual_level():
        duals = torch.autograd.grad(y, inputs, forward_ad.make_dual(grad, tangent))
        got = [forward_ad.unpack_dual(dual).tangent for dual in duals]
    assert_all_near(got, torch.autograd.grad(case.oracle(*inputs), inputs, tangent))


def test_transforms_of_a_registered_op():
    case = next(case for case in SMALL if case.name == "pixel_norm-plain")
    x, tangent = torch.randn(2, 3, 5, dtype=torch.float64)

    def op(x):
        return torch.ops.modegan.pixel_norm(x, 1e-8, 1.0, False)

    for transform in (
        lambda f: torch.func.jvp(f, (x,), (tangent,))[1],
        lambda f: torch.func.grad(lambda x: f(x).sin().sum())(x),
        lambda f: torch.vmap(f)(torch.stack([x, tangent])),
    ):
        assert_near(transform(op), transform(case.oracle), 1e-10)
