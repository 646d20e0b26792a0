"""Evaluators and results that version 0.2.0 pickled.

Each evaluator is a child of one module, and has had batch(3, 1) as real and batch(2, 2) as fake.
To keep the file small, "timm" and "inception" have a tiny network behind their own resize.
"""

import pickle
from pathlib import Path

import pytest
import torch
from tiny_images import corner, images

from modegan import metrics
from modegan.metrics import Evaluator

FIXTURE = Path(__file__).parents[1] / "stored" / "metrics-0.2.pt"
NAMES = ["pixels", "given", "callable", "module", "timm", "inception", "loaded"]


@pytest.fixture
def stored():
    return torch.load(FIXTURE, weights_only=False)


def batch(name, count, seed):
    return images(count, seed)[:, 0, 0].float() if name == "given" else images(count, seed)


@pytest.mark.parametrize("name", NAMES)
def test_an_evaluator_keeps_its_samples_and_its_extractor(name, stored, tmp_path):
    evaluator = stored["model"][name]
    result = evaluator.report(tmp_path / "page.html")
    assert result["protocol"] == stored["protocols"][name]
    assert result["scores"]["fid"] == pytest.approx(stored["scores"][name]["fid"], rel=1e-4)
    assert ("is" in result["scores"]) == ("is" in stored["scores"][name])
    counts = {label: entry["counts"] for label, entry in result["classes"].items()}
    assert {k: (v["real"], v["fake"]) for k, v in counts.items()} == {"a": (2, 2), "b": (1, 0)}
    assert ("data:image/jpeg" in (tmp_path / "page.html").read_text()) == (name != "given")
    (kept,) = evaluator.metric_state["fake_features"]
    torch.testing.assert_close(evaluator.extract(batch(name, 2, 2)), kept)
    assert pickle.loads(pickle.dumps(evaluator)).compute() == result


@pytest.mark.parametrize(
    "name, features",
    [("pixels", "pixels"), ("given", "given"), ("callable", corner), ("loaded", corner)],
)
def test_an_evaluator_goes_on_as_a_new_one_would(name, features, stored, tmp_path):
    old = stored["model"][name]
    new = Evaluator(features, metrics=old.settings.metrics)
    old.save_real(tmp_path / "real.npz", pictures=True)
    new.load_real(tmp_path / "real.npz")
    new.update(batch(name, 2, 2), False, ["a", "a"])
    for evaluator in old, new:
        evaluator.update(batch(name, 8, 3), False, ["a", "b"] * 4)
    result, expected = old.compute(), new.compute()
    assert result["counts"] == expected["counts"] and result["counts"]["fake"] == 10
    assert result["scores"] == pytest.approx(expected["scores"], rel=1e-5)


def test_results_and_public_functions(stored):
    x, y = (images(30, seed).flatten(1)[:, :4].float() for seed in (1, 2))
    ndb, prdc, kid = stored["results"]
    assert (
        isinstance(ndb, metrics.NDB)
        and ndb.fake_counts.tolist() == ndb.fake_bins.bincount().tolist()
    )
    assert prdc == metrics.prdc(x, y) and (len(prdc.depths), len(prdc.real_depths)) == (30, 0)
    assert isinstance(kid, metrics.Estimate) and kid.mean == pytest.approx(metrics.kid(x, y).mean)
    assert stored["functions"] == {name: getattr(metrics, name) for name in stored["functions"]}
