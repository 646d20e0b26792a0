from collections import Counter

import pytest
import torch
import torch.distributed as dist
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


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.integers(2, 5), st.booleans())
def test_ranks_get_disjoint_shares_of_one_size(pairs, world, drop_last):
    labels = [c for c, count in enumerate(pairs) for _ in range(2 * count)]
    samplers = [
        ClassGroupedSampler(labels, 4, drop_last=drop_last, num_replicas=world, rank=rank)
        for rank in range(world)
    ]
    shares = [list(sampler) for sampler in samplers]  # The global generator is in no common state.
    assert len({tuple(map(len, share)) for share in shares}) == 1
    assert len(shares[0]) == len(samplers[0])
    batches = [batch for share in shares for batch in share]
    assert all(min(Counter(labels[i] for i in batch).values()) >= 2 for batch in batches)
    seen = [i for batch in batches for i in batch]
    if drop_last:
        assert len(seen) == len(set(seen)) > len(labels) - 4 * world
    else:
        assert len(set(seen)) == len(labels) > len(seen) - 2 * world


def test_ranks_come_from_the_process_group_and_epochs_advance(monkeypatch):
    samplers = [ClassGroupedSampler(torch.arange(80) % 10, 8) for _ in range(2)]
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)

    def epoch(rank):
        monkeypatch.setattr(dist, "get_rank", lambda: rank)
        return torch.cat(list(DataLoader(range(80), batch_sampler=samplers[rank]))).tolist()

    first, second = epoch(0) + epoch(1), epoch(0) + epoch(1)
    assert first != second and sorted(first) == sorted(second) == list(range(80))
    samplers[1].set_epoch(1)
    assert epoch(1) == second[40:]
    samplers[1].num_replicas = 1
    assert len(epoch(1)) == 80


@pytest.mark.parametrize("world, rank", [(2, 2), (2, None), (0, 0), (None, 1)])
def test_a_rank_outside_the_group_is_named(world, rank):
    with pytest.raises(ValueError, match=f"got {rank}"):
        len(ClassGroupedSampler([0, 0], 2, num_replicas=world, rank=rank))
