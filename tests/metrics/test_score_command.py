"""`modegan score`: what it reads, and what its report shows."""

import base64
import io
import json
import re
import shutil
import sys
import unicodedata
import zipfile
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_images import COLOURS, noisy, write

from modegan.__main__ import main
from modegan.metrics import extractors, fid, find_images, read_image
from modegan.metrics.resizing import Resize


@pytest.fixture
def score(monkeypatch, capsys, tmp_path):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["modegan", "score", *line.split()])
        main()
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in line else out

    monkeypatch.chdir(tmp_path)
    return run


def colours(html):
    """The nearest named colour of each picture."""
    found = []
    for data in re.findall(r"base64,([^\"]+)", html):
        mean = np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))).mean((0, 1))
        found.append(min(COLOURS, key=lambda name: np.abs(mean - COLOURS[name]).sum()))
    return found


def test_the_report_shows_planted_faults(score, tmp_path):
    for name in COLOURS:
        write(tmp_path / "real" / name, noisy(name, 80, 1))
    write(tmp_path / "fake" / "green", noisy("green", 2, 2).repeat(120, 0))
    write(tmp_path / "fake" / "blue", [*noisy("blue", 77, 2), *noisy("blue", 3, 1) + 1])
    write(tmp_path / "fake" / "grey", noisy("grey", 80, 2))
    result = score("real fake --features pixels --bins 4 --json --report out/page.html")
    found = [(finding["fault"], finding["class"]) for finding in result["findings"]]
    assert found == [("lacks_modes", "red"), ("lacks_modes", "green")]
    assert list(result["classes"])[:2] == ["red", "green"]
    assert [result["classes"][name]["lost"] > 0.5 for name in COLOURS] == [True, True, False, False]
    assert result["scores"]["copied"] == 3 / 400 and result["floor"]["copied"] == 0
    assert (result["counts"]["real"], result["counts"]["fake"]) == (320, 400)

    page = (tmp_path / "out" / "page.html").read_text(encoding="utf-8")
    sections = dict(re.findall(r'<h2 id="(\w+)">(.*?)(?=<h2|$)', page, re.DOTALL))
    assert next(iter(sections)) == "findings" and "Next:" in sections["findings"]
    assert set(colours(sections["findings"])) == {"red", "green"}
    assert set(colours(sections["missing"])) == {"red"}
    assert set(colours(sections["excess"])) == {"green"}
    assert colours(sections["copies"]) == ["blue"] * 6
    assert not re.search(r'(src|href)="(?!data:|#)', page)


def test_class_names_stay_text(score, tmp_path):
    names = ["<script>alert(1)<", '"><img src=x>&amp;{{ 7*7 }}', "猫 قط", "café"]
    for side, form in ("real", "NFC"), ("fake", "NFD"):
        for name in names:
            write(
                tmp_path / side / unicodedata.normalize(form, name), noisy("red", 3, ord(side[0]))
            )
    table = score("real fake --features pixels --report page.html")
    texts, parser = [], HTMLParser()
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert all(name in texts and table.count(f"  {name}\n") == 1 for name in names)


def test_files_score_as_folders_do(score, tmp_path):
    real, fake = (np.concatenate([noisy("red", 40, s), noisy("blue", 40, s)]) for s in (1, 2))
    labels = np.arange(80) // 40
    for label in 0, 1:
        write(tmp_path / "real" / str(label), real[labels == label])
        write(tmp_path / "fake" / str(label), fake[labels == label])
    expected = score("real fake --features pixels --json --save-real saved.npz")
    np.savez_compressed("named.npz", images=fake.transpose(0, 3, 1, 2), labels=labels[:, None])
    np.savez("plain.npz", np.asfortranarray(fake / 127.5 - 1), labels)
    assert score("saved.npz named.npz --json") == expected
    assert score("saved.npz plain.npz --json --fake-range -1 1") == expected

    np.save("fake.npy", fake)
    write(tmp_path / "flat", fake)
    flat = score("saved.npz flat --json")
    assert flat == score("saved.npz fake.npy --json") and "classes" in flat["skipped"]
    assert flat["scores"]["fid"] == expected["scores"]["fid"]


def test_files_of_features(score):
    x = np.random.default_rng(0).normal(size=(100, 4))
    np.save("real.npy", x)
    np.save("fake.npy", x + 1)
    assert re.search(r"FID +4 ", score("real.npy fake.npy"))


def test_folders_as_people_keep_them(score, tmp_path):
    grey = np.add.outer(np.arange(30) * 6, np.arange(20)).astype("u1")
    image, folder = Image.fromarray(grey), tmp_path / "kept" / "a" / "deeper.png"
    folder.mkdir(parents=True)
    image.save(folder / "grey.PNG")
    image.convert("RGBA").save(folder / "alpha [1].png")
    image.convert("LA").save(folder / "灰色.png")
    image.convert("P").save(folder / "palette.gif")
    image.convert("CMYK").save(folder / "print.TIF")
    image.save(folder / "lossless.webp", lossless=True)
    Image.fromarray(grey.astype("u2") * 257).save(folder / "16-bit.png")
    exif = Image.Exif()
    exif[0x112] = 6
    image.rotate(90, expand=True).save(folder / "turned.png", exif=exif)
    for stray in ("._grey.png", "Thumbs.db", "notes.txt", "weights.h5"):
        (folder / stray).write_text("not an image")
    (folder / "loop").symlink_to(folder.parent)
    write(tmp_path / "kept" / ".ipynb_checkpoints", [grey])
    write(tmp_path / "kept" / "b", [grey])
    found = find_images(tmp_path / "kept")
    assert [label for _, label in found] == ["a"] * 8 + ["b"]
    assert all((np.asarray(read_image(path)) == grey[..., None]).all() for path, _ in found)

    others = [*noisy("red", 2, 0), np.zeros((1, 1), "u1")]
    write(folder, others)
    write(tmp_path / "clean" / "a", [grey] * 9 + others)
    result = score("kept clean --features pixels --json")
    assert result["scores"]["fid"] < 1e-9 and result["counts"]["real"] == 12


@pytest.mark.parametrize(
    "line, message",
    [
        ("good absent", "there is no absent"),
        ("good empty", "empty has no images"),
        ("good cut", r"cannot read cut.002\.png"),
        ("good text", r"cannot read text.002\.png"),
        ("good signed.npy", r"signed.npy: .* \[-1, -1\], .* --fake-range"),
        ("good short.npy", "cannot read short.npy"),
        ("good objects.npy", "objects.npy: it holds no images"),
        ("good moments.npz", "moments.npz is saved statistics"),
        ("moments.npz good", "3072 features, but the loaded mu has 2"),
        ("good good --max-images 0", "--max-images must be .* got 0"),
        ("good good/002.png", r"cannot read good.002\.png"),
        ("good rows.npy", "rows.npy holds features"),
        ("good rows.npy --report rows.npy", "cannot write rows.npy"),
        ("good good --k 0", "k must be .* got 0"),
        ("good good --metrics lpips", "got .*lpips"),
        ("good good --device gpu", "cannot use --device gpu"),
    ],
)
def test_bad_input_is_named(line, message, score, tmp_path):
    write(tmp_path / "good", noisy("red", 4, 0))
    (tmp_path / "empty").mkdir()
    whole = (tmp_path / "good" / "002.png").read_bytes()
    for name, content in ("cut", whole[:100]), ("text", b"404"):
        shutil.copytree("good", name)
        (tmp_path / name / "002.png").write_bytes(content)
    np.save("signed.npy", np.full((4, 8, 8), -1.0))
    (tmp_path / "short.npy").write_bytes((tmp_path / "signed.npy").read_bytes()[:-8])
    np.save("objects.npy", np.array([[{}]]))
    np.save("rows.npy", np.eye(4))
    np.savez("moments.npz", mu=np.zeros(2), sigma=np.eye(2))
    with pytest.raises(SystemExit, match=message):
        score(f"{line} --features pixels")


def two_colours(root, seed, names=("red", "blue"), count=20):
    for colour, name in zip(("red", "blue"), names, strict=True):
        write(root / name, noisy(colour, count, seed))


def test_the_terminal_leads_with_the_findings_and_their_next_steps(score, tmp_path):
    two_colours(tmp_path / "real", 1)
    two_colours(tmp_path / "fake", 2)
    assert score("real fake --features pixels").startswith("No fault found.")
    assert score("real fake --features pixels --metrics fid").startswith("Faults were not looked")
    write(tmp_path / "fake" / "red", noisy("red", 1, 2).repeat(20, 0))
    lines = score("real fake --features pixels").splitlines()
    assert lines[:3] == ["1 finding", "", "Ignores its noise"]
    assert lines[3].startswith("  Class red:") and "MMMLoss" in lines[4]


def test_class_folders_in_other_spellings_and_below_a_split(score, tmp_path):
    two_colours(tmp_path / "real", 1, ("red", "7"))
    two_colours(tmp_path / "fake", 2, ("red", "7"))
    two_colours(tmp_path / "data" / "train", 1, ("red", "7"))
    two_colours(tmp_path / "out" / "epoch 9", 2, ("Red", "007"))
    assert score("data out --features pixels --json") == score("real fake --features pixels --json")


def test_what_could_mislead_is_noted(score, tmp_path):
    two_colours(tmp_path / "real", 1)
    write(tmp_path / "grids", np.tile(noisy("red", 12, 2), (1, 4, 4, 1)))
    notes = " ".join(score("real grids --features pixels --json")["notes"])
    assert (
        "Collapse within a class was not" in notes and "8x8 px, and generated ones 32x32" in notes
    )


@pytest.mark.parametrize("labelled", [False, True])
def test_stylegan_data_sets(labelled, score, tmp_path):
    rows, labels = np.concatenate([noisy("red", 15, 1), noisy("blue", 15, 1)]), np.arange(30) // 15
    names = [f"{i % 2:05}/img{i:08}.png" for i in range(30)]
    for name, image in zip(names, rows, strict=True):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "set" / name)
    index = {"labels": list(zip(names, labels.tolist(), strict=True)) if labelled else None}
    (tmp_path / "set" / "dataset.json").write_text(json.dumps(index))
    shutil.make_archive("set", "zip", "set")
    shutil.make_archive("wrapped", "zip", ".", "set")
    with zipfile.ZipFile("wrapped.zip", "a") as archive:
        archive.writestr("__MACOSX/set/00000/img00000000.png", "not an image")
    np.savez("same.npz", images=rows, **({"labels": labels} if labelled else {}))
    two_colours(tmp_path / "fake", 2, ("0", "1"))
    options = "fake --features pixels --metrics fid diversity --json"
    expected = score(f"same.npz {options}")
    for name in "set", "set.zip", "wrapped.zip":
        result = score(f"{name} {options}")
        assert result["scores"] == pytest.approx(expected["scores"])
        assert len(result["classes"]) == 2 * labelled


def test_a_range_for_each_side(score):
    real, fake = noisy("red", 20, 1), noisy("red", 20, 2)
    for name, x in {"a": real, "b": fake, "unit": real / 255, "signed": fake / 127.5 - 1}.items():
        np.save(name, x)
    expected = score("a.npy b.npy --features pixels --json")
    assert score("unit.npy signed.npy --features pixels --json --fake-range -1 1") == expected
    assert "All real pixels lie in" in score("unit.npy signed.npy --features pixels --range -1 1")


@pytest.mark.parametrize(
    "name, extra, features",
    [
        ("stats.npz", [], "inception-pytorch-fid"),
        ("cats_clean_custom_na.npz", [], "inception-clean-fid"),
        ("cats_legacy_tensorflow_train_32.npz", [], "inception"),
        ("VIRTUAL_cats.npz", ["mu_s", "sigma_s", "arr_0"], "inception"),
    ],
)
def test_files_of_other_fid_packages(name, extra, features, score, monkeypatch):
    def colour(name, _):
        resize = Resize("bilinear", 8, 0, 1)
        return extractors.Extractor(name, resize, torch.nn.AdaptiveAvgPool2d(1))

    monkeypatch.setattr(extractors, "_inception", colour)
    real, fake = noisy("red", 60, 1), noisy("red", 30, 2) + 9
    x, y = real.mean((1, 2)) / 255, fake.mean((1, 2)) / 255
    np.savez(name, mu=x.mean(0), sigma=np.cov(x.T), **dict.fromkeys(extra, real[:20]))
    np.save("fake.npy", fake)
    result = score(f"{name} fake.npy --json")
    assert result["protocol"]["extractor"] == features
    assert result["scores"]["fid"] == pytest.approx(fid(x, y), rel=1e-4)
    assert ("coverage" in result["scores"]) == bool(extra)


def test_max_images_takes_a_seeded_sample_of_each_class(score, tmp_path):
    write(tmp_path / "real" / "red", noisy("red", 60, 1))
    write(tmp_path / "real" / "blue", noisy("blue", 30, 1))
    two_colours(tmp_path / "fake", 2, count=12)
    line = "real fake --features pixels --metrics fid --json --max-images 30"
    result = score(line)
    counts = {name: entry["counts"]["real"] for name, entry in result["classes"].items()}
    assert counts == {"red": 20, "blue": 10} and result["counts"]["fake"] == 24
    assert result == score(line) and result["scores"] != score(f"{line} --seed 1")["scores"]
    assert "only 30 of 90 real" in result["notes"][-1]


def test_fakes_alone_get_their_diversity(score, tmp_path):
    for name in "red", "blue":
        write(tmp_path / "outputs" / name, noisy(name, 1, 0).repeat(3, 0))
    result = score("outputs --features pixels --json")
    assert result["scores"]["input_diversity"] == 0 and not result["notes"]


def test_a_full_disk_does_not_cost_the_scores(score, tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(28, "No space left on device")

    two_colours(tmp_path / "real", 1)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(SystemExit, match=r"cannot write page.html: .* No space"):
        score("real real --features pixels --report page.html")
    assert "Coverage" in capsys.readouterr().out


def test_a_closed_pipe_does_not_cost_the_report(score, tmp_path, monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError("Broken pipe")

    two_colours(tmp_path / "real", 1)
    monkeypatch.setattr("modegan.score.print", closed, raising=False)
    with pytest.raises(SystemExit, match="Broken pipe"):
        score("real real --features pixels --report page.html")
    assert "Copies of real images" in (tmp_path / "page.html").read_text(encoding="utf-8")
