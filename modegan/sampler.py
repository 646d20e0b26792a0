"""Batches in which classes repeat."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.data import Sampler

from modegan.ops.tensors import checked_labels


class ClassGroupedSampler(Sampler[list[int]]):
    """A batch sampler in whose batches every class present has at least `per_class` members.

    Pass it to a `DataLoader` as `batch_sampler`. Each epoch shuffles every class, cuts it into
    groups of `per_class`, and shuffles the groups into batches. It visits every sample: a class's
    last group is filled up with other members of that class.

    Args:
        labels: The dataset's labels, any integers, in its order.
        drop_last: Leaves out a last batch that is short.
        generator: By default each epoch takes a seed from PyTorch's global generator.

    >>> labels = torch.tensor([5, 8, 5, 8])
    >>> sorted(sorted(batch) for batch in ClassGroupedSampler(labels, batch_size=2))
    [[0, 2], [1, 3]]
    """

    def __init__(
        self,
        labels: Tensor | Sequence[int],
        batch_size: int,
        per_class: int = 2,
        *,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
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

        # The groups, as places in a list of the samples that is sorted by class.
        padded = (sizes + per_class - 1) // per_class * per_class
        owner = torch.repeat_interleave(padded)
        within = torch.arange(len(owner), device="cpu") - (padded.cumsum(0) - padded)[owner]
        self._groups = ((sizes.cumsum(0) - sizes)[owner] + within % sizes[owner]).view(
            -1, per_class
        )

    def __len__(self) -> int:
        full, rest = divmod(self._groups.numel(), self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        generator = self.generator or torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        shuffled = torch.randperm(len(self.labels), generator=generator, device="cpu")
        by_class = shuffled[self.labels[shuffled].argsort(stable=True)]
        order = torch.randperm(len(self._groups), generator=generator, device="cpu")
        for batch in by_class[self._groups[order]].flatten().split(self.batch_size)[: len(self)]:
            yield batch.tolist()
