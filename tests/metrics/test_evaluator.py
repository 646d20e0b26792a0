"""The Evaluator: its inputs, and its life in training."""

import copy
import json
import pickle

import pytest
import torch
import torch.distributed as dist
from tiny_images import corner, filled, images
from torch import nn

from modegan import metrics
from modegan.metrics import Evaluator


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
        "floor_real": 90,
        "floor_fake": 90,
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


def test_a_parents_cast_leaves_the_features_alone(tmp_path):
    parent = nn.ModuleList([filled()]).to(torch.bfloat16).half()
    parent[0].save_real(tmp_path / "real.npz")
    assert parent[0].compute() == filled().compute()


def test_a_generator_is_scored_in_one_call(capsys):
    asked, fake = [], images(200, 2)

    def sample(n):
        assert not torch.is_grad_enabled()
        rows = torch.arange(sum(asked), sum(asked) + 40)  # It ignores n, as a fixed batch does.
        asked.append(40)
        return fake[rows], rows % 3

    evaluator = filled(fake=images(30, 5))
    assert evaluator.score_generator(sample, 90, batch_size=40) == filled().compute()
    assert len(asked) == 3 and "generating" in capsys.readouterr().err
    assert evaluator.score_generator(lambda n: images(n, n), 70)["counts"]["fake"] == 70
    with pytest.raises(ValueError, match="no real images"):
        Evaluator(corner).score_generator(lambda _: pytest.fail("sampled in vain"), 10)
    with pytest.raises(ValueError, match=r"images from sample\(\) .* got 0"):
        evaluator.score_generator(lambda _: fake[:0], 10)


def test_diversity_for_each_input_needs_no_real_images(tmp_path):
    evaluator, fake = Evaluator(corner, metrics=["input_diversity", "vendi"]), images(30, 2)
    evaluator.update(fake, False, inputs := [0, 1, 2] * 10)
    rows = evaluator.extract(fake)
    expected = {
        "input_diversity": metrics.input_diversity(rows, inputs),
        "vendi": metrics.vendi(rows),
    }
    assert evaluator.report(tmp_path / "page.html")["scores"] == expected


def test_a_range_that_the_pixels_belie_is_noted():
    real, fake = images(90, 1) / 255, images(90, 2) / 127.5 - 1
    (note,) = filled(real, fake, value_range=(-1, 1)).compute()["notes"]
    assert note.startswith("All real pixels lie in [0, 1]")


def test_thumbnails_are_bounded():
    evaluator = filled(images(900, 1), pictures=50)
    assert 10 < len(evaluator._logs["real"].jpegs) <= 50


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
    assert evaluator.score_generator(lambda n: images(n, rank), 25)["counts"]["fake"] == 25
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
