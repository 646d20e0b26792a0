"""Stand-ins for what AttnGAN has you download: captioned images, and untrained encoders."""

import pickle
from pathlib import Path

import torch
from common import data, report


def write_data(dataset: data.Dataset, folder: Path, captions: int) -> int:
    """Captions each image with its class, in the layout of the birds. Returns the word count."""
    cub, size, labels = folder / "CUB_200_2011", dataset.images.shape[-1], dataset.labels.tolist()
    names = [f"{index:06}" for index in range(len(labels))]
    for subfolder in cub / "images", folder / "text", folder / "train":
        subfolder.mkdir(parents=True, exist_ok=True)
    for name, image, label in zip(names, dataset.images, labels, strict=True):
        report.to_picture(data.to_float(image)).save(cub / "images" / f"{name}.jpg", quality=95)
        (folder / "text" / f"{name}.txt").write_text(f"class{label} picture\n" * captions)
    (cub / "images.txt").write_text("".join(f"{name} {name}.jpg\n" for name in names))
    (cub / "bounding_boxes.txt").write_text("".join(f"{n} 0 0 {size} {size}\n" for n in names))
    (folder / "train" / "filenames.pickle").write_bytes(pickle.dumps(names))
    (folder / "train" / "class_info.pickle").write_bytes(pickle.dumps(labels))
    (folder / "captions.pickle").unlink(missing_ok=True)  # AttnGAN's cache of earlier captions.
    return len(dataset.classes) + 2  # With "picture", and the mark that ends a caption.


def write_encoders(path: Path, words: int, width: int) -> None:
    """Scales their random weights so that different inputs get clearly different codes."""
    from model import CNN_ENCODER, RNN_ENCODER  # The patched copy's.

    torch.manual_seed(0)
    text_encoder, image_encoder = RNN_ENCODER(words, nhidden=width), CNN_ENCODER(width)
    torch.nn.init.normal_(text_encoder.encoder.weight)
    for layer in image_encoder.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(text_encoder.state_dict(), path)
    torch.save(image_encoder.state_dict(), path.with_name("image_encoder.pth"))
