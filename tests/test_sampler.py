from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from modegan import ClassGroupedSampler


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=8),
    st.integers(2, 4),
    st.integers(1, 5),
    st.booleans(),
)
def test_batches(extras, per_class, groups, drop_last):
    labels = [7 - 3 * c for c, extra in enumerate(extras) for _ in range(per_class + extra)]
    labels = torch.tensor(labels)[torch.randperm(len(labels))].tolist()
    sampler = ClassGroupedSampler(labels, per_class * groups, per_class, drop_last=drop_last)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    assert all(len(batch) == per_class * groups for batch in batches[: None if drop_last else -1])
    for batch in batches:
        assert min(Counter(labels[i] for i in set(batch)).values()) >= per_class
    if not drop_last:
        assert {i for batch in batches for i in batch} == set(range(len(labels)))


def test_epochs_differ_and_seeds_repeat():
    labels = torch.arange(400) % 200

    def two_epochs(generator=None):
        sampler = ClassGroupedSampler(labels, 20, generator=generator)
        loader = DataLoader(range(400), batch_sampler=sampler)
        return [torch.cat(list(loader)).tolist() for _ in range(2)]

    first, second = two_epochs(torch.Generator().manual_seed(1))
    assert first != second
    assert two_epochs(torch.Generator().manual_seed(1)) == [first, second]
    torch.manual_seed(2)
    by_global_seed = two_epochs()
    torch.manual_seed(2)
    assert two_epochs() == by_global_seed
