"""The benchmark of the ops: its peers, its table and its count of memory."""

import json
import platform
import sys

import pytest
import run
import summary
import torch
import training_step


@pytest.mark.parametrize("step", run.STEPS)
def test_the_benchmark_runs_and_its_peers_compute_the_same(step, tmp_path, monkeypatch, capsys):
    options = f"--only tiny --step {step} --rounds 2 --seconds 0 --out {tmp_path}"
    monkeypatch.setattr(sys, "argv", ["run", *options.split()])
    monkeypatch.setattr(run.machine, "describe", lambda *_: {"flops": 1, "bandwidth": 1})
    run.main()  # It exits if a contender disagrees.
    assert capsys.readouterr().out.count(", tiny | ") == 8
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert all(quartiles[1] > 0 for row in rows for quartiles in row["seconds"].values())


def test_the_training_step_and_its_peer_have_the_same_losses():
    losses = []
    for kind in "modegan", "eager":
        step = training_step.trainer(kind, 4, [8, 4], torch.contiguous_format)
        losses.append([step(), step()])  # The second has seen both networks' gradients.
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)


def test_the_table_by_hand():
    def row(**medians):
        seconds = {f"{name}, contiguous": [0, median, 99] for name, median in medians.items()}
        return {"op": "norm", "name": "large", "seconds": seconds}

    rows = [row(module=1, eager=2, peer=4), row(module=1, eager=8, peer=4.5)]
    assert "| norm | 4.00x (2.00x) | 3.00x (2.00x) |" in summary.table(rows)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads Linux's own accounts")
def test_the_benchmark_counts_memory_at_its_peak():
    def allocate():
        torch.ones(50_000_000)
        return torch.ones(10_000_000), torch.ones(20_000_000)

    assert run.machine.peak_bytes(allocate, torch.device("cpu")) == pytest.approx(2e8, rel=0.1)
