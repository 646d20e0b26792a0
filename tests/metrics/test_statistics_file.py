"""Saved statistics: modegan's, and the mu and sigma of other packages."""

from pathlib import Path

import numpy as np
import pytest
from tiny_images import corner, filled, images
from torch import nn

from modegan.metrics import Evaluator, statistics_file

FIXTURE = Path(__file__).parents[1] / "stored" / "statistics-1.npz"


def stored_pictures(path):
    return len(statistics_file.load(path)[1].pictures)


@pytest.mark.parametrize("pictures", [False, True])
def test_saved_statistics(pictures, tmp_path):
    filled().save_real(tmp_path / "real.npz", pictures=pictures)
    assert stored_pictures(tmp_path / "real.npz") == 90 * pictures
    evaluator = Evaluator(corner)
    evaluator.load_real(tmp_path / "real.npz")
    evaluator.reset()
    evaluator.update(images(90, 2), False, [0, 1, 2] * 30)
    assert evaluator.compute() == filled().compute()
    with pytest.raises(ValueError, match="take no more images"):
        evaluator.update(images(2, 0), True)


def test_statistics_of_version_1_still_open():
    evaluator = Evaluator(corner)
    evaluator.load_real(FIXTURE)
    evaluator.update(images(90, 2), False, [0, 1, 2] * 30)
    assert evaluator.compute() == filled(images(30, 1)).compute()
    assert stored_pictures(FIXTURE) == 30


def test_mismatched_or_damaged_statistics_raise(tmp_path, monkeypatch):
    path = tmp_path / "real.npz"
    filled(features=nn.Conv2d(3, 4, 8)).save_real(path)
    with pytest.raises(ValueError, match=r"made with callable Conv2d .* not with pixels"):
        Evaluator("pixels").load_real(path)
    with pytest.raises(ValueError, match="other weights"):
        Evaluator(nn.Conv2d(3, 4, 8)).load_real(path)
    monkeypatch.setattr(statistics_file, "VERSION", 0)
    with pytest.raises(OSError, match="version 1 needs a newer modegan"):
        Evaluator("pixels").load_real(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OSError, match=r"cannot read .*real.npz"):
        Evaluator("pixels").load_real(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(file, **_):
        file.write(b"half")
        raise OSError("no space")

    (tmp_path / "real.npz").write_text("old")
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match=r"cannot write .*real.npz: no space"):
        filled().save_real(tmp_path / "real.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_mu_and_sigma_give_fid_and_real_images_the_rest(tmp_path):
    rows = corner(images(90, 1)).flatten(1).numpy() / 255
    np.savez_compressed(tmp_path / "fid.npz", mu=rows.mean(0), sigma=np.cov(rows, rowvar=False))
    evaluator, expected = Evaluator(corner), filled().compute()["scores"]["fid"]
    evaluator.load_real(tmp_path / "fid.npz")
    evaluator.update(images(90, 2), False, [0, 1, 2] * 30)
    alone = evaluator.report(tmp_path / "page.html")
    assert alone["scores"]["fid"] == pytest.approx(expected, rel=1e-5)
    assert alone["findings"] is None and not alone["floor"] and "prdc" in alone["skipped"]

    evaluator.update(images(90, 1)[:30], True, [0, 1, 2] * 10)
    both, part = evaluator.compute(), filled(images(90, 1)[:30]).compute()
    assert both["scores"] == part["scores"] | {"fid": alone["scores"]["fid"]}
    assert "fid" not in both["floor"] and "coverage" in both["floor"]
    evaluator.save_real(tmp_path / "both.npz")
    again = Evaluator(corner)
    again.load_real(tmp_path / "both.npz")
    again.update(images(90, 2), False, [0, 1, 2] * 30)
    assert again.compute() == both


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"mu": np.zeros(3), "sigma": np.eye(4)}, r"got \(3,\) and \(4, 4\)"),
        ({"mu": np.full(12, np.nan), "sigma": np.eye(12)}, "must be finite"),
        ({"mu": np.zeros(3), "sigma": np.eye(3)}, "has 3 features, but earlier ones gave 12"),
        ({"mean": np.zeros(3)}, r"neither .* \['mean'\]"),
    ],
)
def test_bad_moments_are_named(arrays, message, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises((OSError, ValueError), match=message):
        filled().load_real(tmp_path / "bad.npz")
