"""What a long training run leans on: loss scaling, threads, worker processes and flat memory."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import LARGE, SMALL, derivatives, each
from networks import Gan, example
from torch import nn
from torch.utils.data import DataLoader

import modegan
from modegan.metrics import Evaluator

not_finite = pytest.mark.parametrize("value", [torch.nan, torch.inf], ids=str)


@each(SMALL)
@not_finite
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_gradient_that_overflowed_stays_visible(case, value, dtype, path):
    inputs = case.inputs(dtype)
    y = case(*inputs)
    for place in 0, -1:
        grad = torch.ones(y.numel(), dtype=y.dtype)
        grad[place] = value
        grads = torch.autograd.grad(y, inputs, grad.view(y.shape), retain_graph=True)
        assert not any(g.isfinite().all() for g in grads)


@each(SMALL)
@not_finite
def test_any_input_that_overflowed_stays_visible(case, value, path):
    for which in range(len(case.shapes)):
        inputs = case.inputs(torch.float16)
        inputs[which].data.view(-1)[-1] = value
        assert not case(*inputs).isfinite().all()


def test_nan_in_real_data_or_latents_reaches_the_gradient(path):
    x, other = torch.randn(2, 4, 30, requires_grad=True), torch.randn(2, 4, 30)
    other[1, 2, 3] = torch.nan
    for loss in (
        modegan.MMMLoss()(list(x), real=list(other)),
        modegan.ModeSeekingLoss()(list(x), list(other)),
    ):
        assert loss.isnan() and torch.autograd.grad(loss, x)[0].isnan().any()


def test_the_loss_scale_falls_until_steps_are_taken(device):
    model, inputs = Gan(), example()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**32, backoff_factor=2**-8)
    moved = []
    for _ in range(6):
        before = nn.utils.parameters_to_vector(model.parameters())
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model(*inputs)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        after = nn.utils.parameters_to_vector(model.parameters())
        moved.append(not torch.equal(before, after))
    assert not moved[0] and moved[-1] and after.isfinite().all()


def run_case(number):
    case, generator = LARGE[number], torch.Generator().manual_seed(number)
    inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in case.shapes]
    return [x.detach() for x in derivatives(case, inputs, 1)]


def test_calls_from_several_threads():
    numbers = list(range(len(LARGE)))
    want = [run_case(number) for number in numbers]
    threads = torch.get_num_threads()  # A new thread starts with the default number.
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(threads,)) as pool:
        got = list(pool.map(run_case, sorted(numbers * 4)))
    torch.testing.assert_close(got, [x for x in want for _ in range(4)], rtol=0, atol=0)


def test_updates_from_several_threads():
    network = nn.Sequential(nn.Dropout(), nn.AvgPool2d(4))
    network.register_forward_pre_hook(lambda *_: time.sleep(0.002))  # Lets another thread in.
    evaluator, batches = Evaluator(network), torch.rand(24, 4, 3, 8, 8).mul(255).byte()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: evaluator.update(batches[i], True, [i] * 4), range(24)))
    side = evaluator._collect("real", local=True)
    want = network.eval()(batches[[int(i) for i in side.labels[::4]]].flatten(0, 1) / 255)
    torch.testing.assert_close(side.features, want.flatten(1))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_calls_in_dataloader_workers():
    numbers, threads = range(len(LARGE)), torch.get_num_threads()
    torch.set_num_threads(2)  # A forked worker inherits a pool of threads that it does not have.
    try:
        want = [run_case(number) for number in numbers]
        options = dict(num_workers=2, multiprocessing_context="fork", timeout=120)
        got = list(DataLoader(numbers, None, collate_fn=run_case, **options))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_steps_leave_no_tensor_behind():
    def live_tensors():
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    model, counts = Gan(), []
    gc.collect()
    gc.disable()  # A cycle would hold a step's tensors until some later collection.
    try:
        for _ in range(3):
            model(*example()).backward()
            counts.append(live_tensors())
    finally:
        gc.enable()
    assert counts[0] == counts[2]
