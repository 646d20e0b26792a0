"""Input past a limit is refused, and work inside the limits grows as the job does.

The heavy tests run with `pytest -m heavy -s`, which shows their figures, and need Linux and 14 GB.
"""

import contextlib
import ctypes
import re
import struct
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import Gan, example
from PIL import Image

import modegan
from modegan import functional
from modegan.metrics import Evaluator, read_image
from modegan.metrics.inputs import sources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")
heavy = pytest.mark.heavy
ONE = torch.ones(())


def memory(kind):
    return 1024 * int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def memory_cap(more):
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def huge_png(folder):
    Image.new("L", (1, 1)).save(path := folder / "huge.png")
    data = path.read_bytes()
    header = data[12:16] + struct.pack(">II", 60_000, 60_000) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    read_image(path)


def huge_array(folder):
    with (path := folder / "huge.npy").open("wb") as file:
        header = dict(descr="|u1", fortran_order=False, shape=(2, 60_000, 60_000, 3))
        np.lib.format.write_array_header_1_0(file, header)
    sources.open_source(path)


ABSURD = {
    "3600000000 pixels": huge_png,
    "(2, 60000, 60000, 3)": huge_array,
    "(1, 3, 60000, 60000)": lambda _: Evaluator("pixels").update(
        ONE.expand(1, 3, 60_000, 60_000), True
    ),
    "under 2^31, got 1073741824 x 2": lambda _: modegan.ResizeConv2d(3, 2)(
        ONE.expand(1, 3, 1, 2**30)
    ),
    "shape (1, 3, 900000, 900000)": lambda _: modegan.PixelNorm()(
        ONE.expand(1, 3, 900_000, 900_000)
    ),
    "shape (1, 3, 70000, 70000)": lambda _: modegan.SelfAttention2d(3)(
        ONE.expand(1, 3, 70_000, 70_000)
    ),
}


@pytest.mark.parametrize("words, call", ABSURD.items(), ids=ABSURD)
def test_absurd_sizes_are_refused_quickly(words, call, tmp_path):
    start, errors = time.thread_time(), (OSError, ValueError, RuntimeError)
    with pytest.raises(errors, match=re.escape(words)), memory_cap(2**30):
        call(tmp_path)
    assert time.thread_time() - start < 2


@heavy
def test_memory_is_flat_over_10000_steps():
    model, resident = Gan(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for step in range(10_001):
        optimizer.zero_grad()
        model(*example(4 + step % 3)).backward()
        optimizer.step()
        if step % 1000 == 0:
            resident.append(memory("VmRSS"))
    print("resident MB:", *(f"{size / 1e6:.1f}" for size in resident))
    assert resident[-1] - max(resident[1:4]) < 2e6  # The allocator moves it up and down.


def ends(x):
    return torch.cat([x[:2], x[-2:]])


def resize(outputs, taps, **options):
    def call(x):
        generator = torch.Generator().manual_seed(0)
        weight = torch.randn(outputs, x.shape[1], taps, taps, generator=generator).to(x.dtype)
        return functional.resize_conv2d(x, weight, **options)

    return call


MANY = 2**15 + 2  # Samples of 2^16 elements, so that the last two lie past 2^31.
PER_SAMPLE = {
    "pixel_norm": (functional.pixel_norm, (16, 64, 64)),
    "stddev": (lambda x: functional.minibatch_stddev(x, group_size=2), (64, 32, 32)),
    "resize_input": (resize(1, 1, scale_factor=1), (64, 32, 32)),
    "resize_output": (resize(16, 3, scale_factor=4, mode="bilinear"), (1, 16, 16)),
    "winograd": (resize(16, 3), (1, 32, 32)),
    "mode_seeking": (
        lambda x: functional.mode_seeking_loss(
            [x, untouched(*x.shape)], [x.detach()[:, 0, 0], -x.detach()[:, 0, 0]], reduction="none"
        ),
        (16, 64, 64),
    ),
}


def untouched(*shape):
    """Zeros that take no memory until they are written."""
    return torch.from_numpy(np.zeros(shape, np.int16)).view(torch.bfloat16)


@heavy
@pytest.mark.parametrize("call, shape", PER_SAMPLE.values(), ids=PER_SAMPLE)
def test_more_than_2_to_the_31_elements(call, shape):
    x = untouched(MANY, *shape)
    x[:2].normal_(), x[-2:].normal_()
    few = ends(x).requires_grad_()
    y, want = call(x.requires_grad_()), call(few)
    assert max(x.numel(), y.numel()) > 2**31
    torch.testing.assert_close(ends(y), want)
    grad = untouched(*y.shape) if y.dim() > 1 else torch.zeros_like(y)
    grad[:2].normal_(), grad[-2:].normal_()
    (got,) = torch.autograd.grad(y, x, grad)
    torch.testing.assert_close(ends(got), torch.autograd.grad(want, few, ends(grad))[0])


def cost(job):
    """CPU seconds, and the most memory in use beyond that at the start."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = memory("VmRSS"), time.process_time()
    job()
    return time.process_time() - start, memory("VmHWM") - before


def training(layer, shape):
    def prepare(batch, classes):
        x, labels = torch.randn(batch, *shape, requires_grad=True), torch.arange(batch) % classes

        def job():
            for _ in range(5):
                torch.autograd.grad(layer(x, labels).sum(), x)

        return job

    return prepare


def scoring(images, classes):
    def job():
        evaluator = Evaluator(lambda x: x[:, :, ::2, ::2])
        for first in range(0, images, 100):
            for real in True, False:
                labels = torch.arange(first, first + 100) % classes
                evaluator.update(torch.rand(100, 3, 16, 16), real, labels)
        evaluator.compute()

    return job


def sampling(samples, classes):
    return lambda: sum(map(len, modegan.ClassGroupedSampler(torch.arange(samples) % classes, 64)))


IMAGE, MAPS = (3, 64, 64), (64, 32, 32)
# A job, its usual size and class count, and the power of the size that its time is stated to have.
JOBS = {
    "resize": (training(lambda x, _: resize(32, 3)(x), MAPS), 64, 3, 1),
    "pixel_norm": (training(lambda x, _: functional.pixel_norm(x), MAPS), 64, 3, 1),
    "stddev": (training(functional.minibatch_stddev, MAPS), 64, 3, 1),
    "batch_norm": (training(modegan.ConditionalBatchNorm2d(64, 30), MAPS), 64, 3, 1),
    "attention": (training(lambda x, _: modegan.SelfAttention2d(64)(x), (64, 16, 16)), 64, 3, 1),
    "mode_seeking": (
        training(lambda x, _: functional.mode_seeking_loss([x, -x], [x.data, 2 * x.data]), IMAGE),
        64,
        3,
        1,
    ),
    "mmm": (training(lambda x, c: functional.mmm_loss(x, c, real=2 * x), IMAGE), 64, 3, 2),
    "sampler": (sampling, 100_000, 100, 1),
    "scoring": (scoring, 2000, 10, 2),
}


@heavy
@pytest.mark.parametrize("prepare, size, classes, power", JOBS.values(), ids=JOBS)
def test_ten_times_the_job(prepare, size, classes, power):
    """A factor of 4 is left for falling out of the caches. One power more would be 10."""
    prepare(size, classes)()
    sizes = (size, classes), (10 * size, classes), (size, 10 * classes)
    usual, larger, more_classes = costs = [cost(prepare(*pair)) for pair in sizes]
    print(
        *(
            f"{n} in {c}: {s:.3f} s, {b / 1e6:.0f} MB;"
            for (n, c), (s, b) in zip(sizes, costs, strict=True)
        )
    )
    assert larger[0] < 4 * 10**power * usual[0] and larger[1] < 15 * usual[1] + 2e7
    assert more_classes[0] < 10 * usual[0] and more_classes[1] < 2 * usual[1] + 2e7
