"""The Evaluator: its inputs, its extractors, its stored statistics, and its life in training."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn

from modegan import metrics
from modegan.metrics import Evaluator, extractors, sides

FIXTURE = Path(__file__).parent / "stored" / "statistics-1.npz"
CPU = torch.device("cpu")


def images(count, seed, channels=3, side=8):
    pixels = np.random.RandomState(seed).randint(0, 256, (count, channels, side, side), np.uint8)
    return torch.from_numpy(pixels)


def corner(x):
    return x[:, :, :2, :2]


def filled(real=None, fake=None, features=corner, **options):
    evaluator = Evaluator(features, **options)
    for side, batch, seed in (True, real, 1), (False, fake, 2):
        batch = images(90, seed) if batch is None else batch
        evaluator.update(batch, side, torch.arange(len(batch)) % 3)
    return evaluator


def test_scores_are_the_functions_on_features_extracted_once(device):
    seen = []
    result = (
        filled(features=lambda x: seen.append(len(x)) or corner(x), seed=4).to(device).compute()
    )
    assert seen == [90, 90]
    x, y, labels = corner(images(90, 1)) / 255, corner(images(90, 2)) / 255, [0, 1, 2] * 30
    expected = {
        "fid": metrics.fid(x, y),
        "kid": metrics.kid(x, y, seed=4).mean,
        "coverage": metrics.prdc(x, y).coverage,
        "jsd": metrics.ndb(x, y, seed=4).jsd,
        "diversity": metrics.diversity(x, y, labels, labels),
    }
    assert {name: result["scores"][name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert result["classes"]["1"]["scores"]["fid"] == pytest.approx(metrics.fid(x[1::3], y[1::3]))
    assert result["counts"] == {
        "real": 90,
        "fake": 90,
        "bins": 4,
        "floor_real": 45,
        "floor_fake": 45,
    }
    assert result["protocol"]["seed"] == 4 and result["floor"]["fid"] > 0
    assert json.loads(json.dumps(result, allow_nan=False)) == result


def test_every_form_of_the_same_images_scores_the_same():
    real, fake = images(90, 1), images(90, 2, channels=1)
    expected = filled(real, fake.expand(-1, 3, -1, -1)).compute()
    forms = [
        ({}, lambda x: x / 255),
        ({"value_range": (-1, 1)}, lambda x: (x / 127.5 - 1).half().requires_grad_()),
        ({"value_range": (0, 255)}, lambda x: x.double().numpy()),
        ({}, lambda x: x.permute(0, 2, 3, 1).squeeze(3).numpy()),
        ({}, list),
    ]
    for options, form in forms:
        assert filled(form(real), form(fake), **options).compute() == expected


def test_order_and_batching_play_no_part():
    evaluator, expected = Evaluator(corner), filled().compute()
    for seed in 2, 1:
        for rows in torch.randperm(90).tensor_split([0, 1, 40]):
            evaluator(images(90, seed)[rows], seed == 1, [str(int(row) % 3) for row in rows])
    got = evaluator.compute()
    for part in "scores", "floor":
        assert got[part] == pytest.approx(expected[part], rel=1e-9)


@pytest.mark.parametrize(
    "batch, labels, message",
    [
        (torch.full((2, 3, 8, 8), -1.0), None, r"fake images .* \[-1, -1\], outside .* \[0, 1\]"),
        (torch.full((2, 3, 8, 8), torch.nan), None, "fake images have NaN"),
        (images(2, 0).long(), None, "got torch.int64"),
        (images(2, 0, channels=4), None, r"got \(2, 4, 8, 8\)"),
        (images(2, 0)[0].permute(1, 2, 0), None, "one colour image"),
        (images(2, 0)[0], None, "one colour image"),
        (images(2, 0, side=1), None, "3 features, but earlier ones gave 12"),
        (images(2, 0), [1], "2 samples, got 1"),
        (images(2, 0), torch.tensor([0.5, 1]), "got 0.5"),
    ],
)
def test_a_bad_batch_is_named_and_loses_nothing(batch, labels, message):
    evaluator = filled()
    with pytest.raises((TypeError, ValueError), match=message):
        evaluator.update(batch, False, labels)
    assert evaluator.compute() == filled().compute()


def test_bad_features_and_too_few_samples_are_named():
    with pytest.raises(ValueError, match="features of this real batch has NaN"):
        filled(features=lambda x: x.log() * 0)
    with pytest.raises(ValueError, match=r"must return \(90, features\) .* got \(90,\)"):
        filled(features=lambda x: x[:, 0, 0, 0])
    result = filled(fake=images(3, 2)).compute()
    assert "fid" in result["scores"] and "at least 6 samples, got 3" in result["skipped"]["prdc"]


def test_a_parent_neither_trains_nor_stores_the_extractor():
    network = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.AvgPool2d(4))
    parent = nn.ModuleList([Evaluator(network)]).train()
    fake = torch.rand(30, 3, 8, 8, requires_grad=True)
    with torch.autocast("cpu"):
        parent[0](fake, real=False)
    assert network.training and network[0].num_batches_tracked == 0 and not parent.state_dict()
    (kept,) = parent[0].metric_state["fake_features"]
    assert kept.grad_fn is None
    torch.testing.assert_close(kept, network.eval()(fake).flatten(1), atol=1 / 255, rtol=0)


def test_copies_state_dicts_and_resets():
    evaluator = filled()
    expected = evaluator.compute()
    assert copy.deepcopy(evaluator).compute() == expected
    assert pickle.loads(pickle.dumps(evaluator)).compute() == expected
    evaluator.persistent(True)
    restored = Evaluator(corner)
    restored.load_state_dict(evaluator.state_dict())
    restored.reset_fake()
    restored.update(images(90, 2), False, [0, 1, 2] * 30)
    assert restored.compute() == expected
    restored.reset()
    restored.update(images(9, 2), False)
    with pytest.raises(ValueError, match="no real images"):
        restored.compute()


def test_thumbnails_are_bounded():
    evaluator = filled(images(900, 1), pictures=50)
    assert 10 < len(evaluator._albums["real"].pictures) <= 50


@pytest.mark.parametrize("side", [20, 1024])
def test_pixels_resize_as_pillow_does(side):
    image = images(1, 0, side=side)
    planes = [Image.fromarray(p.float().numpy()).resize((32, 32), Image.BICUBIC) for p in image[0]]
    rows = extractors.create("pixels", None)([image[0], images(1, 1)[0], image[0]], CPU)
    assert np.abs(255 * rows[2].numpy() - np.clip(planes, 0, 255).ravel()).max() < 0.01


def test_inception_equals_torch_fidelity_with_shared_random_weights(tmp_path, monkeypatch):
    from torch_fidelity import feature_extractor_inceptionv3 as fidelity

    with monkeypatch.context() as patch:
        patch.setattr(fidelity, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(nn.Module, "load_state_dict", lambda *_: None)
        theirs = fidelity.FeatureExtractorInceptionV3("", ["2048", "logits_unbiased"])
    for module in theirs.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            for tensor in module.weight, module.running_var:
                tensor.uniform_(0.8, 1.2)
            module.running_mean.normal_(0, 0.1)
    torch.save(theirs.state_dict(), tmp_path / "random.pth")
    state = torch.get_rng_state()
    ours = extractors.create("inception", tmp_path / "random.pth")
    assert torch.equal(state, torch.get_rng_state()) and ours.weights == "random.pth"
    batch = [images(1, 0, side=side)[0] for side in (32, 1024, 32)]
    rows = ours(batch, CPU)
    for image, row in zip(batch, rows, strict=True):
        for got, want in zip((row, row @ ours.head.T), theirs(image[None]), strict=True):
            assert (got - want).norm() < 1e-5 * want.norm()


def test_timm_from_a_file_and_its_inception_score(tmp_path):
    import timm

    model = timm.create_model("test_resnet.r160_in1k").eval()
    torch.save(model.state_dict(), tmp_path / "net.pth")
    fake = images(20, 2, side=160)
    options = {"features": "test_resnet.r160_in1k", "weights": tmp_path / "net.pth"}
    evaluator = filled(images(4, 1), fake, metrics=["is"], **options)
    with torch.no_grad():
        rows = model.forward_head(model.forward_features(fake / 127.5 - 1), pre_logits=True)
    torch.testing.assert_close(evaluator.metric_state["fake_features"][0], rows)
    expected = metrics.inception_score(rows @ model.fc.weight.T).mean
    assert evaluator.compute()["scores"]["is"] - 1 == pytest.approx(expected - 1, rel=1e-2)


def test_a_failed_download_is_an_error(monkeypatch, tmp_path):
    def offline(*_, **__):
        raise OSError("no route to host")

    monkeypatch.setattr(
        "torch_fidelity.feature_extractor_inceptionv3.load_state_dict_from_url", offline
    )
    with pytest.raises(OSError, match=r"cannot load 'inception' .* no route to host"):
        Evaluator()
    with pytest.raises(OSError, match="cannot load 'resnet19'"):
        Evaluator("resnet19")
    with pytest.raises(FileNotFoundError, match=r"absent.pth"):
        Evaluator(weights=tmp_path / "absent.pth")


@pytest.mark.parametrize("pictures", [False, True])
def test_saved_statistics(pictures, tmp_path):
    filled().save_real(tmp_path / "real.npz", pictures=pictures)
    assert len(sides.load(tmp_path / "real.npz")[0].pictures) == 90 * pictures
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
    assert len(sides.load(FIXTURE)[0].pictures) == 30


def test_mismatched_or_damaged_statistics_raise(tmp_path, monkeypatch):
    path = tmp_path / "real.npz"
    filled(features=nn.Conv2d(3, 4, 8)).save_real(path)
    with pytest.raises(ValueError, match=r"made with callable Conv2d .* not with pixels"):
        Evaluator("pixels").load_real(path)
    with pytest.raises(ValueError, match="other weights"):
        Evaluator(nn.Conv2d(3, 4, 8)).load_real(path)
    monkeypatch.setattr(sides, "VERSION", 0)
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
    with pytest.raises(OSError, match="no space"):
        filled().save_real(tmp_path / "real.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    evaluator, labels = Evaluator(corner), torch.arange(90) % 3
    shard = [slice(0, 23), slice(23, 90)][rank]
    evaluator.update(images(90, 1)[shard], True, labels[shard])
    results = {}
    if rank == 1:  # The other has no fakes at all.
        evaluator.update(images(90, 2), False, labels)
        results["local"] = evaluator.compute(local=True)
    results["gathered"] = evaluator.report(folder / "report.html")
    evaluator.save_real(folder / "real.npz")
    evaluator.reset()
    evaluator.load_real(folder / "real.npz")
    evaluator.update(images(90, 2)[shard], False, labels[shard])
    results["loaded"] = evaluator.compute()
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def test_two_ranks_with_uneven_shards_equal_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert ranks[1].pop("local")["counts"]["real"] == 67
    assert ranks[0] == ranks[1] == dict.fromkeys(["gathered", "loaded"], filled().compute())
    assert "<img" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore")
def test_in_lightning():
    import pytorch_lightning as lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.evaluator = Evaluator(corner)

        def validation_step(self, batch, _):
            self.evaluator.update(batch[0], real=True, labels=batch[2])
            self.evaluator.update(batch[1], real=False, labels=batch[2])

        def on_validation_epoch_end(self):
            self.log_dict(self.evaluator.compute()["scores"])
            self.evaluator.reset()

    data = torch.utils.data.TensorDataset(images(90, 1), images(90, 2), torch.arange(90) % 3)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (logged,) = trainer.validate(Model(), torch.utils.data.DataLoader(data, 32), verbose=False)
    assert logged == pytest.approx(filled().compute()["scores"], abs=1e-6)
