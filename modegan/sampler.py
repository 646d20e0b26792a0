"""Batches in which classes repeat."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Sampler

from modegan.ops import ranks
from modegan.ops.tensors import checked_labels


class ClassGroupedSampler(Sampler[list[int]]):
    """A batch sampler in whose batches every class present has at least `per_class` members.

    Pass it to a `DataLoader` as `batch_sampler`. Each epoch shuffles every class, cuts it into
    groups of `per_class`, and shuffles the groups into batches. It visits every sample: a class's
    last group is filled up with other members of that class.

    With several processes the groups are dealt out to the ranks, as `DistributedSampler` deals
    samples. Each rank gets as many batches, of `batch_size`.

    Args:
        labels: The dataset's labels, any integers, in its order.
        drop_last: Leaves out a last batch that is short.
        generator: Shuffles every epoch. All ranks must seed it alike.
        seed: Without a generator, an epoch is shuffled by seed + epoch. The default is 0 with
            several ranks. With one, each epoch takes a seed from PyTorch's global generator.
        num_replicas, rank: By default, those of the default process group.

    >>> labels = torch.tensor([5, 8, 5, 8])
    >>> sorted(sorted(batch) for batch in ClassGroupedSampler(labels, batch_size=2))
    [[0, 2], [1, 3]]
    """

    seed: int | None = None  # These defaults also serve pickles of 0.2.0.
    num_replicas: int | None = None
    rank: int | None = None
    epoch = 0

    def __init__(
        self,
        labels: Tensor | Sequence[int],
        batch_size: int,
        per_class: int = 2,
        *,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if isinstance(per_class, float) or per_class < 2:
            raise ValueError(f"per_class must be an integer of at least 2, got {per_class}")
        if isinstance(batch_size, float) or batch_size < 1 or batch_size % per_class:
            raise ValueError(
                f"batch_size must be an integer multiple of per_class={per_class}, got {batch_size}"
            )
        labels = torch.as_tensor(labels, device="cpu")
        if labels.dim() == 0 or len(labels) == 0:
            raise ValueError(f"labels must be a non-empty list, got shape {tuple(labels.shape)}")
        self.labels = checked_labels("labels", labels, labels)
        classes, sizes = self.labels.unique(return_counts=True)
        if sizes.min() < per_class:
            rarest = f"class {classes[sizes.argmin()]} has {sizes.min()}"
            raise ValueError(f"every class needs per_class={per_class} samples, but {rarest}")
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, generator
        self.seed, self.num_replicas, self.rank = seed, num_replicas, rank

        # The groups, as places in a list of the samples that is sorted by class.
        padded = (sizes + per_class - 1) // per_class * per_class
        owner = torch.repeat_interleave(padded)
        within = torch.arange(len(owner), device="cpu") - (padded.cumsum(0) - padded)[owner]
        self._groups = ((sizes.cumsum(0) - sizes)[owner] + within % sizes[owner]).view(
            -1, per_class
        )

    def set_epoch(self, epoch: int) -> None:
        """Sets the next pass's epoch, to resume a run. Each pass advances it by itself."""
        self.epoch = epoch

    def _share(self) -> tuple[int, int, int]:
        """The rank, the number of ranks, and how many groups each one gets."""
        # Read at each use, because a sampler may be made before its process group.
        rank, world = (dist.get_rank(), dist.get_world_size()) if ranks.several() else (None, 1)
        world = world if self.num_replicas is None else self.num_replicas
        rank = self.rank if self.rank is not None else 0 if world == 1 else rank
        if rank is None or not 0 <= rank < world:
            raise ValueError(f"rank must be from 0 to below num_replicas={world}, got {rank}")
        return rank, world, (len(self._groups) + (0 if self.drop_last else world - 1)) // world

    def __len__(self) -> int:
        full, rest = divmod(self._share()[2] * self._groups.shape[1], self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        (rank, world, count), generator = self._share(), self.generator
        if generator is None:
            shared = self.seed is not None or world > 1
            seed = (self.seed or 0) + self.epoch if shared else int(torch.randint(2**62, ()))
            generator = torch.Generator().manual_seed(seed)
        self.epoch += 1
        shuffled = torch.randperm(len(self.labels), generator=generator, device="cpu")
        by_class = shuffled[self.labels[shuffled].argsort(stable=True)]
        order = torch.randperm(len(self._groups), generator=generator, device="cpu")
        own = order[(rank + world * torch.arange(count, device="cpu")) % len(order)]
        for batch in by_class[self._groups[own]].flatten().split(self.batch_size)[: len(self)]:
            yield batch.tolist()
