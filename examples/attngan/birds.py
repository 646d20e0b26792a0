"""Stand-ins for what AttnGAN has you download: captioned plaids, and untrained encoders."""

import pickle
from pathlib import Path

import torch
from common import stand_in
from common.upstream import Variables

PATTERNS = ["even", "dotted", "wide", "plain"]
CAPTIONS = 10  # For each image, as the configuration expects.


def write_data(folder: Path) -> Path:
    """Uses the layout of the birds, so that the same code reads it."""
    cub, names, classes = folder / "CUB_200_2011", [], []
    for palette, number, image in stand_in.plaids(304):
        name, warp, weft = f"{palette}/{number}", PATTERNS[number // 4], PATTERNS[number % 4]
        names.append(name)
        classes.append(len(classes) // 16)
        stand_in.save(image, cub / "images" / f"{name}.jpg")
        text = folder / "text" / f"{name}.txt"
        text.parent.mkdir(parents=True, exist_ok=True)
        text.write_text(f"a {palette} plaid with {warp} warp and {weft} weft\n" * CAPTIONS)
    (cub / "images.txt").write_text("".join(f"{i} {name}.jpg\n" for i, name in enumerate(names)))
    (cub / "bounding_boxes.txt").write_text(
        "".join(f"{i} 0 0 304 304\n" for i in range(len(names)))
    )
    (folder / "train").mkdir(exist_ok=True)
    (folder / "train" / "filenames.pickle").write_bytes(pickle.dumps(names))
    (folder / "train" / "class_info.pickle").write_bytes(pickle.dumps(classes))
    return folder


def write_encoders(path: Path, variables: Variables) -> None:
    """Takes the variables of the repository's main.py, once it has read the data."""
    from model import CNN_ENCODER, RNN_ENCODER  # The clone's, while its script runs.

    width, words = variables["cfg"].TEXT.EMBEDDING_DIM, variables["dataset"].n_words
    torch.save(RNN_ENCODER(words, nhidden=width).state_dict(), path)
    image_encoder = CNN_ENCODER(width)
    for layer in image_encoder.modules():
        if isinstance(layer, torch.nn.Conv2d):  # Keeps the signal alive through a frozen network.
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(image_encoder.state_dict(), path.with_name("image_encoder.pth"))
