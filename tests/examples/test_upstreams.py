"""The DCGAN, AttnGAN and DRIT examples: on miniatures, and on real clones if there are any.

MODEGAN_CLONES names a folder of clones, under the names that CLONES gives.
"""

import copy
import os
import re
import sys
from pathlib import Path

import miniatures
import numpy as np
import pytest
import torch
from attngan import train as attngan
from common import upstream
from common.upstream import Lines
from dcgan import train as dcgan
from drit import train as drit

import modegan

LOSSES = {"none": None, "mode-seeking": modegan.ModeSeekingLoss, "mmm": modegan.MMMLoss}
# The example, where its generator ends up, and options that swap layers.
UNCONDITIONAL = dcgan, lambda v: v["netG"], ["--replace", "bilinear", "--samples", "20"]
CONDITIONAL = dcgan, lambda v: v["model"].G, ["--replace", "nearest", "--samples", "20"]
ATTNGAN = attngan, lambda v: v["netG"], ["--batch-size", "2"]
DRIT = drit, lambda v: v["model"].gen, ["--replace", "nearest"]
MINIATURES = {
    "PYTORCH_EXAMPLES": UNCONDITIONAL,
    "MSGAN": CONDITIONAL,
    "ATTNGAN": ATTNGAN,
    "DRIT": DRIT,
}
CLONES = {
    "examples": UNCONDITIONAL,  # pytorch/examples
    "MSGAN": CONDITIONAL,
    "AttnGAN": ATTNGAN,  # taoxugit/AttnGAN
    "AttnGAN-py3": ATTNGAN,  # davidstap/AttnGAN
    "DRIT": DRIT,
}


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


def check_training(repo, case, loss, steps, out, monkeypatch):
    """The weighted loss must be in the script's backward pass, and pull on every convolution."""
    example, generator_of, options = case
    weights, pulled = [], set()

    def spy(cls):
        def forward(self, *args, **kwargs):
            assert cls is LOSSES[loss]
            value = original(self, *args, **kwargs)
            parameters = leaves(value)
            grads = torch.autograd.grad(value, parameters, retain_graph=True)
            assert all(grad.isfinite().all() for grad in grads)
            pulled.update(p for p, grad in zip(parameters, grads, strict=True) if grad.any())
            value.register_hook(lambda grad: weights.append(grad.item()))
            return value

        original = cls.forward
        monkeypatch.setattr(cls, "forward", forward)

    # A new generator's spread may be within chance of the data's, where the loss is silent.
    monkeypatch.setattr("modegan.losses.parts.pairs.hinge", lambda gap, margin: gap)
    spy(modegan.MMMLoss), spy(modegan.ModeSeekingLoss)
    before, cuda = files(repo), torch.Tensor.cuda
    arguments = ["--repo", repo, "--out", out, "--steps", steps, "--loss", loss, "--weight", 0.25]
    generator = generator_of(variables := example.main([*map(str, arguments), *options]))
    if example is attngan:
        assert any(entry.detail == "nearest x2" for entry in variables["fusion"].changed)
    else:
        assert any(isinstance(layer, modegan.ResizeConv2d) for layer in generator.modules())
    assert all(p.isfinite().all() for p in generator.parameters()) and any(out.rglob("*.pth"))
    assert files(repo) == before and torch.Tensor.cuda is cuda and "model" not in sys.modules
    if loss != "none":
        assert set(weights) == {0.25}
        assert {p for p in generator.parameters() if p.dim() == 4} <= pulled
    return generator


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", MINIATURES)
def test_miniatures(name, loss, tmp_path, monkeypatch):
    repo = miniatures.write(getattr(miniatures, name), tmp_path / "repo")
    example, generator_of, options = MINIATURES[name]
    case = example, generator_of, [*options, "--device", "cpu"]
    check_training(repo, case, loss, 3, tmp_path / "out", monkeypatch)
    if example is dcgan:
        images = np.load(tmp_path / "out" / "samples.npz")["images"]
        assert images.shape == (20, 4, 4, 3) and images.dtype == np.uint8


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", CLONES)
def test_clones(name, loss, tmp_path, monkeypatch):
    check_training(
        clone(name), CLONES[name], loss, 1 if name == "DRIT" else 2, tmp_path, monkeypatch
    )


@pytest.mark.parametrize("name", ["AttnGAN", "AttnGAN-py3"])
def test_fused_attngan_matches_the_original_and_draws_its_pictures(name, tmp_path):
    options = ["--no-fuse", "--loss", "none", "--steps", "1", "--batch-size", "8"]
    v = attngan.main(["--repo", str(clone(name)), "--out", str(tmp_path), *options])
    inputs = [v[key] for key in ("noise", "sent_emb", "words_embs", "mask")]
    with torch.no_grad():  # The script gets here at every 1,000th step.
        rest = [v[key] for key in ("image_encoder", "captions", "cap_lens")]
        v["self"].save_img_results(v["netG"], *inputs, *rest, 1)
    assert len(list((tmp_path / "Image").iterdir())) == 3

    original = v["netG"].double()
    fused = copy.deepcopy(original)
    report = modegan.fuse(fused)
    fused.load_state_dict(original.state_dict())
    inputs = [x[:2].double() if x.is_floating_point() else x[:2] for x in inputs]
    results = []
    for model in (fused, original):
        torch.manual_seed(0)
        images = model(*inputs)[0]
        loss = sum(x.square().mean() for x in images)
        results.append([images, torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
    assert len(report.changed) == 6 and not report.skipped


@pytest.mark.parametrize(
    "example, snippets",
    [
        (dcgan, [dcgan.UNCONDITIONAL_LOSS, dcgan.CONDITIONAL_LOSS]),
        (attngan, [attngan.LOSS, {"mmm": attngan.DRAWS}]),
        (drit, [drit.LOSS]),
    ],
)
def test_the_readme_gives_the_lines_that_run(example, snippets):
    readme = Path(example.__file__).with_name("README.md").read_text()
    for snippet in snippets:
        for line in "\n".join(snippet.values()).splitlines():
            assert re.search(re.escape(line).replace(r"\{weight\}", r"[\d.]+"), readme), line


@pytest.mark.parametrize(
    "example, options, message",
    [
        (drit, [], "has no src/train.py"),
        (dcgan, ["--data", "nowhere"], "nowhere is not a folder"),
        (dcgan, ["--device", "mps"], "got 'mps'"),
        (dcgan, ["--steps", "4"], "before --steps"),
    ],
)
def test_mistakes_are_named(example, options, message, tmp_path):
    repo = miniatures.write(miniatures.PYTORCH_EXAMPLES, tmp_path)
    with pytest.raises(SystemExit, match=message):
        example.main(["--repo", str(repo), "--out", str(tmp_path), "--device", "cpu", *options])


def test_a_clone_at_another_commit_is_refused_before_it_runs(tmp_path):
    (script := tmp_path / "main.py").write_text("raise AssertionError")
    with pytest.raises(SystemExit, match=r"main\.py has no `errG`"):
        upstream.run(script, [], [Lines("main.py", "", "after", "errG", "")])


def test_cuda_is_left_alone_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    before = torch.Tensor.cuda, torch.nn.Module.cuda, torch.cuda.FloatTensor, torch.cuda.set_device
    with upstream.cuda_calls_on("cuda:1"):
        assert before[:2] == (torch.Tensor.cuda, torch.nn.Module.cuda)
        assert before[2:] == (torch.cuda.FloatTensor, torch.cuda.set_device)
