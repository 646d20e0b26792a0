"""The quickstart, its data and its scores."""

import runpy
import sys

import pytest
import quickstart
import torch
from common import data, report
from idx_files import write_idx
from PIL import Image


def write_images(root, count):
    for name in ("cats", "狗 dogs"):
        (root / name).mkdir()
        for i in range(count):
            Image.effect_noise((40, 33 + i), 50).save(root / name / f"{i}.png")


@pytest.mark.parametrize("kind", ["plaids", "folders", "idx", "gzip"])
def test_quickstart_runs(kind, tmp_path, monkeypatch, capsys):
    if kind == "folders":
        write_images(tmp_path, 5)
    elif kind != "plaids":
        write_idx(tmp_path, kind == "gzip")
    options = [] if kind == "plaids" else ["--data", str(tmp_path)]
    monkeypatch.setattr(
        sys, "argv", ["quickstart", "--steps", "3", "--out", str(tmp_path / "out"), *options]
    )
    quickstart.main()
    rows = [line for line in capsys.readouterr().out.splitlines() if "MMMLoss" in line]
    assert len(rows) == 2 and "nan" not in "".join(rows)
    with Image.open(tmp_path / "out" / "samples.png") as picture:
        assert picture.width > 3 * 2 * 32


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.heavy
def test_the_loss_brings_back_modes(one_thread):
    found = []
    for weight in 0, 2:
        torch.manual_seed(0)
        found.append(quickstart.found_modes(quickstart.learn_points(weight, 1200, "cpu")).sum())
    assert found[1] >= found[0] + 5


def test_the_loss_makes_the_generator_use_its_noise(one_thread):
    plaids, diversity = data.plaids(32, 2), []
    real = data.to_float(plaids.images).chunk(6)
    for weight in 0, 2:
        torch.manual_seed(0)
        diversity.append(
            report.diversity(real, quickstart.learn_images(plaids, weight, 100, "cpu"))
        )
    assert diversity[0] < 0.4 and diversity[1] > 0.7


@pytest.mark.parametrize("missing", ["PIL", "matplotlib"])
def test_a_missing_package_is_named_before_the_data_is_read(missing, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, "common")
    monkeypatch.setattr(sys, "argv", ["quickstart", "--data", "nowhere"])
    with pytest.raises(SystemExit, match=rf'needs {missing}: pip install "\.\[dev\]"'):
        runpy.run_path(quickstart.__file__, run_name="__main__")


def test_bad_data_is_named(tmp_path):
    with pytest.raises(SystemExit, match="missing is not a folder"):
        data.load(tmp_path / "missing", 32)
    with pytest.raises(SystemExit, match="no subfolder with images"):
        data.load(tmp_path, 32)
    write_images(tmp_path, 2)
    with pytest.raises(SystemExit, match="class 'cats' has 2 images"):
        data.load(tmp_path, 32, least=4)
    (tmp_path / "cats" / "broken.jpg").write_text("not an image")
    with pytest.raises(SystemExit, match=r"broken\.jpg"):
        data.load(tmp_path, 32)


def test_scores_by_hand():
    real = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    fake = torch.tensor([[0.4], [0.4], [4.0]])
    assert report.diversity([real], [real / 4]) == pytest.approx(0.25)
    assert report.coverage([real], [fake], k=1) == 0.5
    assert report.modes_found(real[None], [fake]) == 1
