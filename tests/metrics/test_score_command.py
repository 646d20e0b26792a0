"""`modegan score`: what it reads, and what its report shows."""

import base64
import io
import json
import re
import shutil
import sys
import tracemalloc
import unicodedata
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from modegan.__main__ import main
from modegan.metrics import find_images, read_image, sources

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "grey": (120,) * 3}


def noisy(name, count, seed):
    noise = np.random.default_rng([seed, *COLOURS[name]]).integers(-40, 40, (count, 8, 8, 3))
    return (noise + COLOURS[name]).astype("u1")


def write(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for i, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{i:03}.png")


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
    assert list(result["classes"])[:2] == ["red", "green"]
    assert [result["classes"][name]["lost"] > 0.5 for name in COLOURS] == [True, True, False, False]
    assert result["scores"]["copied"] == 3 / 400 and result["floor"]["copied"] == 0
    assert (result["counts"]["real"], result["counts"]["fake"]) == (320, 400)

    page = (tmp_path / "out" / "page.html").read_text(encoding="utf-8")
    sections = dict(re.findall(r'<h2 id="(\w+)">(.*?)(?=<h2|$)', page, re.DOTALL))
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
    assert score("saved.npz plain.npz --json --range -1 1") == expected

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
    found = find_images(tmp_path / "kept")
    assert [label for _, label in found] == ["a"] * 8
    assert all((np.asarray(read_image(path)) == grey[..., None]).all() for path, _ in found)

    others = [*noisy("red", 2, 0), np.zeros((1, 1), "u1")]
    write(folder, others)
    write(tmp_path / "clean" / "a", [grey] * 8 + others)
    result = score("kept clean --features pixels --json")
    assert result["scores"]["fid"] < 1e-9 and result["counts"]["real"] == 11


def test_arrays_stream(tmp_path):
    np.savez_compressed(tmp_path / "many.npz", np.zeros((20_000, 32, 32, 3), "u1"))
    tracemalloc.start()
    count = sum(len(batch) for batch, _ in sources.open_source(tmp_path / "many.npz").batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 20_000 and peak < 3e6


@pytest.mark.parametrize(
    "line, message",
    [
        ("good absent", "there is no absent"),
        ("good empty", "empty has no images"),
        ("good cut", r"cannot read cut.002\.png"),
        ("good text", r"cannot read text.002\.png"),
        ("good signed.npy", r"signed.npy: .* \[-1, -1\], .* --range"),
        ("good short.npy", "cannot read short.npy"),
        ("good objects.npy", "objects.npy: it holds no images"),
        ("good moments.npz", r"moments.npz: .* has \['mu', 'sigma'\]"),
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


def test_large_images_after_small_ones_come_in_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_BATCH_BYTES", 2**16)
    monkeypatch.setattr(sources.os, "cpu_count", lambda: 2)
    write(tmp_path, [*noisy("red", 9, 0), *np.zeros((40, 128, 128, 3), "u1")])
    batches = [batch for batch, _ in sources.open_source(tmp_path).batches]
    assert sum(map(len, batches)) == 49
    assert max(sum(image.nbytes for image in batch) for batch in batches) < 2**17
