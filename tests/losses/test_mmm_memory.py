"""MMMLoss over many calls: what only its memory can see, and how that memory is kept."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from samples import photos, points, value_and_gradient
from torch import nn
from torch.testing import assert_close

from modegan import MMMLoss

pytestmark = pytest.mark.filterwarnings("error")


def watch(step, calls=200):
    """Calls step(loss) for the fakes and a function of them. Returns the late gradients' norm."""
    loss = MMMLoss()
    norms = [value_and_gradient(*step(loss))[1].norm() for _ in range(calls)]
    return loss.parts, torch.stack(norms[calls // 2 :]).mean()


def any_of(modes, n=256):
    modes = torch.as_tensor(modes)
    return modes[torch.randint(len(modes), (n,))]


def grid(fake):
    return watch(lambda loss: (partial(loss, real=points(any_of(range(25)))), fake()))[0]


@pytest.mark.parametrize("n", [4, 32])
def test_a_perfect_generator_gets_almost_no_gradient(n):
    (parts, perfect), (_, halved) = (
        watch(lambda loss, s=s: (partial(loss, real=photos(n)), s * photos(n))) for s in (1, 0.5)
    )
    assert sum(parts.values()) < 0.02
    assert perfect < 0.05 * halved


def test_the_parts_tell_the_kinds_of_collapse_apart():
    assert sum(grid(lambda: points(any_of(range(25)))).values()) < 0.01
    # These have the data's mean, and at least its spread.
    lost = grid(lambda: points(any_of([0, 4, 20, 24, 12])))
    assert lost["modes"] > 0.6 and lost["spread"] == lost["strays"] == 0
    assert grid(lambda: points(any_of([*range(12), *range(13, 25)])))["modes"] > 0.01
    blurred = grid(lambda: points(any_of(range(25))) + 0.3 * torch.randn(256, 2))
    assert max(blurred, key=blurred.get) == "strays"
    stuck = grid(lambda: points(any_of([12])))
    assert max(stuck, key=stuck.get) == "spread"


def classes(fake_modes, fake_labels=range(5), pass_labels=True):
    """Class c has the five modes of row c."""

    def step(loss):
        modes, labels = any_of(range(25), 64), any_of(fake_labels, 64)
        own = {"real_labels": modes // 5} if pass_labels else {}
        return partial(loss, labels=labels, real=points(modes), **own), points(fake_modes(labels))

    return watch(step)[0]


def test_modes_are_counted_within_classes():
    def right(labels):
        return 5 * labels + any_of(range(5), 64)

    assert sum(classes(right).values()) < 0.01
    assert sum(classes(right, fake_labels=[0, 0, 0, 1, 2]).values()) < 0.01  # In other shares.
    assert classes(lambda labels: right(4 - labels))["modes"] > 0.6  # The same pool of modes.
    assert sum(classes(right, pass_labels=False).values()) < 0.01  # Labels drawn apart from real's.


def test_labels_that_are_those_of_real_too_are_used():
    means, labels = 0.3 * photos(8), torch.arange(16) % 8

    def step(loss):
        return partial(loss, labels=labels, real=means[labels] + photos(16)), means[labels]

    assert watch(step, 500)[0]["spread"] > 4.2  # As one condition, they would read about 3.


def test_bins_follow_data_that_arrives_sorted():
    loss = MMMLoss()
    for modes, calls in ([0, 1], 100), (range(25), 400):
        for _ in range(calls):
            loss(points(any_of([0, 1], 64)), real=points(any_of(modes, 64)))
    assert torch.cdist(points(torch.arange(25)), loss.memory.centres).amin(1).max() < 1.5
    assert loss.parts["modes"] > 0.8


def test_paired_draws_with_the_datas_spread_are_left_alone():
    def step(spread, loss):
        content = photos(1)
        draws = torch.stack([content + spread * photos(1) for _ in range(2)])
        return lambda x: loss(list(x), real=content + 0.3 * photos(1)), draws

    (parts, perfect), (low, halved), (high, _) = (watch(partial(step, s)) for s in (0.3, 0.15, 2))
    assert parts["spread"] < 0.01 and perfect < 0.05 * halved
    assert low["spread"] > 0.3 and high["spread"] > 0.1


def trained(calls=70):
    loss = MMMLoss()
    for _ in range(calls):
        call(loss)
    return loss


def call(loss, n=16):
    labels = torch.arange(n) % 4
    return value_and_gradient(
        partial(loss, labels=labels, real=photos(n), real_labels=labels), photos(n).double() / 2
    )


def seeded_call(loss):
    torch.manual_seed(1)
    return call(loss)


def test_it_resumes_to_the_bit():
    loss, loaded = trained(), trained(3)
    loaded.load_state_dict(loss.state_dict())
    others = loaded, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))
    want = seeded_call(loss)
    assert_close(want[0].detach(), sum(loss.parts.values()))
    assert want[0] != seeded_call(MMMLoss())[0]
    for other in others:
        assert_close(seeded_call(other), want, rtol=0, atol=0)


def test_a_parents_state_dict_from_before_the_memory_loads_strictly():
    parent = nn.ModuleDict({"layer": nn.Linear(1, 1), "mmm": trained(2)})
    parent.load_state_dict({"layer.weight": torch.ones(1, 1), "layer.bias": torch.ones(1)})
    assert_close(seeded_call(parent.mmm), seeded_call(MMMLoss()))


def test_a_module_pickled_by_0_2_0_loads():
    loss = torch.load(Path(__file__).parents[1] / "stored/mmm-0.2.pt", weights_only=False)
    assert_close(seeded_call(loss), seeded_call(MMMLoss(reduction="sum", eps=0.1, alignment=0.5)))


def test_a_memory_stored_with_other_running_means_keeps_its_bins():
    loss = torch.load(Path(__file__).parents[1] / "stored/mmm-memory.pt", weights_only=False)
    (loaded := MMMLoss()).load_state_dict(loss.state_dict())
    assert_close(loaded.state_dict(), loss.state_dict(), rtol=0, atol=0)
    masses = loss.memory.masses.clone()
    assert loaded(points(any_of([0], 64)), real=points(any_of(range(25), 64))) > 3
    assert loaded.memory.masses.sum() > masses.sum() > 1000


def test_it_follows_to_but_is_not_rounded():
    loss = trained(3)
    before = copy.deepcopy(loss.state_dict())
    assert_close(loss.half().state_dict(), before, rtol=0, atol=0)
    assert before and all(x.is_meta for x in loss.to("meta").state_dict().values())


@pytest.mark.parametrize("how", ["eval", "nan", "inf"])
def test_it_does_not_move_in_eval_mode_or_on_a_batch_that_overflowed(how):
    loss, fake, labels = trained(), photos(16).double(), torch.arange(16) % 4
    before = copy.deepcopy(loss.state_dict())
    if how == "eval":
        assert_close(seeded_call(loss.eval()), seeded_call(MMMLoss().eval()))
    else:
        fake[3, 1, 2, 2] = float(how)
        assert not loss(fake, labels, real=photos(16), real_labels=labels).isfinite()
    assert_close(loss.state_dict(), before, rtol=0, atol=0)


def test_training_goes_on_through_any_batch():
    loss = MMMLoss()
    with torch.inference_mode():
        loss(photos(16), real=photos(16))
    for n in 16, 1, 3, 16:  # In the short ones no label repeats.
        value, gradient = call(loss, n)
        assert value.isfinite() and gradient.isfinite().all()
    for side in 8, 4:  # As in progressive growing.
        fake, real = photos(32)[..., :side, :side].chunk(2)
        assert loss(fake / 9, real=real) > 0


def test_two_calls_before_one_backward_pass():
    loss, fake = trained(), (photos(16) / 2).requires_grad_()
    (loss(fake, real=photos(16)) + loss(fake, real=photos(16))).backward()
    assert fake.grad.any()


def test_it_compiles_whole():
    torch.compiler.reset()
    eager, compiled = MMMLoss(), torch.compile(MMMLoss(), fullgraph=True, backend="aot_eager")
    for _ in range(3):
        assert_close(seeded_call(compiled), seeded_call(eager))
    assert_close(compiled.memory.state_dict(), eager.memory.state_dict())


@pytest.mark.parametrize("paired", [False, True])
def test_no_value_is_read_on_the_host(paired):
    """Meta tensors have no values, so any read would raise."""
    loss = MMMLoss()
    with torch.device("meta"):
        fake, labels = torch.empty(2, 8, 3, 32, 32, requires_grad=True), torch.arange(8)
        for _ in range(2):
            arguments = [list(fake)] if paired else [fake[0], labels]
            loss(*arguments, real=torch.empty(8, 3, 32, 32)).backward()
    assert fake.grad.shape == fake.shape
