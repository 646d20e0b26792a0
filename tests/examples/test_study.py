"""The study of cures for collapse, in miniature, and its rivals against their formulas."""

import json
import math
import sys
from argparse import Namespace

import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from idx_files import write_idx
from study import benches, graphs, methods, run, tasks


def test_the_study_runs_and_resumes(tmp_path, monkeypatch, capsys):
    write_idx(tmp_path, pack=False)
    monkeypatch.setattr(benches, "JUDGES", {"resnet": lambda _: lambda x: x[:, 0, 0]})
    for name, value in dict(CLASSIFIER_STEPS=2, SAMPLES=64, COUNTED=80, SCORED=80).items():
        monkeypatch.setattr(benches, name, value)
    monkeypatch.setattr(benches.PointBench, "draw", lambda *_: None)
    options = ["--mnist", tmp_path, "--out", tmp_path / "out", "--steps", 1, "--seeds", 1]
    options += ["--tasks", "ring", "stacked", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["study", *map(str, options)])
    run.main()
    tables = capsys.readouterr().out
    assert "nan" not in tables
    assert all(tables.count(f"| {method} |") == 2 for method in methods.METHODS)

    path = tmp_path / "out" / "scores.jsonl"
    *kept, _ = path.read_text().splitlines(keepends=True)
    path.write_text("".join(kept))
    run.main()
    assert capsys.readouterr().out == tables
    assert path.read_text().splitlines(keepends=True)[:-1] == kept

    sys.argv += ["--tasks", "cifar"]
    with pytest.raises(SystemExit):
        run.main()
    assert "needs a folder as --cifar" in capsys.readouterr().err


def test_a_rival_climbs_to_its_best_setting_and_gets_fresh_seeds(tmp_path, monkeypatch):
    def train(args, job):
        return {"resnet": abs(math.log(job.setting / 0.03)) + job.seed}

    monkeypatch.setattr(run, "train", train)
    args = Namespace(scores=tmp_path / "scores.jsonl", seeds=3, steps=None, device="cpu")
    args.scores.touch()
    assert run.tables(run.compare(args, [("cifar", "MSGAN")])).endswith("| 0.03 | 1.0 ± 1.0 |")
    rows = map(json.loads, args.scores.read_text().splitlines())
    tried = sorted(row["setting"] for row in rows if row["seed"] == run.TUNING_SEED)
    assert tried == [0.01, 0.03, 0.1, 0.3, 1, 3]


def test_points_are_scored_by_hand():
    bench = benches.PointBench(tasks.TASKS["grid"])
    fake = torch.tensor([[0.0, 0.14], [0.1, 0.0], [2.0, 2.0], [4.0, 3.84]])
    kl = 2 / 3 * math.log(50 / 3) + 1 / 3 * math.log(25 / 3)
    assert bench.score(fake) == pytest.approx({"modes": 2, "kl": kl, "good": 0.75})


def test_r3gan_by_hand():
    gan, x = methods.R3GAN(tasks.TASKS["ring"], 1, 2, 0.5), torch.ones(4, 1)
    gan.critic.forward = lambda x, labels: 3 * x
    terms = gan.critic_loss(x, 0 * x, torch.zeros(4))
    assert terms["critic"].item() == pytest.approx(math.log1p(math.exp(-3)))
    assert terms["penalties"].item() == 0.5 / 2 * (9 + 9)
    loss = gan.generator_loss(x, 0 * x, torch.zeros(4), None)["generator"]
    assert loss.item() == pytest.approx(math.log1p(math.exp(3)))


@pytest.mark.parametrize("n", [4, 20])
def test_bures_by_matrix_roots(n):
    fake, real = torch.randn(2, n, 6, dtype=torch.float64)
    a, b = (F.normalize(x - x.mean(0)) for x in (fake, real))
    root = scipy.linalg.eigvals(a.T @ a @ b.T @ b / n**2).real.clip(0) ** 0.5
    assert methods.BuresGAN.term(fake, real).item() == pytest.approx(2 - 2 * root.sum())


@pytest.mark.parametrize("least", [1, 1e-3, 1e-7])
def test_the_nuclear_norm_by_iteration(least):
    u, v = torch.linalg.qr(torch.randn(2, 12, 12, dtype=torch.float64)).Q
    values = torch.logspace(0, math.log10(least), 12, dtype=torch.float64)
    matrix = (u * values @ v).requires_grad_()
    norm = methods.nuclear_norm(matrix)
    torch.testing.assert_close(norm, values.sum())
    torch.testing.assert_close(torch.autograd.grad(norm, matrix)[0], u @ v)


def test_batches_for_graphs_are_grouped_and_even():
    labels = torch.tensor([2, 0, 0, 1, 0, 2, 0])
    batches = graphs.grouped_batches(labels, 2000, 8, 4, torch.Generator().manual_seed(0))
    assert not labels[batches].view(-1, 4).diff().any()
    assert (batches.flatten().bincount() / batches.numel() - 1 / 7).abs().max() < 0.02


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_cuda_graphs_train_as_the_loop_does(tmp_path):
    args = Namespace(device="cuda", out=tmp_path)
    runs = tuple(run.Run("grid", "MMMLoss", 2.0, seed, 2000) for seed in (0, 1))
    assert all(scores["modes"] >= 20 for scores in run.train_in_graphs(args, runs))


@pytest.mark.parametrize("n", [4, 20])
def test_gdpp_of_equal_batches(n):
    x = torch.randn(n, 6, dtype=torch.float64)
    values = torch.linalg.eigvalsh(F.normalize(x) @ F.normalize(x).T)
    weights = (values - values.min()) / (values.max() - values.min())
    torch.testing.assert_close(methods.GDPP.term(x, x), -weights.sum())


def test_a_pack_has_one_class():
    gan = methods.PacGAN(tasks.TASKS["cifar"], 10, 3, 2)
    x, labels = torch.randn(8, 3, 16, 16, requires_grad=True), torch.arange(8) // 4
    (gradient,) = torch.autograd.grad(gan.critic(x, labels)[1], x)
    assert gradient.flatten(1).any(1).nonzero().flatten().tolist() == [2, 3]
