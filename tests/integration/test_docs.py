"""The manual's code runs, its commands parse, and its links lead somewhere."""

import argparse
import doctest
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import modegan

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/papers/README.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def readers_code():
    """The names that the pages take for granted."""
    labels, (real, fake) = torch.arange(8) % 2, torch.randn(2, 8, 3, 4, 4)
    dataset = TensorDataset(real, labels)
    dataset.targets = labels
    critic = nn.Sequential(nn.Flatten(), nn.Linear(48, 1))
    return {
        **{"torch": torch, "nn": nn, "modegan": modegan, "dataset": dataset, "critic": critic},
        **{"real": real, "fake": fake, "labels": labels, "adversarial": critic(fake).mean()},
        **{"n": 8, "condition": labels, "generator": lambda z, _: z[:, :48].view_as(real)},
    }


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compile_ = torch.compile  # Inductor has tests of its own, and is slow to start.
    monkeypatch.setattr(torch, "compile", lambda model: compile_(model, backend="aot_eager"))
    names = readers_code()
    for block in blocks(page, "python"):
        exec(doctest.script_from_examples(block) if block.startswith(">>>") else block, names)
        for loss in {"g_loss", "d_loss"} & names.keys():
            assert names[loss].isfinite() and names[loss].requires_grad


def commands():
    for page in PAGES:
        text = "".join(blocks(page, "sh")).replace("\\\n", " ")
        yield from re.findall(
            r"(?<!/)((?:examples/|benchmarks/)\S+\.py.*|modegan (?:score|check).*)", text
        )


@pytest.mark.parametrize("command", sorted(set(commands())))
def test_commands_parse(command, monkeypatch):
    class Parsed(Exception):
        pass

    def parse_only(parser, *args):
        parse(parser, *args)
        raise Parsed

    parse, words = argparse.ArgumentParser.parse_args, shlex.split(command, comments=True)
    script = ROOT / ("modegan/__main__.py" if words[0] == "modegan" else words[0])
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_only)
    monkeypatch.setattr(sys, "argv", words)
    with pytest.raises(Parsed):
        runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("examples/*/README.md")}), ids=str)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    for module in modegan, modegan.functional, modegan.metrics:
        assert not [name for name in module.__all__ if not re.search(rf"[`.]{name}`", text)]
