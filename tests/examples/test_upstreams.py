"""The DCGAN, AttnGAN and DRIT examples: on miniatures, and on real clones if there are any.

MODEGAN_CLONES names a folder of clones, under the names that CLONES gives.
"""

import copy
import json
import multiprocessing
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import miniatures
import numpy as np
import pytest
import torch
from attngan import train as attngan
from common import per_input, retrofit, upstream
from dcgan import train as dcgan
from drit import train as drit

import modegan


class Case(NamedTuple):
    example: object
    upstream: upstream.Upstream
    miniature: dict
    options: str  # They narrow the real model, and swap its layers.


UNCONDITIONAL = Case(
    dcgan, dcgan.PYTORCH_EXAMPLES, miniatures.PYTORCH_EXAMPLES, "--replace bilinear --samples 20"
)
CONDITIONAL = Case(dcgan, dcgan.MSGAN, miniatures.MSGAN, "--replace nearest --samples 20")
ATTNGAN = Case(attngan, attngan.ATTNGAN, miniatures.ATTNGAN, "--batch-size 2 --stages 2")
DRIT = Case(drit, drit.DRIT, miniatures.DRIT, "--replace nearest --resize_size 72 --crop_size 64")
CLONES = {
    "examples": UNCONDITIONAL,  # pytorch/examples
    "MSGAN": CONDITIONAL,
    "AttnGAN": ATTNGAN,  # taoxugit/AttnGAN
    "AttnGAN-py3": ATTNGAN,  # davidstap/AttnGAN
    "DRIT": DRIT,
}
NAMES = ["examples", "MSGAN", "AttnGAN", "DRIT"]
LOSSES = {"none": None, "mode-seeking": modegan.ModeSeekingLoss, "mmm": modegan.MMMLoss}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs an example, and then undoes what a patched script does to its process."""

    def train(case, repo, options, out=tmp_path / "out"):
        arguments = ["--repo", str(repo), "--out", str(out), "--width", "4", "--device", "cpu"]
        for name, module in list(sys.modules.items()):
            if str(tmp_path) in repr(module):
                del sys.modules[name]
        return case.example.main([*arguments, *case.options.split(), *options.split()])

    changed = [(torch.Tensor, "cuda"), (torch.nn.Module, "cuda"), (torch.cuda, "FloatTensor")]
    for owner, name in [*changed, (torch.cuda, "set_device"), (torch.backends.cudnn, "benchmark")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(sys, "path", [*sys.path])
    start_method, modules = multiprocessing.get_start_method(allow_none=True), set(sys.modules)
    yield train
    multiprocessing.set_start_method(start_method, force=True)
    for name in set(sys.modules) - modules:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]


@pytest.fixture
def miniature(tmp_path, monkeypatch):
    """The miniatures need none of the packages that the real scripts and their shims import."""
    monkeypatch.setattr(upstream, "require", Mock())
    monkeypatch.setitem(sys.modules, "shims", Mock())
    return lambda case: miniatures.write(case.miniature, case.upstream, tmp_path / "repo")


def clone(name):
    if "MODEGAN_CLONES" not in os.environ:
        pytest.skip("MODEGAN_CLONES is not set")
    if not (path := Path(os.environ["MODEGAN_CLONES"], name)).is_dir():
        pytest.skip(f"there is no {path}")
    return path


def leaves(loss):
    nodes = [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        fresh = {after for after, _ in node.next_functions if after is not None} - seen
        seen |= fresh
        nodes += fresh
    return [node.variable for node in nodes if hasattr(node, "variable")]


def files(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def generator_of(progress):
    if (model := progress.objects.get("model")) is None:
        return progress.objects["netG"]
    return model.G if hasattr(model, "G") else model.gen


def check_training(train, case, repo, loss, steps, monkeypatch, capsys):
    """The weighted loss must be in the script's backward pass, and pull on every convolution."""
    weights, pulled, parts = [], set(), set()

    def spy(cls):
        def forward(self, *args, **kwargs):
            assert cls is LOSSES[loss]
            # A new generator's spread may be within chance of the data's, where MMMLoss is silent.
            if isinstance(real := kwargs.get("real"), list):
                kwargs["real"] = [9 * x for x in real]
            elif real is not None:
                kwargs["real"] = 9 * real
            value = original(self, *args, **kwargs)
            parameters = leaves(value)
            grads = torch.autograd.grad(value, parameters, retain_graph=True)
            assert all(grad.isfinite().all() for grad in grads)
            pulled.update(p for p, grad in zip(parameters, grads, strict=True) if grad.any())
            parts.update(getattr(self, "parts", {}))
            value.register_hook(lambda grad: weights.append(grad.item()))
            return value

        original = cls.forward
        monkeypatch.setattr(cls, "forward", forward)

    spy(modegan.MMMLoss), spy(modegan.ModeSeekingLoss)
    before = files(repo / Path(case.upstream.script).parent)
    progress = train(case, repo, f"--steps {steps} --loss {loss} --weight 0.25")
    generator = generator_of(progress)
    if case is ATTNGAN:
        assert any(entry.detail == "nearest x2" for entry in progress.objects["fusion"].changed)
    else:
        assert any(isinstance(layer, modegan.ResizeConv2d) for layer in generator.modules())
    assert progress.steps == steps and all(p.isfinite().all() for p in generator.parameters())
    assert any(progress.options.checkpoint.parent.rglob("*.pth"))
    assert files(repo / Path(case.upstream.script).parent) == before
    printed = "".join(re.findall(f"MMMLoss at step {steps}: .*", capsys.readouterr().out))
    assert bool(parts) == (loss == "mmm") and all(part in printed for part in parts)
    assert set(weights) == (set() if loss == "none" else {0.25})
    assert loss == "none" or {p for p in generator.parameters() if p.dim() == 4} <= pulled


def check_resuming(train, case, repo, out):
    """A finished run only loads its state, and a longer one goes on from it. Both are scored."""
    scored = "" if case.example is dcgan else "--features pixels"
    first = train(case, repo, "--steps 1").saved
    again = train(case, repo, f"--steps 1 {scored}").saved
    for name, x in first.items():
        if isinstance(x, torch.nn.Module):
            torch.testing.assert_close(x.state_dict(), again[name].state_dict(), rtol=0, atol=0)
    assert (out / "samples.png").is_file()
    if scored:
        (row,) = json.loads((out / "scores.json").read_text())
        assert row["step"] == 1 and np.isfinite(list(row["scores"].values())).all()
    else:
        images = np.load(out / "samples.npz")["images"]
        assert images.shape[::3] == (20, 3) and images.dtype == np.uint8
    checkpoint = train(case, repo, "--steps 2").options.checkpoint
    assert list(out.glob("checkpoint*")) == [checkpoint] and torch.load(checkpoint)["steps"] == 2


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", NAMES)
def test_miniatures(name, loss, train, miniature, monkeypatch, capsys):
    check_training(train, CLONES[name], miniature(CLONES[name]), loss, 3, monkeypatch, capsys)


@pytest.mark.parametrize("name", NAMES)
def test_miniatures_resume(name, train, miniature, tmp_path):
    check_resuming(train, CLONES[name], miniature(CLONES[name]), tmp_path / "out")


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", CLONES)
def test_clones(name, loss, train, monkeypatch, capsys):
    check_training(train, CLONES[name], clone(name), loss, 2, monkeypatch, capsys)


@pytest.mark.parametrize("name", NAMES)
def test_clones_resume(name, train, tmp_path):
    check_resuming(train, CLONES[name], clone(name), tmp_path / "out")


@pytest.mark.parametrize("name", ["AttnGAN", "AttnGAN-py3"])
def test_attngan_with_damsm_and_fused_matches_the_original(name, train, tmp_path):
    """The first run only makes data and encoders, which the second takes as a user's own."""
    train(ATTNGAN, clone(name), "--steps 1 --loss none", tmp_path)
    own = f"--data {tmp_path / 'birds'} --encoder {tmp_path / 'text_encoder.pth'}"
    objects = train(ATTNGAN, clone(name), f"--steps 1 --stages 3 --no-fuse {own}").objects
    original, captions = objects["netG"].double(), torch.tensor([[1, 2], [3, 2]])
    fused = copy.deepcopy(original)
    report = modegan.fuse(fused)
    inputs = attngan.inputs_for(captions, objects["encoder"], 100)
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    results = []
    for model in (fused, original):
        torch.manual_seed(0)
        images = model(*inputs)[0]
        loss = sum(x.square().mean() for x in images)
        results.append([images, torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
    assert len(report.changed) == 6 and not report.skipped


@pytest.mark.parametrize("name", ["AttnGAN", "AttnGAN-py3"])
def test_attngan_draws_its_pictures_at_step_1000(name, train, tmp_path):
    path = train(ATTNGAN, clone(name), "--steps 1 --batch-size 8").options.checkpoint
    torch.save(torch.load(path) | {"steps": 999}, path)
    train(ATTNGAN, clone(name), "--steps 1001 --batch-size 8")
    assert len(list((tmp_path / "out" / "Image").iterdir())) == 2


@pytest.mark.parametrize("name", NAMES)
def test_a_patch_only_inserts(name):
    text = CLONES[name].upstream.patch.read_text()
    for line in text[text.index("--- a/") :].splitlines():
        assert re.fullmatch(r"--- a/\S+|\+.*|@@ -\d+,0 \+\d+(,\d+)? @@", line)


@pytest.mark.parametrize("name", CLONES)
def test_a_patch_quotes_nothing_of_its_clone(name):
    """Short lines, such as `else:`, are anybody's."""
    source = CLONES[name].upstream
    paths = (clone(name) / source.script).parent.rglob("*.py")
    theirs = {line.strip() for path in paths for line in path.read_text().splitlines()}
    ours = {line[1:].strip() for line in source.patch.read_text().splitlines()}
    assert not {line for line in ours & theirs if len(line) > 10}


def test_other_options_start_a_run_of_their_own(train, miniature):
    repo = miniature(UNCONDITIONAL)
    train(UNCONDITIONAL, repo, "--steps 3")
    assert train(UNCONDITIONAL, repo, "--steps 1 --loss none").steps == 1
    assert train(UNCONDITIONAL, repo, "--steps 1").steps == 3


@pytest.mark.parametrize(
    "case, options, message",
    [
        (DRIT, "", "has no src/train.py"),
        (ATTNGAN, "--data nowhere --encoder nothing", "nowhere has no train/filenames.pickle"),
        (UNCONDITIONAL, "--data nowhere", "nowhere is not a folder"),
        (UNCONDITIONAL, "--device mps", "got 'mps'"),
        (UNCONDITIONAL, "--steps 5", "before --steps"),
    ],
)
def test_mistakes_are_named(case, options, message, train, miniature):
    with pytest.raises(SystemExit, match=message):
        train(case, miniature(UNCONDITIONAL), options)


def test_a_clone_is_never_patched_itself_or_at_the_wrong_lines(train, miniature):
    repo = miniature(UNCONDITIONAL)
    with pytest.raises(SystemExit, match="would put the patched copy inside"):
        train(UNCONDITIONAL, repo, "", out=repo)
    (repo / "dcgan/main.py").write_text("raise AssertionError")
    with pytest.raises(SystemExit, match=r"dcgan/main\.py as at commit 77f55b912142"):
        train(UNCONDITIONAL, repo, "")


def test_a_missing_package_is_named_before_the_data_is_read(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    repo = miniatures.write(DRIT.miniature, DRIT.upstream, tmp_path / "repo")
    with pytest.raises(SystemExit, match=r"needs tensorboardX: pip install .* tensorboardX"):
        train(DRIT, repo, "--data nowhere")


def test_cuda_is_left_alone_on_a_gpu():
    before = torch.Tensor.cuda, torch.nn.Module.cuda, torch.cuda.FloatTensor, torch.cuda.set_device
    retrofit.allow_cpu(0)
    assert before[:2] == (torch.Tensor.cuda, torch.nn.Module.cuda)
    assert before[2:] == (torch.cuda.FloatTensor, torch.cuda.set_device)


def test_faithfulness_by_hand():
    images, unrelated = torch.rand(2, 20, 3, 33, 33)
    assert per_input.edge_correlation(images, 0.3 - images.flip(1) / 2) == pytest.approx(1)
    assert abs(per_input.edge_correlation(images, unrelated)) < 0.1
    real, fake = torch.tensor([[0.0], [10.0]]), torch.tensor([[1.0], [2.0], [4.0], [9.0]])
    assert per_input.class_accuracy(real, torch.arange(2), fake, torch.tensor([0, 0, 1, 1])) == 0.75
