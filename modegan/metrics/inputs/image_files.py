"""Decodes one image file as a viewer shows it."""

from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from modegan.metrics.files import Path, reading

# Pillow refuses a PNG whose colour profile is over 1 MB, as printers' profiles are.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
_TAGS = ExifTags.Base


def read_image(path: Path) -> Image.Image:
    """Returns the image upright, in 8-bit RGB. Any failure is an OSError that names the file."""
    with reading(path):
        return decode(path)


def decode(file: Path | IO[bytes]) -> Image.Image:
    with Image.open(file) as image:
        tiff = dict(getattr(image, "tag_v2", {}))
        bits = tiff.get(_TAGS.BitsPerSample, (16,))[0]
        if image.mode == "F" or bits > 16 or 2 in tiff.get(_TAGS.SampleFormat, ()):
            raise ValueError("its pixels are signed, 32-bit or floats, whose range is not known")
        image.load()
        exif = image.getexif()
        for tag in set(exif) - {_TAGS.Orientation}:  # Pillow fails on writing a malformed one back.
            del exif[tag]
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Grey of 12 or 16 bits, which convert() would clip.
            grey = np.asarray(image) / (2**bits - 1)
            grey = 1 - grey if tiff.get(_TAGS.PhotometricInterpretation) == 0 else grey
            return Image.fromarray(255 * grey + 0.5).convert("RGB")
        if not image.has_transparency_data:
            return image.convert("RGB")
        shapes = image.convert("RGBA")
    for ground in "white", "black":  # White shapes would vanish on the first.
        flat = Image.alpha_composite(Image.new("RGBA", shapes.size, ground), shapes).convert("RGB")
        if flat.getcolors(1) is None:
            break
    return flat
