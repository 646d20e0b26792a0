"""The training loop that every model shares, in one process or under torchrun."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.data import Dataset, to_float
from common.gan import GAN, Terms
from modegan import ClassGroupedSampler


class Loop:
    """Each step seeds its own random numbers, so a run resumes, to the bit, from its state alone.

    The ranks share out one batch, with the images and the noise that one process would have had.
    `amp` is the type for mixed precision. `curves` holds (step, value) for each loss term.
    """

    def __init__(
        self,
        gan: GAN,
        data: Dataset,
        seed: int = 0,
        device: torch.device | str = "cpu",
        amp: torch.dtype | None = None,
    ) -> None:
        self.gan, self.data, self.seed, self.amp = gan.to(device), data, seed, amp
        self.device = torch.device(device)
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        if gan.batch_size % (gan.per_class * self.ranks):
            shares = f"{self.ranks} ranks in groups of {gan.per_class}"
            raise SystemExit(f"a batch of {gan.batch_size} cannot be shared by {shares}")
        self.optimizers = [
            torch.optim.Adam(model.parameters(), betas=gan.betas, fused=True)
            for model in (gan.generator, gan.critic)
        ]
        self.scaler = torch.GradScaler(self.device.type, enabled=amp == torch.float16)
        self.generate: Callable[..., Tensor] = gan.generator
        self.criticize: Callable[..., Terms] = gan.critic_loss
        if self.ranks > 1:  # A growing model leaves some of its parameters unused.
            self.generate, self.criticize = (
                DistributedDataParallel(model, find_unused_parameters=True)
                for model in (gan.generator, _Call(gan.critic, gan.critic_loss))
            )
        self.curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
        gan.schedule(0)

    def run(self, steps: int) -> Iterator[int]:
        """Trains until `steps` have been taken in all, and yields the count after each."""
        gan = self.gan
        for batch in islice(self._batches(), max(steps - gan.step, 0)):
            self._reseed(gan.step)
            noise = torch.randn(len(batch), gan.noise).chunk(self.ranks)[self.rank]
            batch = batch.chunk(self.ranks)[self.rank]
            if self.rank:
                self._reseed(gan.step, self.rank)
            real = gan.prepare(to_float(self.data.images[batch].to(self.device)))
            terms = self.step(real, self.data.labels[batch].to(self.device), noise.to(self.device))
            gan.average.update_parameters(gan.generator)
            gan.schedule(gan.step + 1)
            for name, value in zip(terms, torch.stack([*terms.values()]).tolist(), strict=True):
                self.curves[name].append((gan.step, value))
            yield gan.step

    def step(self, real: Tensor, labels: Tensor, noise: Tensor) -> Terms:
        """Updates the critic, then the generator."""
        gan = self.gan
        precision = torch.autocast(self.device.type, self.amp) if self.amp else nullcontext()
        with precision:
            fake = self.generate(noise, labels).float()
            critic_terms = self.criticize(real.detach(), fake.detach(), labels)
        self._descend(1, critic_terms)
        gan.critic.requires_grad_(False)
        with precision:
            generator_terms = gan.generator_loss(real, fake, labels, noise)
        self._descend(0, generator_terms)
        gan.critic.requires_grad_(True)
        self.scaler.update()
        return {name: value.detach() for name, value in (critic_terms | generator_terms).items()}

    def _descend(self, player: int, terms: Terms) -> None:
        optimizer = self.optimizers[player]
        optimizer.param_groups[0]["lr"] = self.gan.rates[player]
        optimizer.zero_grad()
        self.scaler.scale(sum(terms.values())).backward()
        self.scaler.step(optimizer)

    def _batches(self) -> Iterator[Tensor]:
        gan, random = self.gan, torch.Generator()
        size = len(self.data.labels)
        labels = self.data.labels.repeat(-(-gan.batch_size // size))  # A tiny set fills a batch.
        sampler = ClassGroupedSampler(
            labels, gan.batch_size, gan.per_class, drop_last=True, generator=random, num_replicas=1
        )
        first, done = divmod(gan.step, len(sampler))
        for epoch in count(first):
            random.manual_seed(_mix(self.seed, 0, epoch))
            for batch in islice(sampler, done if epoch == first else 0, None):
                yield torch.tensor(batch) % size

    def _reseed(self, *keys: int) -> None:
        seed = _mix(self.seed, 1, *keys)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.gan.step,
            "model": self.gan.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
            "curves": dict(self.curves),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.gan.load_state_dict(state["model"])
        self.gan.schedule(state["step"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.curves = defaultdict(list, state["curves"])


class _Call(nn.Module):
    """Shows DDP one forward pass, however often the loss and its penalties call the critic."""

    def __init__(self, critic: nn.Module, loss: Callable[..., Terms]) -> None:
        super().__init__()
        self.critic, self.forward = critic, loss


def _mix(*keys: int) -> int:
    return int(np.random.SeedSequence([key % 2**32 for key in keys]).generate_state(1)[0])
