"""What can still be done with a fused model: copying, pickling, compiling and changing it."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from fusing import (
    UP,
    Block,
    assert_same,
    checked_fuse,
    conv,
    results,
    up,
    upsamplings,
    write,
)
from torch import nn
from torch.nn.utils import parametrizations

from modegan import PixelNorm, fuse


def test_a_parametrization_can_be_removed_afterwards():
    model = nn.Sequential(up(), parametrizations.weight_norm(conv()))
    _, twin = checked_fuse(model)
    for m in (model, twin):
        nn.utils.parametrize.remove_parametrizations(m[1], "weight")
    assert_same(model, twin)


def test_initialisers_still_find_the_convolution():
    def initialise(module):
        if type(module).__name__.startswith("Conv"):
            nn.init.ones_(module.weight)

    model = nn.Sequential(up(), conv())
    fuse(model)
    assert model.apply(initialise)[1].weight.eq(1).all()


def test_a_convolution_that_is_held_outside_keeps_its_meaning():
    outside = conv()
    fuse(nn.Sequential(up(), outside))
    assert outside(torch.randn(1, 2, 4, 4)).shape == (1, 2, 4, 4)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "again",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
)
def test_a_fused_model_copies_pickles_and_compiles(again, tmp_path):
    shared = write(tmp_path, "return self.b(self.up(self.a(self.up(x))))")
    model = nn.Sequential(Block(), shared, up(), conv(), nn.LeakyReLU(0.2), PixelNorm())
    report, twin = checked_fuse(model)
    assert len(report.changed) == 6
    torch.testing.assert_close(results(again(model)), results(twin))
    assert isinstance(model[0], Block) and upsamplings(saved_and_loaded(model)) == 0


@pytest.mark.parametrize(
    "change, args",
    [
        (lambda block: setattr(block, "scale", 3), ()),
        (lambda block: setattr(block, "convolve", False), ()),
        (lambda block: setattr(block, "conv", nn.Tanh()), ()),
        (lambda block: None, ((5, 7),)),
    ],
)
def test_a_changed_setting_undoes_the_fusion(change, args):
    model = Block()
    _, twin = checked_fuse(model)
    untouched = copy.deepcopy(model)
    change(model), change(twin)
    with pytest.warns(UserWarning, match="Block.forward runs unfused"):
        assert_same(model, twin, *args)
    assert_same(saved_and_loaded(model), twin)
    assert upsamplings(untouched) == 0


def test_a_pickle_outlives_an_edit_of_its_class(tmp_path):
    model = write(tmp_path, f"return self.a({UP})", "edited")
    checked_fuse(model)
    stored = pickle.dumps(model)
    twin = write(tmp_path, f"return self.a({UP} + 1)", "edited").double()
    twin.load_state_dict(model.state_dict())
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_same(pickle.loads(stored), twin)


def test_a_model_that_version_0_1_pickled_still_opens(tmp_path):
    """The stored model is this one and a `ConvTranspose2d`, after both kinds of surgery."""
    write(tmp_path, f"return self.a({UP} if self.flag else x) + self.main(x)", "stored_model")
    model, x, y = torch.load(Path(__file__).parent / "stored/surgery-0.1.pt", weights_only=False)
    torch.testing.assert_close(model(x), y)
    assert upsamplings(model) == 0


def test_a_model_that_has_grown_is_fused_again(tmp_path):
    model = write(tmp_path, f"x = self.a({UP})\nfor block in self.main: x = block(x)\nreturn x")
    report, twin = checked_fuse(model)
    grown = nn.Sequential(up(), conv()).double()
    model.main.append(grown), twin.main.append(copy.deepcopy(grown))
    assert len(report.changed) == 2 and len(fuse(model).changed) == 1
    assert_same(model, twin)
