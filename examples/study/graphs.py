"""Trains many small GANs at once on one GPU, each as a CUDA graph on a stream of its own."""

from collections.abc import Callable

import torch
from common.data import Dataset, to_float
from common.gan import GAN
from common.loop import Loop
from torch import Tensor

WARM_UP = 3  # Steps before the capture, in which optimisers and losses make their state.


def train_together(jobs: list[tuple[GAN, Dataset, int, int]]) -> None:
    """A job is a model, data on the GPU, a seed and a number of steps."""
    replays = [(capture(*job), job[-1]) for job in jobs]
    for step in range(WARM_UP, max(steps for _, steps in replays)):
        for replay, steps in replays:
            if step < steps:
                replay()
    torch.cuda.synchronize()


def capture(gan: GAN, data: Dataset, seed: int, steps: int) -> Callable[[], None]:
    """Takes the first steps, and returns a function that takes one more."""
    loop, random = Loop(gan, data, device="cuda"), torch.Generator("cuda").manual_seed(seed)
    for optimizer in loop.optimizers:
        optimizer.param_groups[0]["capturable"] = True
    batches = grouped_batches(data.labels, steps, gan.batch_size, gan.per_class, random)
    taken = batches.new_zeros(1)
    average, current = (
        [x for x in model.state_dict().values() if x.is_floating_point()]
        for model in (gan.average.module, gan.generator)
    )

    def step() -> None:
        batch = batches[taken][0]
        noise = torch.randn(len(batch), gan.noise, generator=random, device="cuda")
        loop.step(to_float(data.images[batch]), data.labels[batch], noise)
        gan.average.multi_avg_fn(average, current, None)  # `update_parameters` waits for the GPU.
        taken.add_(1)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    graph.register_generator_state(random)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(min(WARM_UP, steps)):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(_keeps_tensors_alive: object = step) -> None:
        with torch.cuda.stream(stream):
            graph.replay()

    return replay


def grouped_batches(
    labels: Tensor, steps: int, size: int, per_class: int, random: torch.Generator
) -> Tensor:
    """Indices (steps, size), drawn with replacement. Each run of `per_class` has one label."""
    options, sizes = {"generator": random, "device": labels.device}, labels.bincount()
    classes = labels[torch.randint(len(labels), (steps, size // per_class, 1), **options)]
    within = torch.randint(2**62, (steps, size // per_class, per_class), **options) % sizes[classes]
    return labels.argsort()[(sizes.cumsum(0) - sizes)[classes] + within].flatten(1)
