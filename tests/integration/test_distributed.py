"""Two gloo ranks against one process that holds both of their batches."""

import copy
from argparse import Namespace

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from common import data
from common.loop import Loop
from papers.pgcgan import PGCGAN
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from modegan import ConditionalBatchNorm2d, MinibatchStdDev, MMMLoss, r1_penalty

# In the first four samples, which one rank may hold, no label repeats.
LABELS = torch.tensor([2, 0, 1, 3, 0, 2, 2, 1, 3, 0])


class Model(nn.Module):
    """A convolution, whose gradient goes through the part under test."""

    def __init__(self, case, across_ranks):
        super().__init__()
        self.case, self.conv = case, nn.Conv2d(3, 3, 1)
        options = {"across_ranks": across_ranks}
        if case.startswith("norm"):
            momentum = None if "cumulative" in case else 0.1
            self.part = ConditionalBatchNorm2d(3, 4, momentum=momentum, **options)
            nn.init.normal_(self.part.weight)
        elif case.startswith("stddev"):
            self.part = MinibatchStdDev(3, **options)
        else:
            form = "printed" if "printed" in case else "spectral"
            self.part = MMMLoss(form, "none" if "each" in case else "mean", **options)

    def forward(self, x, real, labels):
        """Returns the output, and a loss that sums over samples, or that is the whole batch's."""
        if "last" in self.case:
            x = x.contiguous(memory_format=torch.channels_last)
        h = self.conv(x.requires_grad_())
        if "draws" in self.case:
            y = self.part(
                [[h, h[..., ::2]], [h.sin(), h[..., 1::2]]], labels, real=[real, real[..., ::2]]
            )
        elif self.case.startswith("mmm"):
            y = self.part(h, labels, real=real)
        else:
            y = self.part(h, None if "groups" in self.case else labels)
            scores = y.sin().flatten(1).sum(1)
            return y, scores.sum() + len(x) * r1_penalty(scores, x)
        return y, y.square().sum()


CASES = [
    *("stddev", "stddev in groups", "stddev, channels last", "norm", "norm, cumulative"),
    *("mmm", "mmm on draws", "mmm for each", "mmm, printed"),
]
CUTS = [4, 5, 0]  # The number of samples on the first rank.


def differentiate(case, cut=None, rank=None):
    torch.manual_seed(0)
    model = Model(case, across_ranks=True).double()
    x, real = torch.randn(2, 10, 3, 4, 4, dtype=torch.float64)
    batch = x, 2 * real, LABELS
    if rank is None:
        y, loss = model(*batch)
    else:
        parallel = DistributedDataParallel(model)
        y, loss = parallel(*(t.tensor_split([cut])[rank].clone() for t in batch))
        loss = loss * (1 if case.startswith("mmm") else 2)  # DDP averages.
    loss.backward()
    return y.detach(), [p.grad for p in model.parameters()], model.state_dict()


def grow():
    """Six steps of the shared loop, which end in the middle of a fade."""
    torch.manual_seed(0)
    options = Namespace(variant="class-stddev", phase=4, rate=0.001, size=16, width=2)
    gan = PGCGAN(6, 3, options)
    list(Loop(gan, data.plaids(16, 1)).run(6))
    return gan.state_dict()


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    results = {(case, cut): differentiate(case, cut, rank) for case in CASES for cut in CUTS}
    results["loop"] = grow()
    if rank == 0:  # In eval mode a layer waits for no other rank.
        x = torch.randn(10, 3, 2, 2)
        for layer in Model("norm", True).part, Model("stddev", True).part:
            results["eval", type(layer)] = layer.eval()(x, LABELS).shape
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    mp.spawn(work, (folder,), 2)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_equal_one_process(case, cut, ranks):
    y, grads, state = differentiate(case)
    assert grads[0].abs().max() > 1e-3
    for rank, results in enumerate(ranks):
        own = y if case.startswith("mmm") else y.tensor_split([cut])[rank]
        torch.testing.assert_close(results[case, cut], (own, grads, state))


def test_eval_mode_stays_on_its_rank(ranks):
    assert ranks[0]["eval", ConditionalBatchNorm2d] == (10, 3, 2, 2)
    assert ranks[0]["eval", MinibatchStdDev] == (10, 4, 2, 2)


def test_the_loop_on_two_ranks_equals_one_process(ranks):
    torch.testing.assert_close(ranks[0]["loop"], ranks[1]["loop"], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0]["loop"], grow())


def test_conditional_norm_converts_to_sync_batch_norm():
    layer, x = Model("norm", False).part, torch.randn(10, 3, 4, 4)
    layer(x, LABELS)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(layer))
    assert isinstance(synced.norm, nn.SyncBatchNorm)
    torch.testing.assert_close(synced(x, LABELS), layer(x, LABELS))
    torch.testing.assert_close(synced.state_dict(), layer.state_dict())
