"""The study of cures for collapse, in miniature."""

import json
import sys
from argparse import Namespace

import pytest
import torch
from study import methods, run, tasks
from test_examples import write_idx


def test_the_study_runs_and_resumes(tmp_path, monkeypatch, capsys):
    write_idx(tmp_path, pack=False)
    monkeypatch.setattr(tasks.features, "resnet18_64px", lambda: lambda x: x[:, 0, 0])
    monkeypatch.setattr(tasks, "CLASSIFIER_STEPS", 2)
    monkeypatch.setattr(tasks, "STACKS", 64)
    monkeypatch.setattr(run, "COUNTED", 80)
    options = ["--cifar", tmp_path, "--fashion", tmp_path, "--out", tmp_path / "out"]
    options += ["--steps", 1, "--seeds", 1, "--tasks", "cifar", "stacked", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["study", *map(str, options)])
    run.main()
    table = capsys.readouterr().out
    assert "nan" not in table
    assert all(f"| stacked | {method} |" in table for method in methods.METHODS)

    *kept, lost = sorted((tmp_path / "out").glob("*/*.json"))
    times = [path.stat().st_mtime_ns for path in kept]
    lost.unlink()
    run.main()
    assert capsys.readouterr().out == table
    assert [path.stat().st_mtime_ns for path in kept] == times

    sys.argv += ["--steps", "2"]
    with pytest.raises(SystemExit, match="steps = 1, not 2"):
        run.main()


def test_rivals_get_their_best_setting_and_fresh_seeds(tmp_path, monkeypatch):
    def train(args, job):
        job.path(args).parent.mkdir(exist_ok=True)
        scores = {"distance": abs(job.setting - 0.3) + job.seed, "coverage": 0.5}
        job.path(args).write_text(json.dumps(scores))

    monkeypatch.setattr(run, "train", train)
    args = Namespace(out=tmp_path, tasks=["fashion"], methods=["MSGAN"], seeds=3)
    row = run.table(run.study(args, map)).splitlines()[-1]
    assert row == "| fashion | MSGAN | 0.3 | 1.0 ± 1.0 | 0.50 ± 0.00 |  |"
    assert len(list(tmp_path.glob("fashion/*"))) == 3  # No tuning on the task that is held back.


def test_r3gan_by_hand():
    class Linear(torch.nn.Module):
        def forward(self, x, labels):
            return 3 * x

    gan, x = methods.R3GAN(Linear(), Linear(), 0.5), torch.ones(4, 1)
    terms = gan.critic_loss(x, 0 * x, torch.zeros(4))
    assert terms["critic"].item() == pytest.approx(torch.tensor(-3.0).exp().log1p().item())
    assert terms["penalties"].item() == 0.5 / 2 * (9 + 9)
