"""What only a GPU can show: streams, graphs, devices, and sizes past 32 bits."""

import pytest
import torch
from cases import LARGE, assert_matches_oracle, assert_near, derivatives, each

import modegan
from modegan.ops import dispatch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def training_step():
    generator = torch.nn.Sequential(
        modegan.ResizeConv2d(8, 16, mode="bilinear"),
        modegan.PixelNorm(negative_slope=0.2),
        modegan.ResizeConv2d(16, 2),
    ).cuda()
    labels = torch.arange(8, device="cuda") % 3
    features = torch.nn.Sequential(modegan.EqualizedResizeConv2d(2, 6), modegan.PixelNorm()).cuda()

    def critic(x):
        return modegan.MinibatchStdDev(2)(features(x), labels).tanh().mean((1, 2, 3))

    latents, real = (
        torch.randn(2, 8, 8, 2, 2, device="cuda"),
        2 * torch.randn(8, 2, 8, 8, device="cuda"),
    )

    def step():
        fakes, points = [generator(z) for z in latents], real.detach().requires_grad_()
        loss = critic(fakes[0]).mean() + modegan.r1_penalty(critic(points), points)
        loss = loss + modegan.MMMLoss()(fakes[0], labels, real=real) + modegan.MMMLoss()(fakes)
        loss = loss + modegan.ModeSeekingLoss()(fakes, list(latents))
        return torch.autograd.grad(loss, [*generator.parameters(), *features.parameters()])

    return step, labels


def test_a_training_step_never_waits_for_the_device():
    step, _ = training_step()
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        grads = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(grad.isfinite().all() for grad in grads)


def test_a_captured_step_follows_new_labels():
    step, labels = training_step()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        labels.copy_(torch.tensor([5, 5, 9, 1, 9, 5, 2, 2]))
        graph.replay()
        for got, want in zip(captured, step(), strict=True):
            assert_near(got, want, 1e-4)


def test_a_first_use_inside_a_capture_runs_the_reference(monkeypatch):
    op, graph = dispatch.OPS["pixel_norm"], torch.cuda.CUDAGraph()
    monkeypatch.setattr(op, "passed", set())
    x = torch.randn(2, 8, 4, 4, device="cuda")
    with torch.cuda.graph(graph):
        y = modegan.PixelNorm()(x)
    graph.replay()
    assert not op.passed
    assert_near(y, modegan.PixelNorm()(x), 1e-5)
    assert op.passed == {(x.device, x.dtype)}


def test_a_lack_of_memory_has_pytorchs_type():
    with pytest.raises(torch.OutOfMemoryError, match="modegan asked for"):
        modegan.PixelNorm()(torch.ones((), device="cuda").expand(2**20, 2**20, 2**10))


@each(LARGE)
def test_kernels_run_on_the_current_stream(case):
    values = [x.detach().cuda() for x in case.inputs()]
    want = derivatives(case, [x.clone().requires_grad_() for x in values], 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On another stream, a kernel would run before its input.
        got = derivatives(case, [x.clone().requires_grad_() for x in values], 1)
    torch.cuda.synchronize()
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs, 1e-9)


@each(LARGE)
def test_tensors_on_a_device_that_is_not_current(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    with torch.device("cuda:1"):
        assert_matches_oracle(case, case.inputs())


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB")
    x = torch.ones(2**15 + 2, 16, 64, 64, dtype=torch.bfloat16, device="cuda")
    x[-2:].normal_()
    for layer in (modegan.PixelNorm(), modegan.MinibatchStdDev(2)):
        assert torch.equal(layer(x)[-2:], layer(x[-2:]))
