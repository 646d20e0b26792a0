"""A kernel's test at first use, with the emulator as the GPU and faults planted in it."""

import time
from concurrent.futures import ThreadPoolExecutor

import emulator
import pytest
import torch
from cases import DTYPES, SMALL, Calls, assert_matches_oracle, assert_near, derivatives, each
from torch.utils.checkpoint import checkpoint

import modegan
from modegan.ops import dispatch, resize_conv_cost, selftest, tracing

ONE_FOR_EACH_OP = list({case.kernel: case for case in SMALL}.values())
NORM = next(case for case in SMALL if case.kernel == "pixel_norm")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Treats the CPU as a GPU that no op has used yet, and lists the self-tests that are run."""
    monkeypatch.setattr(dispatch, "_SELF_TESTED", {"cpu"})
    for op in dispatch.OPS.values():
        monkeypatch.setattr(op, "passed", set())
        monkeypatch.setattr(op, "failed", False)
    seen, find_fault = [], selftest.find_fault

    def listed(kernel, *args):
        seen.append(kernel.name)
        time.sleep(0.01)  # Lets other threads in.
        return find_fault(kernel, *args)

    monkeypatch.setattr(selftest, "find_fault", listed)
    return seen


def uses_kernel(case, dtype=torch.float32):
    with Calls() as calls:
        case(*case.inputs(dtype))
    return bool(calls.seen)


@each(ONE_FOR_EACH_OP)
def test_sound_kernels_are_tested_once_for_each_type(case, runs):
    with emulator.active():
        assert all(uses_kernel(case, dtype) for dtype in DTYPES * 2)
    assert runs == [case.kernel] * len(DTYPES)


@each(ONE_FOR_EACH_OP)
@pytest.mark.parametrize("fault, words", [("launch", "did not launch"), ("block", "error")])
def test_a_faulty_kernel_gives_way_to_the_reference(case, fault, words):
    with emulator.active(fault=fault), pytest.warns(UserWarning) as caught:
        for dtype in DTYPES[:2]:
            assert_matches_oracle(case, case.inputs(dtype))
        assert not uses_kernel(case)
    (warning,) = caught
    facts = case.kernel, words, "float32", torch.__version__, "cuda_archs", "MODEGAN_KERNELS=0"
    assert all(fact in str(warning.message) for fact in facts)


@pytest.mark.parametrize("sound_launches", range(6))
def test_a_fault_in_any_derivative_or_layout_is_found(sound_launches):
    """Pixel norm launches once for each of its three orders, in one layout and then the other."""
    with (
        emulator.active(
            fault="shuffle" if sound_launches > 2 else "block", sound_launches=sound_launches
        ),
        pytest.warns(UserWarning) as caught,
    ):
        assert not uses_kernel(NORM)
    assert ("channels-last" in str(caught[0].message)) == (sound_launches > 2)


@each(ONE_FOR_EACH_OP)
def test_the_callers_state_is_neither_read_nor_changed(case, runs):
    inputs = case.inputs(torch.float64)
    state = torch.get_rng_state()
    with emulator.active(), torch.inference_mode(), torch.autocast("cpu"), Calls() as calls:
        case(*inputs)
    assert runs and len(calls.seen) == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_a_first_use_under_checkpointing():
    inputs = NORM.inputs()
    with emulator.active():
        got = derivatives(lambda x: checkpoint(NORM, x, use_reentrant=False), inputs, 1)
    torch.testing.assert_close(got, derivatives(NORM.oracle, inputs, 1))


def test_threads_wait_for_one_test(runs):
    (x,) = NORM.inputs()
    with emulator.active(fault="block"), pytest.warns(UserWarning) as caught:
        results = list(ThreadPoolExecutor(4).map(NORM, [x] * 4))
    assert len(runs) == len(caught) == 1
    torch.testing.assert_close(results, [NORM.oracle(x)] * 4)


@each(ONE_FOR_EACH_OP)
@pytest.mark.parametrize("fault", ["", "block"])
@pytest.mark.filterwarnings("ignore:.*failed its self-test")
def test_a_first_use_under_compile(case, fault, runs):
    torch.compiler.reset()
    graphs, inputs = [], case.inputs()
    compiled = torch.compile(case, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with emulator.active(fault=fault):
        assert_near(compiled(*inputs), case.oracle(*inputs), 1e-10)
    assert runs == [case.kernel]
    assert ("torch.ops.modegan" in graphs[0].code) == (not fault)


def test_the_test_waits_while_the_host_may_not(monkeypatch, runs):
    with monkeypatch.context() as patch:
        patch.setattr(tracing, "may_synchronize", lambda _: False)
        assert not uses_kernel(NORM) and not runs
    assert uses_kernel(NORM)
    monkeypatch.setattr(tracing, "may_synchronize", lambda _: False)
    assert uses_kernel(NORM)


@pytest.mark.parametrize("capturing, debug", [(False, 0), (True, 0), (False, 2)])
def test_the_host_may_not_wait_in_a_capture(capturing, debug, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: debug)
    assert tracing.may_synchronize(torch.device("cuda")) == (not capturing and not debug)


def test_a_lack_of_memory_is_no_verdict(monkeypatch):
    def refuse(*args):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 MiB")

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="Tried to"):
        patch.setattr(dispatch.OPS["pixel_norm"].kernel, "operator", refuse)
        uses_kernel(NORM)
    assert uses_kernel(NORM)


@pytest.mark.parametrize(
    "shape, outputs, options, kernel",
    [
        ((16, 512, 4, 4), 512, {}, False),
        ((64, 512, 8, 8), 512, {}, True),
        ((64, 512, 8, 8), 512, {"scale_factor": 1}, False),
        ((8, 256, 32, 32), 128, {"mode": "bilinear"}, True),
        ((8, 16, 128, 128), 16, {"mode": "bilinear"}, False),
        ((8, 64, 128, 128), 3, {}, True),
    ],
    ids=str,
)
def test_sizes_that_cannot_win_go_to_pytorch(shape, outputs, options, kernel, monkeypatch):
    op = dispatch.OPS["resize_conv2d"]
    monkeypatch.setattr(op, "faster_on_gpu", resize_conv_cost.is_faster)
    monkeypatch.setattr(op, "passed", {(CPU, torch.float32)})
    monkeypatch.setattr(op.kernel, "record", lambda *_: True)
    monkeypatch.setattr(op.kernel, "reference", lambda *_: False)
    x, weight = torch.empty(shape), torch.empty(outputs, shape[1], 3, 3)
    assert modegan.functional.resize_conv2d(x, weight, **options) is kernel


def test_a_dynamic_graph_changes_route_with_the_batch(monkeypatch):
    monkeypatch.setattr(dispatch.OPS["resize_conv2d"], "faster_on_gpu", resize_conv_cost.is_faster)
    torch.compiler.reset()
    graphs, weight = [], torch.randn(256, 256, 3, 3)
    function = modegan.functional.resize_conv2d
    compiled = torch.compile(
        function, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
    )
    for n in 2, 4, 30, 31:
        assert compiled(torch.randn(n, 256, 8, 8), weight).shape == (n, 256, 16, 16)
    assert ["torch.ops.modegan" in graph.code for graph in graphs] == [False, True]
