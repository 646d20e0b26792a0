"""Floors and the diagnosis, on synthetic features with planted faults."""

import numpy as np
import pytest

from modegan.metrics import Evaluator

WIDTH = 96
SHARED = np.random.default_rng(0)
MIXING = SHARED.normal(size=(WIDTH, WIDTH)) / np.arange(4, WIDTH + 4)[:, None] * 2
CENTRES = 1.2 * SHARED.normal(size=(10, WIDTH))


def draw(modes, seed):
    """A sample from each of these modes."""
    return CENTRES[modes] + np.random.default_rng(seed).normal(size=(len(modes), WIDTH)) @ MIXING


def result(x, y, x_labels=None, y_labels=None, **options):
    evaluator = Evaluator("given", **options)
    evaluator.update(x, True, x_labels)
    evaluator.update(y, False, y_labels)
    return evaluator.compute()


def faults(*sets, **options):
    found = result(*sets, metrics="diagnosis", floor=False, **options)["findings"]
    return {(finding["fault"], finding["class"]) for finding in found}


def modes(count, seed, among=10):
    return np.random.default_rng(seed + 100).integers(among, size=count)


@pytest.mark.parametrize("n, m", [(60, 60), (60, 900), (900, 60), (500, 500)])
def test_a_perfect_generator_scores_its_floor(n, m):
    names = ["fid", "precision", "recall", "coverage", "diversity", "vendi"]
    sets = ((draw(modes(n, s), s), draw(modes(m, 9 + s), 9 + s)) for s in range(4))
    runs = [result(*pair, metrics=["fid", "prdc", "diversity", "vendi"]) for pair in sets]
    scores, floors = (
        [np.mean([r[part][name] for r in runs]) for name in names] for part in ("scores", "floor")
    )
    assert scores == pytest.approx(floors, rel=0.15)


def test_a_generator_that_lacks_modes_is_above_its_floor():
    found = result(draw(modes(500, 1), 1), draw(modes(500, 2, 6), 2), metrics=["fid", "vendi"])
    assert found["scores"]["fid"] > 2 * found["floor"]["fid"]
    assert found["scores"]["vendi"] < 0.9 * found["floor"]["vendi"]


MODES = np.arange(480) % 8
LABELS = MODES // 2  # Four classes of two modes each.
PLANTED = {
    "one image": ("ignores_noise", lambda y, _: y[0] + 0.1 * (y - y[0])),
    "few images": ("lacks_modes", lambda y, _: y[np.arange(len(y)) % 12]),
    "one mode": ("lacks_modes", lambda y, _: draw([0] * len(y), 3)),
    "truncated": ("lacks_modes", lambda y, _: y.mean(0) + 0.6 * (y - y.mean(0))),
    "an artefact": ("poor_quality", lambda y, _: y + np.resize([0.5, -0.5], WIDTH)),
    "white noise": (
        "poor_quality",
        lambda y, _: y + 1.2 * np.random.default_rng(3).normal(size=y.shape),
    ),
    "too wide": ("too_much_spread", lambda y, _: y.mean(0) + 1.5 * (y - y.mean(0))),
    "half copied": ("copies", lambda y, x: np.concatenate([x[:60], y[60:]])),
}


@pytest.mark.parametrize("fault, plant", PLANTED.values(), ids=PLANTED)
def test_a_fault_is_named_in_its_class_or_in_the_whole_set(fault, plant, device):
    x, y, first = draw(MODES, 1), draw(MODES, 2), LABELS == 0
    y[first] = plant(y[first], x[first])
    assert faults(x, y, LABELS, LABELS) == {(fault, "0")}
    assert faults(x[first], y[first]) == {(fault, None)}


def test_copies_with_an_artefact_are_still_copies():
    x = draw(MODES, 1)
    assert ("copies", None) in faults(x, x + np.resize([0.5, -0.5], WIDTH))


def test_poor_images_that_hardly_vary_also_lack_modes():
    y = (
        CENTRES[9]
        + 0.7 * np.random.default_rng(2).normal(size=(480, WIDTH)) * (np.arange(WIDTH) % 2) * 1.6
    )
    assert faults(draw(MODES, 1), y) == {("poor_quality", None), ("lacks_modes", None)}


def test_the_wrong_class_is_not_called_lost_diversity():
    found = result(draw(MODES, 1), draw(np.where(MODES < 2, MODES + 6, MODES), 2), LABELS, LABELS)
    (finding,) = found["findings"]
    assert (finding["fault"], finding["class"]) == ("wrong_class", "0")
    assert "like class 3" in finding["evidence"] and finding["next_step"]
    label, entry = next(iter(found["classes"].items()))
    assert (label, entry["faults"], entry["lost"]) == ("0", ["wrong_class"], None)


def test_faults_in_classes_too_small_to_test_alone_show_in_the_whole_set():
    labels = np.arange(80) % 10
    x, y = draw(labels, 1), draw(labels, 2)
    assert faults(x, y, labels, np.roll(labels, 1)) == {("wrong_class", None)}
    assert faults(x, y[labels], labels, labels) == {("ignores_noise", None)}


def test_absent_classes_are_found_unless_chance_explains_them():
    x, y = draw(MODES, 1), draw(MODES, 2)
    assert faults(x, y[LABELS > 0], LABELS, LABELS[LABELS > 0]) == {("lacks_modes", "0")}
    assert not faults(x, y, [*LABELS[:-1], "rare"], LABELS)


def test_other_class_proportions_are_a_note_and_no_fault():
    kept = (LABELS > 0) | (np.arange(480) < 100)
    found = result(draw(MODES, 1), draw(MODES, 2)[kept], LABELS, LABELS[kept], metrics="diagnosis")
    assert found["findings"] == [] and "other proportions" in found["notes"][0]


@pytest.mark.parametrize("paired", [False, True])
def test_a_translator_that_ignores_its_noise(paired):
    inputs, x, y = np.arange(300).repeat(5), draw(modes(300, 1), 1), draw(modes(300, 2), 2)
    real_labels, y = list(range(300)) if paired else None, y.repeat(5, 0)
    found = result(x, y, real_labels, inputs, metrics=["diversity", "diagnosis"])
    assert found["scores"]["diversity"] < 1e-6 and found["findings"][0]["fault"] == "ignores_noise"
    moves = draw([0] * 1500, 3) - CENTRES[0]
    means = CENTRES[modes(300, 2)].repeat(5, 0)
    assert not faults(x, means + 0.8 * (y - means) + 0.6 * moves, real_labels, inputs)


def test_a_rare_missing_mode_is_found_in_large_sets(monkeypatch):
    monkeypatch.setattr("modegan.metrics.diagnosis._MOST", 100)
    x = draw(np.where(np.arange(3000) < 90, 9, modes(3000, 1, 9)), 1)
    assert faults(x, draw(modes(3000, 2, 9), 2)) == {("lacks_modes", None)}


def test_healthy_generators_are_seldom_given_a_finding():
    alarms = 0
    for seed in range(40):
        a, b = modes(100, seed, 4), modes(50 + 5 * seed, 50 + seed, 4)
        alarms += bool(faults(draw(a, seed), draw(b, 50 + seed), *((a, b) if seed % 2 else ())))
    assert alarms <= 2


def test_data_that_is_one_image_or_has_duplicates():
    same = np.ones((40, 4))
    assert result(same, same)["findings"] == []
    assert not faults(draw(MODES, 1).repeat(2, 0), draw(MODES, 2))
