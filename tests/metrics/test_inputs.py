"""Image files, folders and arrays, as people save them."""

import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from tiny_images import noisy, write

from modegan.metrics import find_images, read_image
from modegan.metrics.inputs import sources

RAMP = np.arange(0, 256, 17, dtype="u1").reshape(2, 8)


def grey_tiff(path, data, bits, *, black_is_zero=True, signed=False):
    """Pillow writes few of these forms, so this follows the TIFF 6.0 specification."""
    tags = {256: 8, 257: 2, 258: bits, 259: 1, 262: int(black_is_zero), 273: 8, 278: 2}
    tags |= {279: len(data), 339: 1 + signed}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)
    return path


def test_deep_grey_files_read_as_a_viewer_shows_them(tmp_path):
    twelve = bytes.fromhex("".join(f"{level // 17 * 273:03x}" for level in map(int, RAMP.flat)))
    sixteen = RAMP.astype("<u2") * 257
    (tmp_path / "d.pgm").write_bytes(
        b"P5 8 2 4095\n" + (sixteen // 4369 * 273).astype(">u2").tobytes()
    )
    files = [
        grey_tiff(tmp_path / "a.tif", twelve, 12),
        grey_tiff(tmp_path / "b.tif", (65535 - sixteen).tobytes(), 16, black_is_zero=False),
        grey_tiff(tmp_path / "c.tif", (255 - RAMP).tobytes(), 8, black_is_zero=False),
        tmp_path / "d.pgm",
    ]
    for path in files:
        assert (np.asarray(read_image(path)) == RAMP[..., None]).all(), path


@pytest.mark.parametrize("dtype", ["i1", "<i2", "<i4", "<u4"])
def test_grey_files_of_unknown_range_are_refused_by_name(dtype, tmp_path):
    x = RAMP.astype(dtype)
    with pytest.raises(OSError, match=r"scan\.tif: its pixels are signed, 32-bit"):
        read_image(
            grey_tiff(tmp_path / "scan.tif", x.tobytes(), 8 * x.itemsize, signed="i" in dtype)
        )


@pytest.mark.parametrize("ink", [0, 255])
def test_shapes_on_a_clear_ground_stay_visible(ink, tmp_path):
    Image.fromarray(np.dstack([np.full_like(RAMP, ink)] * 3 + [RAMP])).save(tmp_path / "icon.png")
    assert (np.asarray(read_image(tmp_path / "icon.png"))[..., 0] == (RAMP if ink else ~RAMP)).all()


def test_odd_metadata_does_not_stop_an_image(tmp_path):
    rotation = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x11A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + rotation + resolution_as_text + bytes(4)
    Image.fromarray(np.rot90(RAMP)).save(
        tmp_path / "a.png", exif=exif, icc_profile=bytes(1_400_000)
    )
    assert (np.asarray(read_image(tmp_path / "a.png"))[..., 0] == RAMP).all()


@pytest.mark.parametrize(
    "folders, labels",
    [
        (["cat"], ["cat"]),
        (["cat/a", "dog/b"], ["cat", "dog"]),
        (["", "data/Train/cat", "data/Train/dog/old"], [None, "cat", "dog"]),
        (["test/cat", "train/cat", "train/dog"], ["cat", "cat", "dog"]),
    ],
)
def test_which_folder_is_the_class(folders, labels, tmp_path):
    for folder in folders:
        write(tmp_path / folder, [RAMP])
    assert [label for _, label in find_images(tmp_path)] == labels


def test_a_broken_link_is_named(tmp_path):
    write(tmp_path / "cat", [RAMP])
    (tmp_path / "dog").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match=r"dog links to .*unmounted"):
        find_images(tmp_path)


def batches(path):
    source = sources.open_source(path)
    return (images for images, _ in source.batches(source.sample(None, 0)))


def test_arrays_stream(tmp_path):
    np.savez_compressed(tmp_path / "many.npz", np.zeros((5000, 64, 64, 3), "u1"))
    tracemalloc.start()
    count = sum(map(len, batches(tmp_path / "many.npz")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000 and peak < 3e6


@pytest.mark.parametrize("save", [np.savez_compressed, np.savez])
def test_a_sample_of_an_array_keeps_its_labels(save, tmp_path):
    save(tmp_path / "rows.npz", features=np.arange(200.0)[:, None], labels=np.arange(200) % 4)
    source = sources.open_source(tmp_path / "rows.npz")
    ((rows, labels),) = source.batches(source.sample(40, 0))
    assert (rows[:, 0] % 4).tolist() == labels and np.bincount(labels).tolist() == [10] * 4


def test_large_images_after_small_ones_come_in_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_BATCH_BYTES", 2**16)
    write(tmp_path, [*noisy("red", 9, 0), *np.zeros((40, 128, 128, 3), "u1")])
    found = list(batches(tmp_path))
    assert sum(map(len, found)) == 49
    assert max(sum(image.nbytes for image in batch) for batch in found) < 2**17
