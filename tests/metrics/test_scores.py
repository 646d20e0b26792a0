"""The metrics on features, against other packages and by hand."""

import math

import numpy as np
import prdc as prdc_package
import pytest
import scipy.linalg
import scipy.spatial
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc

from modegan.metrics import (
    TooFewSamples,
    diversity,
    fid,
    inception_score,
    input_diversity,
    kid,
    ndb,
    per_class,
    prdc,
    vendi,
)
from modegan.metrics.ordering import order_of

pytestmark = pytest.mark.filterwarnings("ignore:FID from")
ALL = [fid, kid, prdc, ndb, diversity, lambda _, y: inception_score(y), lambda _, y: vendi(y)]
every_metric = pytest.mark.parametrize("metric", ALL, ids=lambda f: f.__name__)


def features(count, width, seed, shift=0.0):
    mixing = np.random.default_rng(0).normal(size=(width, width)) / np.arange(1, width + 1)[:, None]
    latent = np.random.default_rng(seed).normal(size=(count, width))
    return np.maximum(latent @ mixing + 0.5 + shift, 0).astype("f4")


def ordered(x):
    """Seeded draws pick by place, so a peer needs our order of the samples to pick the same."""
    x = torch.from_numpy(x).cpu()
    return x[order_of(x)].double()


def fid_by_svd(x, y):
    a, b = ((s - s.mean(0, dtype="f8")) / math.sqrt(len(s) - 1) for s in (x, y))
    gap = x.mean(0, dtype="f8") - y.mean(0, dtype="f8")
    return gap @ gap + (a**2).sum() + (b**2).sum() - 2 * scipy.linalg.svdvals(a @ b.T).sum()


def prdc_by_definition(x, y, k):
    """From exact differences. An equal sample is always inside."""
    across = scipy.spatial.distance.cdist(x, y)
    of_x, of_y = (np.sort(scipy.spatial.distance.cdist(s, s))[:, k] for s in (x, y))
    in_x, in_y = (across < of_x[:, None]) | (across == 0), (across < of_y) | (across == 0)
    return in_x.any(0).mean(), in_y.any(1).mean(), in_x.any(1).mean()


@pytest.mark.parametrize("n, m, width", [(3000, 2500, 300), (400, 500, 16), (50, 60, 1)])
def test_fid_equals_torch_fidelity_and_scipy(n, m, width, device):
    x, y = features(n, width, 1), features(m, width, 2, 0.05)
    a, b = (metric_fid.fid_features_to_statistics(torch.from_numpy(s).double()) for s in (x, y))
    for side in a, b:
        side["sigma"] = np.atleast_2d(side["sigma"])
    (theirs,) = metric_fid.fid_statistics_to_metric(a, b, False).values()
    root = scipy.linalg.sqrtm(a["sigma"] @ b["sigma"]).real
    by_scipy = ((a["mu"] - b["mu"]) ** 2).sum() + np.trace(a["sigma"] + b["sigma"] - 2 * root)
    ours = fid(torch.tensor(x), torch.tensor(y))
    assert ours == pytest.approx(theirs, rel=1e-5) and ours == pytest.approx(by_scipy, rel=1e-5)


@given(
    n=st.integers(2, 90),
    m=st.integers(2, 90),
    width=st.integers(1, 40),
    distinct=st.integers(1, 90),
    dead=st.integers(0, 3),
    offset=st.sampled_from([0, 1000]),
    scale=st.sampled_from([1e-24, 1, 1e22]),
)
def test_fid_of_singular_covariances(n, m, width, distinct, dead, offset, scale):
    x, y = features(n, width, 1) + offset, features(m, width, 2)[np.arange(m) % distinct] + offset
    x[:, :dead] = 0.1
    x, y = x * np.float32(scale), y * np.float32(scale)
    assert fid(x, y) == pytest.approx(fid_by_svd(x, y), rel=1e-5, abs=1e-12 * scale**2)
    assert 0 <= fid(x, x) <= 1e-6 * x.var(0, dtype="f8").sum()


@pytest.mark.parametrize("n, subsets, size", [(300, 20, 200), (2500, 3, 1100), (1200, 30, 1000)])
def test_kid_equals_torch_fidelity(n, subsets, size, device):
    x, y = features(n, 40, 1), features(n + 50, 40, 2, 0.1)
    options = {"kid_subsets": subsets, "kid_subset_size": size, "rng_seed": 7, "verbose": False}
    theirs = metric_kid.kid_features_to_metric(ordered(x), ordered(y), **options)
    ours = kid(torch.tensor(x), torch.tensor(y), subsets=subsets, subset_size=size, seed=7)
    assert ours == pytest.approx(tuple(theirs.values()), rel=1e-5)


def test_inception_score_equals_torch_fidelity(device):
    logits = 4 * features(503, 30, 1)
    theirs = metric_isc.isc_features_to_metric(ordered(logits), rng_seed=3)
    assert inception_score(torch.tensor(logits), seed=3) == pytest.approx(tuple(theirs.values()))


@pytest.mark.parametrize("n, m, width, k", [(2300, 2100, 64, 5), (100, 300, 3, 1), (9, 10, 500, 7)])
def test_prdc_equals_prdc_and_torch_fidelity(n, m, width, k, device):
    x, y = features(n, width, 1, 3), features(m, width, 2, 3.1)
    ours = vars(prdc(torch.tensor(x), torch.tensor(y), k))
    theirs = prdc_package.compute_prdc(x.astype("f8"), y.astype("f8"), k)
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=1e-12)
    pair = metric_prc.calculate_precision_recall_full(ordered(y), ordered(x), k)
    assert (ours["precision"], ours["recall"]) == pytest.approx(pair, abs=1e-6)


@given(
    n=st.integers(4, 60),
    m=st.integers(4, 60),
    width=st.integers(1, 5),
    k=st.integers(1, 3),
    far=st.sampled_from([0, 30_000]),
    scale=st.sampled_from([2.0**-80, 1, 2.0**70]),
    seed=st.integers(0, 99),
)
def test_prdc_with_ties_duplicates_and_far_clusters(n, m, width, k, far, scale, seed):
    random = np.random.default_rng(seed)
    x, y = (random.integers(0, 5, (c, width)) + far * random.integers(0, 2, (c, 1)) for c in (n, m))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("modegan.metrics.scores.prdc.TILE", 17)
        ours = prdc((x * scale).astype("f4"), (y * scale).astype("f4"), k)
    assert (ours.precision, ours.recall, ours.coverage) == prdc_by_definition(x, y, k)


def test_prdc_of_a_nearly_collapsed_generator():
    x = features(200, 64, 1)
    y = x[:2].repeat(100, 0) + 1e-4 * features(200, 64, 2)
    ours = prdc(x, y)
    assert (ours.precision, ours.recall, ours.coverage) == prdc_by_definition(x, y, 5)
    assert ours.copied == 1 and prdc(x, features(200, 64, 3)).copied == 0


@pytest.mark.parametrize("repeats", [1, 20])
def test_prdc_of_identical_sets_is_one(repeats):
    x = features(200 // repeats, 64, 1, 3).repeat(repeats, 0)
    ours = prdc(x, x[::-1])
    assert (ours.precision, ours.recall, ours.coverage, ours.copied) == (1, 1, 1, 1)
    assert ours.density == pytest.approx(1)


@pytest.mark.parametrize("protocol", ["published", "calibrated"])
def test_ndb_equals_scipy_on_known_clusters(protocol, device):
    corners, counts = 100 * np.eye(5), [150, 100, 30, 0, 120]
    noise = np.random.default_rng(0).normal(size=(900, 5))
    x, y = corners.repeat(100, 0) + noise[:500], corners.repeat(counts, 0) + noise[500:]
    ours = ndb(torch.tensor(x), torch.tensor(y), bins=5, protocol=protocol)
    places = ours.real_bins[::100]
    assert ours.real_bins.tolist() == places.repeat_interleave(100).tolist()
    a, b = ours.real_counts[places].numpy(), ours.fake_counts[places].numpy()
    assert b.tolist() == counts and a.sum() == (500 if protocol == "published" else 250)
    tables = [[[i, a.sum() - i], [j, b.sum() - j]] for i, j in zip(a, b, strict=True)]
    tests = [scipy.stats.chi2_contingency(table, correction=False) for table in tables]
    assert ours.z_scores[places].square().tolist() == pytest.approx([t.statistic for t in tests])
    assert ours.ndb == sum(t.pvalue < 0.05 for t in tests) >= 3
    assert ours.jsd == pytest.approx(scipy.spatial.distance.jensenshannon(a, b) ** 2)


def test_ndb_is_calibrated_and_the_published_protocol_is_not():
    draws = [torch.randn(2, 2000, 512) for _ in range(6)]
    assert 1 <= np.mean([ndb(x, y, bins=50).ndb for x, y in draws]) <= 4
    assert ndb(*draws[0], bins=50, protocol="published").ndb > 20
    same = ndb(draws[0][0], draws[0][0], bins=50)
    assert (same.ndb, same.jsd) == (0, 0)


def test_ndb_whitening_ignores_units_and_constant_features():
    x, y = features(400, 4, 1), features(400, 4, 2, 0.3)
    x[:, 3], units = 1, np.float32([1, 1, 1, 4096])
    assert ndb(x, y, whiten=True).jsd == pytest.approx(ndb(x, y * units, whiten=True).jsd)
    wide = np.random.default_rng(0).normal(size=(2, 400, 2)) * [1000, 1]
    wide[1, :, 1] = 0
    assert ndb(*wide, whiten=True).ndb > 12 > 4 > ndb(*wide).ndb


def test_ndb_of_fewer_distinct_samples_than_bins():
    x = np.eye(3).repeat(100, 0)
    assert ndb(x, x, bins=10).ndb == 0 and ndb(x, x[:100], bins=10).ndb == 3


def test_diversity_is_within_conditions():
    labels = np.arange(300) % 3
    x = features(300, 8, 1) + 10 * labels[:, None]
    means = np.stack([x[labels == c].mean(0) for c in range(3)])[labels]
    y = means + (x - means) / 4
    assert diversity(x, y, labels, torch.tensor(labels)) == pytest.approx(0.25, rel=1e-5)
    assert diversity(x, y) == pytest.approx(math.sqrt(y.var(0).sum() / x.var(0).sum()), rel=1e-5)


def test_classes_that_are_never_generated_count_against_diversity():
    labels = np.arange(1000) % 10
    x = features(1000, 8, 1) + 10 * labels[:, None]
    assert diversity(x, x[labels == 3], labels, [3] * 100) == pytest.approx(0.1)


def test_diversity_with_labels_on_the_fakes_only():
    x, inputs = features(300, 8, 1), np.arange(300).repeat(5)
    assert diversity(x, features(300, 8, 2).repeat(5, 0), None, inputs) < 1e-6
    assert diversity(x, features(1500, 8, 2), None, inputs) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("count", [20, 300])
def test_vendi_by_its_definition(count, device):
    x = features(count, 50, 1)
    kernel = 1 - scipy.spatial.distance.cdist(x, x, "cosine")
    shares = scipy.linalg.svdvals(kernel / count)
    assert vendi(torch.tensor(x)) == pytest.approx(math.exp(scipy.stats.entropy(shares)))
    assert vendi(x[:1].repeat(count, 0)) == pytest.approx(1)


def test_input_diversity_is_the_mean_over_inputs_and_their_pairs(device):
    x, inputs = features(21, 6, 1), ["a"] * 12 + ["b"] * 8 + ["alone"]
    for name, distance in ("euclidean", None), ("cityblock", lambda a, b: (a - b).abs().sum(1)):
        means = [scipy.spatial.distance.pdist(part, name).mean() for part in (x[:12], x[12:20])]
        assert input_diversity(torch.tensor(x), inputs, distance) == pytest.approx(np.mean(means))
    with pytest.raises(TooFewSamples, match="at least 2 outputs"):
        input_diversity(x, list(range(21)))


def test_input_diversity_in_lpips(monkeypatch):
    import torchvision
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity

    # torchmetrics ships its weights in a format that torch 2.16 otherwise refuses.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    untrained = torchvision.models.squeezenet1_1()
    monkeypatch.setattr(torchvision.models, "squeezenet1_1", lambda **_: untrained)
    lpips, x = LearnedPerceptualImagePatchSimilarity("squeeze"), torch.randn(7, 3, 32, 32).tanh()
    pairs = [float(lpips(x[i : i + 1], x[j : j + 1])) for i in range(7) for j in range(i)]
    assert input_diversity(x, [0] * 7, lpips) == pytest.approx(np.mean(pairs), rel=1e-5)
    assert input_diversity(x[[0, 0, 1, 1]], [0, 0, 1, 1], lpips) == pytest.approx(0, abs=1e-9)


def test_kid_of_small_sets_estimates_its_spread():
    runs = [kid(features(100, 16, s), features(100, 16, 50 + s, 0.2)) for s in range(30)]
    means, stds = np.array(runs).T
    assert 0.7 < stds.mean() / means.std() < 2


def test_fid_warns_of_far_fewer_samples_than_features():
    with pytest.warns(UserWarning, match="20 samples of 64 features"):
        fid(features(200, 64, 1), features(20, 64, 2))


def test_per_class():
    x, y = features(90, 4, 1), features(60, 4, 2)
    found = per_class(prdc, (x, ["b", "a", "c"] * 30), (y, np.array(["a", "b"] * 30)), k=3)
    assert found == {"a": prdc(x[1::3], y[::2], 3), "b": prdc(x[::3], y[1::2], 3), "c": None}
    assert per_class(inception_score, (y, [5] * 60)) == {5: inception_score(y)}


@every_metric
def test_order_and_global_state_play_no_part(metric, device):
    x, y = torch.tensor(features(1200, 20, 1)), torch.tensor(features(1100, 20, 2, 0.1))
    expected = metric(x, y)
    x, y = (s[s[:, 3].argsort()].requires_grad_() for s in (x, y))
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    with torch.autocast(device, torch.bfloat16):
        got = metric(x, y)
    assert got == (pytest.approx(expected, rel=1e-9) if isinstance(got, float) else expected)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


@pytest.mark.parametrize(
    "metric", [fid, lambda x, y: kid(x, y).mean, lambda x, y: prdc(x, y).density]
)
def test_reduced_matmul_precision_plays_no_part(metric, device):
    x, y = torch.tensor(features(600, 128, 1)), torch.tensor(features(600, 128, 2, 0.1))
    expected = metric(x, y)
    backend, low = (torch.backends.cuda, "tf32") if x.is_cuda else (torch.backends.mkldnn, "bf16")
    before, backend.matmul.fp32_precision = backend.matmul.fp32_precision, low
    try:
        assert metric(x, y) == pytest.approx(expected, rel=1e-5)
    finally:
        backend.matmul.fp32_precision = before


@every_metric
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype("u1"),
        lambda x: x.astype(">f4"),
        lambda x: np.asfortranarray(x),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(-1, 2, 3),
        lambda x: torch.from_numpy(x).half(),
        lambda x: torch.from_numpy(x).bfloat16(),
    ],
)
def test_types_and_layouts(metric, convert):
    x, y = np.random.default_rng(0).integers(0, 256, (2, 100, 6)).astype("f4")
    assert metric(convert(x), convert(y)) == metric(x, y)


@every_metric
def test_bad_input_is_named(metric):
    x = features(100, 4, 1)
    for value in math.nan, math.inf:
        y = x.copy()
        y[17, 2] = value
        with pytest.raises(ValueError, match=r"(fake|logits|samples) has NaN .* sample 17"):
            metric(x, y)
    with pytest.raises(TooFewSamples, match=r"at least \d+ samples, got 1"):
        metric(x[:1], x[:1])
    with pytest.raises(ValueError, match=r"got \(100,\)"):
        metric(x, x[:, 0])
    with pytest.raises(TypeError, match="got list"):
        metric(x, x.tolist())


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: fid(x, x[:, :3]), "real has 4 features, but fake has 3"),
        (lambda x: prdc(x, x, k=0), "k must be .* got 0"),
        (lambda x: kid(x, x, subset_size=1), "subset_size must be .* got 1"),
        (lambda x: ndb(x, x, bins=51), "at least 102 samples, got 100"),
        (lambda x: ndb(x, x, bins=10**6), "at most 2500, got 1000000"),
        (lambda x: ndb(x, x, protocol="paper"), "got 'paper'"),
        (lambda x: diversity(x, x, [0] * 100), "fake_labels is None"),
        (lambda x: diversity(x, x, [0] * 100, [0] * 99), "fake_labels .* got 99"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(features(100, 4, 1))


def test_small_sets_and_large_logits_give_finite_scores():
    x = features(20, 64, 1)
    assert all(map(math.isfinite, [*kid(x * 1e10, x[:4]), *inception_score(x * 1e30)]))
