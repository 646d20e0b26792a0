"""Finds the images in a folder or a zip file, and their classes."""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from modegan.metrics.files import reading

# Those that Pillow lacks are here too, so that such an image is named, and not passed over.
_IMAGE = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|jfif|jp[2eg]|jpeg|jxl|p[bgnp]m|png|tga|tiff?|webp)$", re.IGNORECASE
)
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/)")
_STYLEGAN_SHARD = re.compile(r"(^|/)\d{5}/img\d{8}\.png$")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}


def find_images(root: str | os.PathLike[str]) -> list[tuple[Path, str | None]]:
    """Lists the images at any depth, each with its class, or None.

    Hidden files and folders, and files of other types, are passed over.
    """
    names = list(_walk(Path(root), "", set()))
    found = label_images(names, lambda name: Path(root, name).read_bytes())
    return [(Path(root, name), label) for name, label in found]


def _walk(folder: Path, prefix: str, above: set[Path]) -> Iterator[str]:
    above = above | {folder.resolve()}
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _HIDDEN.search(entry.name):
            continue
        if entry.is_symlink() and not os.path.exists(entry):
            raise FileNotFoundError(f"{entry.path} links to {os.readlink(entry)}, which is missing")
        if not entry.is_dir():
            yield prefix + entry.name
        elif Path(entry).resolve() not in above:  # A link may point back up.
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", above)


def label_images(names: list[str], read: Callable[[str], bytes]) -> list[tuple[str, str | None]]:
    """Picks the images from relative paths. StyleGAN's dataset.json or a folder gives the class."""
    names = [name for name in names if not _HIDDEN.search(name)]
    images = [name for name in names if _IMAGE.search(name)]
    for index in (name for name in names if name.rpartition("/")[2] == "dataset.json"):
        top = index.removesuffix("dataset.json")
        with reading(index):
            content = json.loads(read(index))
            if "labels" in content and all(name.startswith(top) for name in images):
                labels = {top + name: label for name, label in content["labels"] or []}
                if absent := [name for name in images if labels and name not in labels]:
                    raise ValueError(f"it has no label for {absent[0]}")
                found = [labels.get(name) for name in images]  # Vectors, as poses, are no classes.
                classes = [str(x) if isinstance(x, (int, str)) else None for x in found]
                return list(zip(images, classes, strict=True))
    folders = [[] if _STYLEGAN_SHARD.search(name) else name.split("/")[:-1] for name in images]
    # A folder that wraps all the others, or a split such as train/, is not a class.
    while any(len(path) > 1 for path in folders):
        tops = {path[0].lower() for path in folders if path}
        if len(tops) > 1 and not tops <= _SPLITS:
            break
        folders = [path[1:] for path in folders]
    return [(name, path[0] if path else None) for name, path in zip(images, folders, strict=True)]
