"""The quickstart, its data and its scores, and the benchmark's peers."""

import gzip
import platform
import sys

import numpy as np
import pytest
import quickstart
import run
import torch
from common import data, report
from PIL import Image


def write_idx(folder, pack):
    arrays = {
        "images-idx3": np.arange(16 * 28 * 28).reshape(16, 28, 28),
        "labels-idx1": np.arange(16) % 2 * 5,
    }
    for name, array in arrays.items():
        raw = (
            np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            + array.astype("u1").tobytes()
        )
        path = folder / f"train-{name}-ubyte{'.gz' * pack}"
        path.write_bytes(gzip.compress(raw) if pack else raw)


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


@pytest.mark.parametrize("step", run.STEPS)
def test_the_benchmark_runs_and_its_peers_compute_the_same(step, tmp_path, monkeypatch, capsys):
    options = f"--only tiny --step {step} --rounds 2 --seconds 0 --out {tmp_path}"
    monkeypatch.setattr(sys, "argv", ["run", *options.split()])
    monkeypatch.setattr(run, "take_turns", lambda steps, *_: dict.fromkeys(steps, (1.0, 1.0)))
    monkeypatch.setattr(run.machine, "describe", lambda *_: {"flops": 1, "bandwidth": 1})
    run.main()  # It exits if a contender disagrees.
    assert capsys.readouterr().out.count(", tiny | 1.00x (1.00x)") == 8


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads Linux's own accounts")
def test_the_benchmark_counts_memory_at_its_peak():
    def allocate():
        torch.ones(50_000_000)
        return torch.ones(10_000_000), torch.ones(20_000_000)

    assert run.machine.peak_bytes(allocate, torch.device("cpu")) == pytest.approx(2e8, rel=0.1)
