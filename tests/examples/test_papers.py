"""The four papers' models, and the loop that they share."""

import json
import os
import signal
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from common import checkpoint, data, training
from common.loop import Loop
from common.monitor import Monitor
from papers import fabric_dcgan, mmmgan, pgcgan, sample, ss_sagan
from PIL import Image

STORED = Path(__file__).parents[1] / "stored"
SMALL = "--width 2 --size 16 --scored 8 --keep 8 6"
GROWING = f"{SMALL} --phase 4"


@pytest.fixture
def train(monkeypatch, tmp_path):
    def train(model, options, out="run"):
        argv = ["train", "--device", "cpu", "--out", str(tmp_path / out), *options.split()]
        monkeypatch.setattr(sys, "argv", argv)
        training.main(model, "", 2)
        return checkpoint.load(tmp_path / out / "checkpoint.pt")

    return train


def assert_same_bits(a, b):
    assert a["step"] == b["step"] and a["curves"] == b["curves"] and a["scaler"] == b["scaler"]
    tensors = [(x["model"], [o["state"] for o in x["optimizers"]]) for x in (a, b)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (mmmgan.MMMGAN, f"{SMALL} --draws 4 --amp float16"),
        (pgcgan.PGCGAN, f"{SMALL} --phase 2 --amp bfloat16"),
        (fabric_dcgan.FabricDCGAN, f"{SMALL} --size 32"),
        (ss_sagan.SSSAGAN, SMALL),
    ],
)
def test_a_run_resumes_to_the_same_bits(model, options, train, tmp_path, capsys):
    whole = train(model, f"{options} --steps 5", "whole")
    part = train(model, f"{options} --steps 2")
    assert_same_bits(train(model, f"{options} --steps 5"), whole)
    for network in "generator", "critic":
        keys = [key for key in part["model"] if key.startswith(network)]
        assert not all(torch.equal(part["model"][key], whole["model"][key]) for key in keys)
    assert "nan" not in capsys.readouterr().out
    rows = json.loads((tmp_path / "run" / "scores.json").read_text())
    assert [row["step"] for row in rows] == [2, 5]
    assert {"fid", "ndb", "jsd"} <= rows[-1]["classes"]["green"].keys()
    for name in "curves.png", "grids/000005.png":
        with Image.open(tmp_path / "run" / name) as picture:
            picture.verify()


@pytest.mark.parametrize(
    ("model", "options", "terms"),
    [
        (mmmgan.MMMGAN, {"loss": "none"}, 2),
        (mmmgan.MMMGAN, {"loss": "mode-seeking"}, 3),
        (mmmgan.MMMGAN, {"loss": "printed"}, 3),
        (pgcgan.PGCGAN, {"variant": "plain-stddev"}, 4),
        (pgcgan.PGCGAN, {"variant": "unconditional"}, 4),
        (fabric_dcgan.FabricDCGAN, {"upsample": "bilinear"}, 2),
        (fabric_dcgan.FabricDCGAN, {"upsample": "transposed"}, 2),
        (ss_sagan.SSSAGAN, {"baseline": True}, 2),
    ],
)
def test_the_rivals_train(model, options, terms):
    common = {"size": 32, "width": 2, "weight": None, "draws": 2, "phase": 1, "rate": 0.001}
    common |= {"condition": 8, "noise": 4}
    loop = Loop(model(6, 3, Namespace(**common, **options)), data.plaids(32, 1))
    assert list(loop.run(2)) == [1, 2]
    values = torch.tensor(list(loop.curves.values()))
    assert values.shape == (terms, 2, 2) and values.isfinite().all()


def test_a_kill_in_the_middle_of_a_fade_loses_nothing(train, tmp_path):
    options, path = f"{SMALL} --phase 20 --every 22", tmp_path / "run" / "checkpoint.pt"
    command = [sys.executable, pgcgan.__file__, "--device", "cpu", "--out", path.parent]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen([*command, *options.split()], env=os.environ | threads) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    killed_at = checkpoint.load(path)["step"]
    assert killed_at == 22
    resumed, whole = (train(pgcgan.PGCGAN, f"{options} --steps 26", out) for out in ("run", "all"))
    assert_same_bits(resumed, whole)


def test_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    options = [*SMALL.split(), "--steps", "2", "--device", "cpu", "--out", tmp_path]
    subprocess.run([*torchrun, *local, ss_sagan.__file__, *options], check=True, timeout=300)
    assert checkpoint.load(tmp_path / "checkpoint.pt")["step"] == 2


def test_a_checkpoint_is_never_replaced_by_a_worse_file(train, tmp_path):
    state, path = train(mmmgan.MMMGAN, SMALL), tmp_path / "run" / "checkpoint.pt"
    before = path.read_bytes()
    with pytest.raises(SystemExit, match="loss = 'mmm', not 'none'"):
        train(mmmgan.MMMGAN, f"{SMALL} --loss none")
    with pytest.raises(SystemExit, match="images = '14 with checksum"):
        train(mmmgan.MMMGAN, f"{SMALL} --keep 8 7")
    with pytest.raises(ZeroDivisionError):
        checkpoint.write(path, lambda file: file.write(b"half") / 0)
    state["model"]["critic.scores.bias"][0] = torch.nan
    with pytest.raises(SystemExit, match="not finite at step 2"):
        checkpoint.save(path, {}, state)
    assert path.read_bytes() == before
    path.write_bytes(before[:1000])
    with pytest.raises(SystemExit, match=r"cannot read the checkpoint .*checkpoint\.pt"):
        train(mmmgan.MMMGAN, SMALL)


def test_sampling_by_class_from_a_stored_checkpoint(monkeypatch, tmp_path):
    argv = [STORED / "checkpoint-1.pt", "--classes", "green", "--count", "3", "--out", tmp_path]
    monkeypatch.setattr(sys, "argv", ["sample", *map(str, argv)])
    sample.main()
    assert [path.parent.name for path in tmp_path.rglob("*.png")] == ["green"] * 3
    with Image.open(tmp_path / "green" / "000002.png") as picture:
        assert picture.size == (8, 8)  # It was saved while the second size faded in.
    with pytest.raises(SystemExit):
        sample.main()  # It does not mix its images with others.


def test_a_stored_checkpoint_resumes():
    """The file is from step 6. Its training is continued as a new run's would be."""
    state = checkpoint.load(STORED / "checkpoint-1.pt")
    loops = []
    for stored in True, False:
        torch.manual_seed(0)
        gan = training.build(pgcgan.PGCGAN, state["settings"])
        loops.append(Loop(gan, data.load(None, 16, keep=[8, 6])))
        if stored:
            loops[-1].load_state_dict(state)
            torch.testing.assert_close(gan.state_dict(), state["model"], rtol=0, atol=0)
        assert len(list(loops[-1].run(8))) == (2 if stored else 8)
    curves = [torch.tensor(list(loop.curves.values())) for loop in loops]
    torch.testing.assert_close(*curves, rtol=1e-3, atol=1e-3)  # Another processor made the file.


def test_an_mmmgan_from_before_its_wide_condition_resumes(train, tmp_path):
    options, path = f"{SMALL} --condition 0 --noise 100", tmp_path / "run" / "checkpoint.pt"
    state = train(mmmgan.MMMGAN, options)
    for name in "condition", "noise", "names", "held_out", "tiles":
        del state["settings"][name]
    torch.save(state, path)
    with pytest.raises(SystemExit, match="noise = 100, not 32"):
        train(mmmgan.MMMGAN, SMALL)
    assert train(mmmgan.MMMGAN, f"{options} --steps 3")["step"] == 3


def test_held_out_tiles_share_no_photograph_with_the_training_set(tmp_path):
    """Each photograph has one grey level, which names it."""
    for level in range(12):
        folder = tmp_path / "abc"[level // 4]
        folder.mkdir(exist_ok=True)
        Image.new("RGB", (20, 20), (level,) * 3).save(folder / f"{level}.png")
    args = Namespace(data=tmp_path, size=4, tiles=2, names=["c", "a"], held_out=0.5, keep=[7, 3])
    kept, held = training._datasets(args, 2)
    assert kept.classes == held.classes == ["c", "a"] and kept.images.shape[1:] == (3, 4, 4)
    assert kept.counts().tolist() == [7, 3] and held.counts().tolist() == [8, 8]
    for label, photographs in enumerate([range(8, 12), range(4)]):
        ours, theirs = (x.images[x.labels == label].unique().tolist() for x in (kept, held))
        assert sorted(ours + theirs) == list(photographs)
    with pytest.raises(SystemExit, match=r"got \['c', 'z'\]"):
        data.named_classes(kept, ["c", "z"])


def test_scores_are_against_the_held_out_images_in_the_trained_shares(tmp_path):
    plaids = data.plaids(16, 2)
    trained = data.first_of_each(plaids, [8, 4])
    held = data.Dataset(torch.zeros_like(plaids.images), plaids.labels, plaids.classes)
    gan = ss_sagan.SSSAGAN(2, 3, Namespace(baseline=True, size=16, width=2))
    real = Monitor(Loop(gan, trained), held, tmp_path, "pixels", 20).real
    assert [len(x) for x in real] == [20, 10] and (torch.cat(real) == -1).all()


def test_the_papers_ndb_has_a_bin_for_20_images():
    dataset = data.first_of_each(data.plaids(16, 5), [80, 60])
    real = [data.to_float(dataset.images[members]) for members in dataset.members()]
    copies = Namespace(sample=lambda labels, count: [real[labels[0]][:count]])
    collapsed = Namespace(sample=lambda labels, count: [real[labels[0]][[0] * count]])
    assert [x["paper ndb"] for x in mmmgan.paper_ndb(copies, dataset).values()] == [0, 0]
    assert [x["paper ndb"] for x in mmmgan.paper_ndb(collapsed, dataset).values()] == [4, 3]


@pytest.mark.parametrize("missing", ["matplotlib", "torchmetrics", "timm"])
def test_a_missing_package_is_named_before_the_data_is_read(missing, train, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(SystemExit, match=rf'needs {missing}: pip install "\.\[dev\]"'):
        train(pgcgan.PGCGAN, "--data nowhere --features resnet18-64px")


def test_growth():
    options = Namespace(variant="class-stddev", phase=10, rate=0.001, size=16, width=2)
    gan, noise, labels = pgcgan.PGCGAN(2, 3, options), torch.randn(4, 64), torch.arange(4) % 2
    seen = []
    for step in 9, 14, 25, 30, 1000:
        gan.schedule(step)
        size = gan.generator(noise, labels).shape[-1]
        assert gan.prepare(torch.zeros(1, 3, 16, 16)).shape[-1] == size
        seen += [size, gan.generator.depth, gan.rates[0]]
    expected = [4, 0, 1e-3, 8, 0.5, 87e-5, 8, 1, 87e-5, 16, 1.1, 7569e-7, 16, 2, 7569e-7]
    assert seen == pytest.approx(expected)

    outputs = []
    for depth in 1, 1 + 1e-7:  # A new block enters with no jump.
        gan.generator.depth = gan.critic.depth = depth
        image = gan.generator(noise, labels)
        outputs.append((torch.nn.functional.interpolate(image, 16), gan.critic(image, labels)))
    torch.testing.assert_close(*outputs)


def test_ss_sagan_at_512_px_has_the_papers_layers():
    gan = ss_sagan.SSSAGAN(4, 3, Namespace(baseline=False, size=512, width=1))
    kinds = torch.nn.ConvTranspose2d, torch.nn.Conv2d
    depths = [
        sum(isinstance(layer, kind) and layer.kernel_size == (4, 4) for layer in model.modules())
        for model, kind in zip((gan.generator, gan.critic), kinds, strict=True)
    ]
    assert depths == [8, 7]
    labels = torch.tensor([0, 3])
    images = gan.generator(torch.randn(2, 128), labels)
    assert images.shape == (2, 3, 512, 512) and gan.critic(images, labels)[1].shape == (2, 4)


def test_checkerboard_by_hand():
    rows, columns = torch.arange(8)[:, None], torch.arange(8)
    board = (-1.0) ** (rows + columns) * 10 / 127.5
    assert fabric_dcgan.checkerboard(board.expand(2, 3, 8, 8) + 0.3) == pytest.approx(10)
    assert fabric_dcgan.checkerboard((rows // 2 % 2 * 1.0).expand(2, 3, 8, 8)) == 0
